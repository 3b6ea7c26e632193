"""The rules and the words, on facts alone. NCCL's entries are made up after torch's source."""

import json
from dataclasses import asdict, replace
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from unstuck._core.frames import Frame, Stack
from unstuck._diagnose.render import ranks as render
from unstuck._diagnose.rules import collectives
from unstuck._diagnose.rules.collectives import BACKWARD, Batches, Call, Rank
from unstuck._diagnose.rules.ranks import is_due, judge
from unstuck._watchdog import messages
from unstuck._watchdog.ranks.recorder import Recorder

HERE = Frame("/project/train.py", 7, "step")
SITE = "/venv/lib/python3.11/site-packages/"
C10D = "torch/distributed/distributed_c10d.py"


def waiting(number, size=2, operation="barrier", at=5, waited=20.0, facts=None, **more):
    call = Call(operation, HERE, group="0", number=at, recorded_as=operation, waited=waited)
    call = replace(call, **{"timeout": 600.0, **more})
    return Rank(number, size, 100 + number, "a", call=call, counts={"0": at}, **facts or {})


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
    text = "\n".join(messages.ranks_wait(wait.verdict, render.lines(wait), wait.waited))
    assert "held up for 20 s: rank 0" in text and "`timeout=`" in text and "rror" not in text
    assert judge([waiting(0), replace(slow, verdict="waiting")]).raised


def test_a_rank_that_will_be_in_time_needs_no_fix():
    wait = judge([waiting(0), late(1, verdict="working", seconds_left=(30, 60))])
    assert render.lines(wait)[-1] == "help: let it run"


def test_a_forward_pass_on_one_rank_may_be_an_evaluation():
    forward = waiting(0, 2, collectives.UNNAMED, None, inside=collectives.FORWARD)
    assert "`model.module`" in render.lines(judge([forward, waiting(1, at=None)]))[-1]


def test_an_exit_is_no_error_to_fix():
    leaving = waiting(1, facts={"error": "SystemExit"})
    lines = render.lines(judge([waiting(0, operation="all_reduce"), leaving]))
    assert lines[0].startswith("rank 1 is on the way out") and "same step" in lines[-1]


def test_ranks_that_each_wait_to_send_are_told_so():
    lines = render.lines(judge([waiting(n, 2, "send", None, peer=1 - n) for n in (0, 1)]))
    assert "each wait to send" in lines[0] and "receive first" in lines[-1]


def test_a_thread_that_listens_or_is_not_awaited_is_not_the_rank_s_wait():
    def at(file, function):
        return Stack((Frame(SITE + file, 1, function), HERE))

    joins, reduces = at("threading.py", "join"), at(C10D, "all_reduce")
    assert collectives.awaited_thread(joins, [joins, reduces]) is reduces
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
    st.sampled_from(["", BACKWARD, collectives.FORWARD, "a checkpoint"]),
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
    ranks = [collectives.rank_from(json.loads(json.dumps(asdict(rank)))) for rank in ranks]
    wait = judge(ranks)
    assert (wait is None) == (not any(rank.call for rank in ranks))
    if wait:
        assert is_due(wait, 3) in (True, False) and all(render.lines(wait))


@pytest.mark.parametrize(
    ("frames", "operation", "inside"),
    [
        (f"{C10D}:all_gather {C10D}:all_gather_object", "all_gather_object", ""),
        (f"{C10D}:barrier torchmetrics/metric.py:sync", "barrier", "a synced metric"),
        (f"{C10D}:barrier lightning/trainer.py:save_checkpoint", "barrier", "a checkpoint"),
        ("torch/autograd/__init__.py:backward torch/utils/checkpoint.py:f", "all_reduce", BACKWARD),
        ("torch/distributed/checkpoint/filesystem.py:_write_item", None, None),
        ("torch/nn/modules/linear.py:forward torch/nn/parallel/distributed.py:forward", None, None),
    ],
)
def test_a_stack_shows_its_collective(frames, operation, inside):
    places = (frame.split(":") for frame in frames.split())
    stack = Stack((*(Frame(SITE + file, 1, function) for file, function in places), HERE))
    assert collectives.call_in(stack, "") == (operation and Call(operation, HERE, inside))


def nccl(name, number, state, p2p=False, created=2e9):
    return {
        "profiling_name": name,
        "process_group": ("7", "undefined"),
        "collective_seq_id": number,
        "time_created_ns": created + number,
        "state": state,
        "retired": False,
        "is_p2p": p2p,
        "timeout_ms": 600_000,
        "input_sizes": [[8, 2]],
        "input_dtypes": ["BFloat16"],
        "frames": [],
    }


def test_nccl_is_believed_by_its_oldest_open_entry():
    world = SimpleNamespace(pg_names={"pg": "7"}, pg_group_ranks={"pg": {2: 0, 6: 1}})
    torch = SimpleNamespace(_C=SimpleNamespace(_distributed_c10d=None))
    recorder = Recorder(SimpleNamespace(_world=world, torch=torch), since=1)
    assert recorder.read().counts is None
    read = recorder.interpret(
        [
            nccl("nccl:broadcast", 99, "started", created=0),
            nccl("nccl:all_reduce", 1, "completed"),
            nccl("nccl:all_reduce", 2, "started"),
            nccl("nccl:all_reduce_barrier", 3, "scheduled"),
        ]
    )
    call = read.pending
    assert (read.on_gpu, read.counts, read.recent[-1].operation) == (True, {"7": 3}, "barrier")
    assert (call.number, call.inside, call.members) == (2, BACKWARD, [(2, 7, 4)])
    assert (call.shapes, call.timeout) == ("bfloat16[8, 2]", 600)
    receive = recorder.interpret([nccl("nccl:recv 0<-1", 3, "started", p2p=True)]).pending
    assert (receive.operation, receive.peer, receive.number) == ("recv", 6, None)
