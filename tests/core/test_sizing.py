"""What `num_workers="auto"` makes of a stretch of the loop, and a worker's memory readings."""

from unstuck._core.sizing import Reading, Spell, Tuner, find_climb, with_reading

TINY = Spell(period=0.0004, waiting=0.00035, work=0.0001, cores_used=2)


def counts_after(*spells, cores=2, most=32, may_go_inline=True):
    tuner, counts = Tuner(cores), []
    for spell in spells:
        tuner.see(spell, most, may_go_inline)
        counts.append(tuner.count)
    return counts


def test_it_grows_while_the_loop_waits_and_cores_are_idle_but_not_past_the_memory():
    reading = Spell(period=0.01, waiting=0.0099, work=0.02, cores_used=0.1)
    assert counts_after(reading, reading) == [16, 32]
    assert counts_after(reading, most=5) == [5]


def test_it_does_not_grow_when_the_cores_are_busy():
    assert counts_after(Spell(period=0.01, waiting=0.009, work=0.02, cores_used=1.9)) == [2]


def test_it_shrinks_when_training_is_the_slower_part():
    assert counts_after(Spell(period=0.1, waiting=0.0, work=0.12, cores_used=2), cores=16) == [2]


def test_tiny_batches_move_into_the_main_process_where_they_may():
    quicker = Spell(period=0.0002, waiting=0.00015, work=0.0001, cores_used=1)
    assert counts_after(TINY, quicker, quicker) == [0, 0, 0]
    assert counts_after(TINY, may_go_inline=False) == [2]


def test_they_move_back_for_good_if_that_proves_slower():
    slower = Spell(period=0.0006, waiting=0.00055, work=0.0001, cores_used=1)
    assert counts_after(TINY, slower, TINY) == [0, 2, 2]


def test_batches_that_become_slow_leave_the_main_process():
    quicker = Spell(period=0.0002, waiting=0.00015, work=0.0001, cores_used=1)
    slow = Spell(period=0.01, waiting=0.009, work=0.009, cores_used=0.1)
    assert counts_after(TINY, quicker, slow) == [0, 0, 1]


def climbs(megabytes, available, is_fatal=False):
    """Whether any look finds a climb, with a look each second."""
    series, found = [], []
    for second, size in enumerate(megabytes):
        series = with_reading(series, Reading(second, size << 20, size << 20))
        found.append(find_climb({7: series}, available << 20, is_fatal))
    return any(found)


def test_a_leak_is_found_even_if_it_grows_in_rare_steps_or_after_a_long_rest():
    assert climbs([50] * 5 + [100] * 5 + [150], available=200)
    assert climbs([50] * 9000 + list(range(50, 200, 10)), available=200)


def test_warming_up_and_passing_batches_are_no_leak():
    assert not climbs([10, 40, 70, 70, 70], available=1000)
    assert not climbs([10, 100, 200, 300, 300], available=400, is_fatal=True)
    assert not climbs([50, 180, 50, 300, 50, 310, 50], available=500, is_fatal=True)


def test_one_step_is_enough_only_where_the_next_would_end_the_job():
    assert climbs([50, 350], available=200, is_fatal=True)
    assert not climbs([50, 350], available=200)
