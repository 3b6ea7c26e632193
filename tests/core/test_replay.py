"""A simulated lane: whatever its deaths and hidden state, the plans end at its true state."""

from hypothesis import given, settings
from hypothesis import strategies as st

from unstuck._core import sizing
from unstuck._core.replay import EVIDENCE, Checkpoint, Checkpoints
from unstuck._core.rotation import ReadAhead, Rotation
from unstuck._core.stalls import Stall


def step(state, has_counter):
    """The generator is saved in marks. The counter is not, and shows in one batch of 50."""
    generator, counter = state[0] * 48271 % 2147483647, state[1] + has_counter
    return (generator, counter), generator + (counter if counter % 50 == 0 else 0)


@settings(derandomize=True)
@given(st.lists(st.sampled_from(["batch"] * 6 + ["mark", "death"]), max_size=200), st.booleans())
def test_the_first_plan_that_passes_its_checks_is_exact(events, has_counter):
    state, digests, checkpoints = (1, 0), [], Checkpoints()
    for event in events:
        if event == "batch":
            state, digest = step(state, has_counter)
            digests.append(digest)
        elif event == "mark":
            checkpoints.add(
                Checkpoint(hash(state), 0, {"generator": state[0]}, position=len(digests))
            )
        else:
            for plan in checkpoints.plans(len(digests), 0):
                states = [(plan.start.saved["generator"] if plan.start else 1, 0)]
                passed = True
                for digest in digests[plan.position :]:
                    after, again = step(states[-1], has_counter)
                    states.append(after)
                    passed &= again == digest
                if plan.check:
                    assert len(digests) - plan.position >= EVIDENCE
                    passed &= hash(states[plan.check.position - plan.position]) == plan.check.whole
                if passed:
                    break
            assert states[-1] == state


def test_a_lane_whose_start_is_gone_has_no_plan():
    assert Checkpoints().plans(100, oldest=10) == []


@settings(derandomize=True)
@given(st.lists(st.integers(0, 6), min_size=1, max_size=5), st.integers(1, 3))
def test_streams_are_delivered_in_turn_whatever_the_prefetch(lengths, prefetch):
    rotation, left, delivered = Rotation(len(lengths)), list(lengths), []
    pending = [rotation.choose() for _ in range(prefetch * len(lengths))]
    while pending:
        lane = pending.pop(0)
        if left[lane]:
            left[lane] -= 1
            delivered.append(lane)
        elif not rotation.end(lane):
            continue
        pending += [chosen for chosen in [rotation.choose()] if chosen is not None]
    assert delivered == [lane for turn in range(6) for lane, n in enumerate(lengths) if turn < n]


@settings(derandomize=True)
@given(st.lists(st.tuples(st.sampled_from([100, 5 << 20, 40 << 20]), st.booleans()), max_size=80))
def test_reading_ahead_keeps_stocks_depth_and_never_orders_past_its_budget(batches):
    ahead, on_order, largest = ReadAhead(prefetch=2), 4, 1
    for size, waited in batches:
        largest = max(largest, size)
        more = ahead.wanted(on_order - 1, 2, size, waited)
        on_order += more - 1
        assert on_order >= 4
        assert not more or on_order <= max(4, ReadAhead.BUDGET // largest)


def test_notices_back_off_and_a_suspended_watcher_does_not_count():
    stall, noticed = Stall(notice_after=10), []
    for now in range(100):
        stall.see(now, "item 1")
        if stall.seconds >= stall.due:
            noticed.append(now)
            stall.noticed()
    assert noticed == [10, 20, 40, 80]
    stall.see(100, "item 2")
    stall.see(5000, "item 2")
    assert stall.seconds == 2


def test_a_climb_is_told_from_a_plateau_and_copying_from_leaking():
    def readings(private, resident):
        return {
            7: [
                sizing.Reading(t, int(p * 1e6), int(r * 1e6))
                for t, (p, r) in enumerate(zip(private, resident, strict=True))
            ]
        }

    assert sizing.find_climb(readings([100, 200, 200], [100, 200, 200]), 500e6) is None
    assert sizing.find_climb(readings([100, 115, 130], [100, 115, 130]), 9e9) is None
    leak = sizing.find_climb(readings([100, 200, 300], [100, 200, 300]), 500e6)[1]
    copy = sizing.find_climb(readings([100, 200, 300], [900, 900, 900]), 500e6)[1]
    assert (leak.copying, copy.copying, leak.seconds_left) == (False, True, 5)


def test_a_shortcut_that_proves_nothing_is_offered_only_where_it_is_asked_for():
    checkpoints = Checkpoints()
    for position in (10, 20):
        checkpoints.add(Checkpoint(0, 0, {"own": {}}, False, position, "a file", "a file"))
    assert [plan.position for plan in checkpoints.plans(21, oldest=0)] == [0]
    assert checkpoints.plans(21, oldest=5) == []
    assert [plan.position for plan in checkpoints.plans(21, oldest=0, exact=False)] == [0, 10]
    assert [plan.position for plan in checkpoints.plans(21, oldest=0, lenient=True)] == [10, 0]
