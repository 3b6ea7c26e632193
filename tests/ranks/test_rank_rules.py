"""The rules and the words, on facts alone."""

import json
from dataclasses import asdict, replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from unstuck._core.frames import Frame
from unstuck._diagnose import codec, collectives
from unstuck._diagnose.judge.ranks import is_due, judge
from unstuck._diagnose.known import BACKWARD, FORWARD
from unstuck._diagnose.render import ranks as render
from unstuck._diagnose.snapshot import Batches, Call, Rank
from unstuck._watchdog import messages

HERE = Frame("/project/train.py", 7, "step")
SITE = "/venv/lib/python3.11/site-packages/"
C10D = "torch/distributed/distributed_c10d.py"


def waiting(number, size=2, operation="barrier", at=5, waited=20.0, facts=None, **more):
    call = Call(operation, HERE, group="0", number=at, recorded_as=operation, waited=waited)
    call = replace(call, **{"timeout": 600.0, **more})
    return Rank(number, size, 100 + number, "a", call=call, counts={"0": at or 0}, **facts or {})


def late(number, size=2, **facts):
    return Rank(number, size, 100 + number, "b", counts={"0": 4}, **facts)


@pytest.mark.parametrize(
    ("facts", "waited", "due"),
    [
        ({"verdict": "working", "seconds_left": (3000, 4000)}, 60, True),
        ({"verdict": "working", "seconds_left": (100, 200)}, 60, False),
        ({"verdict": "working", "seconds_left": (100, 200)}, 320, False),
        ({"verdict": "working", "seconds_left": (10, 20)}, 460, True),
        ({"verdict": "working"}, 290, False),
        ({"verdict": "working"}, 310, True),
        ({"verdict": "waiting"}, 190, False),
        ({"verdict": "waiting"}, 210, True),
        ({"verdict": "deadlocked"}, 6, True),
        ({"state": "finished"}, 6, True),
        ({"state": "finished"}, 1, False),
    ],
)
def test_a_slow_rank_is_told_only_once_it_threatens_the_timeout(facts, waited, due):
    assert is_due(judge([waiting(0, waited=waited), late(1, **facts)]), limit=200) == due


def test_the_time_that_a_slow_rank_needs_stands_beside_the_time_left():
    slow = late(0, verdict="working", seconds_left=(3000, 3630))
    lines = render.lines(judge([slow, waiting(1, waited=60)]))
    assert "help: rank 0 needs about 55 more minutes; the barrier times out in 9 min" in lines


def test_a_rank_outside_the_group_or_one_that_has_entered_is_not_late():
    ranks = [waiting(0, 4, members=[(0, 3, 1)]), late(1, 4), late(3, 4, state="finished")]
    entered = replace(late(2, 4), counts={"0": 5})
    wait = judge([*ranks, entered])
    assert (wait.culprits, wait.proven) == ([1], False)


def test_a_transfer_that_all_have_entered_is_no_deadlock():
    pair = [waiting(n, 3, "broadcast", group="1", members=[(0, 2, 1)]) for n in (0, 1)]
    wait = judge([*pair, waiting(2, 3, at=6)])
    assert (wait.kind, wait.verdict, is_due(wait, 300)) == ("together", "waiting", False)


def test_groups_that_are_entered_in_another_order_are_a_deadlock():
    wait = judge([waiting(0, group="1"), waiting(1, group="2", where=Frame("/b.py", 1, "f"))])
    assert (wait.kind, wait.verdict) == ("different", "deadlocked")


def test_an_except_block_that_all_ranks_run_in_is_not_the_cause():
    facts = {"error": "ImportError"}
    wait = judge([waiting(0, facts=facts), waiting(1, operation="gather", facts=facts)])
    assert (wait.kind, wait.raised) == ("different", ())


def test_a_rank_that_works_in_an_except_block_is_only_slow():
    slow = late(1, error="FileNotFoundError", verdict="working", seconds_left=(3000, 3630))
    wait = judge([waiting(0), slow])
    text = "\n".join(messages.stalled(wait.verdict, render.lines(wait), wait.waited))
    assert "held up for 20 s: rank 0" in text and "`timeout=`" in text and "rror" not in text
    assert judge([waiting(0), replace(slow, verdict="waiting")]).raised


def test_a_rank_that_will_be_in_time_needs_no_fix():
    wait = judge([waiting(0), late(1, verdict="working", seconds_left=(30, 60))])
    assert render.lines(wait)[-1] == "help: let it run"


def test_a_forward_pass_on_one_rank_may_be_an_evaluation():
    forward = waiting(0, 2, collectives.UNNAMED, None, inside=FORWARD)
    first = render.advice(judge([forward, waiting(1, at=None)]))[1]
    assert "broadcasts the module's buffers" in first and "`model.module`" in first


@pytest.mark.parametrize("others", ["", BACKWARD, FORWARD, "a synced metric"])
def test_a_checkpoint_on_one_rank_is_told_to_be_a_collective(others):
    saves = waiting(0, at=None, inside="a checkpoint")
    wait = judge([saves, waiting(1, 2, "all_reduce", None, inside=others)])
    assert "help: saving a checkpoint is a collective" in "\n".join(render.lines(wait))


def test_a_rank_that_did_its_part_of_a_gather_and_finished_proves_nothing():
    done = replace(late(1, 3, state="finished"), counts={"0": 5})
    ranks = [waiting(0, 3, "gather"), late(2, 3, verdict="working")]
    wait = judge([*ranks, done])
    assert (wait.culprits, wait.fate) == ([2], "open")
    assert judge([*ranks, replace(done, counts={"0": 4})]).fate == "dead"


def test_a_job_is_not_stuck_while_any_rank_works():
    ranks = [waiting(0, 3), late(1, 3, verdict="waiting")]
    assert judge([*ranks, waiting(2, 3)]).fate == "stuck"
    assert judge([*ranks, late(2, 3, verdict="busy")]).fate == "open"


def test_a_wait_for_unrecorded_work_is_not_called_a_different_collective():
    waits = waiting(0, 2, collectives.UNNAMED, None, certainty="likely")
    wait = judge([waits, waiting(1)])
    lines = render.lines(wait)
    assert wait.fate == "open" and "different places" in lines[0] and "partner" in lines[-1]


def test_a_send_that_has_its_receiver_is_a_transfer():
    pair = [waiting(0, 2, "send", None, peer=1), waiting(1, 2, "recv", None, peer=0)]
    assert (judge(pair).kind, judge(pair).fate) == ("together", "open")


def test_ranks_in_one_barrier_agree_before_all_have_read_their_recorder():
    assert judge([waiting(0), waiting(1, at=None, group="")]).kind == "together"


def test_an_exit_is_no_error_to_fix():
    leaving = waiting(1, facts={"error": "SystemExit"})
    lines = render.lines(judge([waiting(0, operation="all_reduce"), leaving]))
    assert lines[0].startswith("rank 1 is on the way out") and "same step" in lines[-1]


def test_ranks_that_each_wait_to_send_are_told_so():
    lines = render.lines(judge([waiting(n, 2, "send", None, peer=1 - n) for n in (0, 1)]))
    assert "each wait to send" in lines[0] and "receive first" in lines[-1]


def test_a_thread_that_listens_or_is_not_awaited_is_not_the_rank_s_wait():
    def at(file, function):
        return Frame(SITE + file, 1, function), HERE

    joins, reduces = at("threading.py", "join"), at(C10D, "all_reduce")
    assert collectives.awaited_thread(joins, [joins, reduces]) == 1
    assert collectives.awaited_thread(joins, [at(C10D, "recv")]) is None
    assert collectives.awaited_thread(at("queue.py", "get"), [reduces]) is None


def test_a_rank_that_is_stuck_in_mid_epoch_is_not_blamed_on_its_batches():
    ahead = waiting(
        0, operation="all_reduce", inside=BACKWARD, facts={"loaders": [Batches(1, 9, 4)]}
    )
    wait = judge([ahead, late(1, loaders=[Batches(1, 7, 4)])])
    assert not (wait.uneven or wait.skipped or wait.likely_uneven)


@pytest.mark.parametrize(
    ("taken", "line", "skipped"), [(6, 3, True), (5, 9, True), (5, 3, False), (4, 9, False)]
)
def test_only_a_rank_that_is_past_the_backward_pass_has_skipped_it(taken, line, skipped):
    def loaders(taken):  # The first is one that was only peeked into.
        return {"loaders": [Batches(0, None, 2, is_latest=False), Batches(0, None, taken)]}

    backward = waiting(0, operation="all_reduce", inside=BACKWARD, facts=loaders(5))
    other = waiting(1, where=replace(HERE, line=line), facts=loaders(taken))
    assert bool(judge([backward, other]).skipped) == skipped


def test_the_odd_one_out_is_never_cut_off():
    ranks = [waiting(n, 101, where=Frame("/a.py", n % 10, "f")) for n in range(100)]
    lines = render.lines(judge([*ranks, waiting(100, 101, "gather")]))
    assert lines[1].startswith("rank 100 (a, pid 200) waits in gather #5") and len(lines) <= 8


@given(st.sets(st.integers(0, 40)).map(sorted))
def test_runs_hold_exactly_their_numbers(numbers):
    assert [n for run in collectives.runs(numbers) for n in range(*run)] == numbers


CALLS = st.builds(
    Call,
    st.sampled_from(["barrier", "recv", "send", "init_process_group", collectives.UNNAMED]),
    st.none() | st.just(HERE),
    st.sampled_from(["", BACKWARD, FORWARD, "a checkpoint"]),
    st.none() | st.integers(0, 3),
    number=st.none() | st.integers(1, 2),
    recorded_as=st.sampled_from(["barrier", "all_reduce"]),
    shapes=st.sampled_from(["float[1]", "float[2]"]),
    waited=st.none() | st.floats(0, 99),
    timeout=st.none() | st.floats(1, 99),
)
RANKS = st.builds(
    Rank,
    st.integers(0, 3),
    st.just(4),
    state=st.sampled_from(["running", "stopped", "left", "finished", "dead"]),
    call=st.none() | CALLS,
    recent=st.tuples() | st.tuples(CALLS),
    loaders=st.tuples() | st.tuples(st.builds(Batches, *[st.integers(0, 2)] * 3)),
    error=st.sampled_from(["", "KeyError"]),
    verdict=st.sampled_from(["unknown", "working", "waiting", "deadlocked"]),
    seconds_left=st.none() | st.just([1.0, 1e5]),
)


@given(st.lists(RANKS, max_size=5))
def test_any_facts_survive_json_and_give_an_answer(ranks):
    ranks = [codec.build(Rank, json.loads(json.dumps(asdict(rank)))) for rank in ranks]
    wait = judge(ranks)
    assert (wait is None) == (not any(rank.call for rank in ranks))
    if wait:
        assert is_due(wait, 3) in (True, False) and all(render.lines(wait))


@pytest.mark.parametrize(
    ("frames", "operation", "inside"),
    [
        (f"{C10D}:all_gather {C10D}:all_gather_object", "all_gather_object", ""),
        (f"{C10D}:barrier torchmetrics/metric.py:sync", "barrier", "a synced metric"),
        (f"{C10D}:barrier trainer/trainer.py:save_checkpoint", "barrier", "a checkpoint"),
        ("torch/autograd/__init__.py:backward torch/utils/checkpoint.py:f", "all_reduce", BACKWARD),
        ("torch/distributed/checkpoint/filesystem.py:_write_item", None, None),
        ("torch/nn/modules/linear.py:forward torch/nn/parallel/distributed.py:forward", None, None),
    ],
)
def test_a_stack_shows_its_collective(frames, operation, inside):
    places = (frame.split(":") for frame in frames.split())
    stack = (*(Frame(SITE + file, 1, function) for file, function in places), HERE)
    call = collectives.call_in(stack, "")
    assert (call and (call.operation, call.where, call.inside)) == (
        operation and (operation, HERE, inside)
    )
