"""The reader of torch's recorder: on real dumps of gloo, and entries made after NCCL's source."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from ranks.nccl import Nccl

from unstuck._core.frames import Frame
from unstuck._diagnose import known, recorded
from unstuck._diagnose.collectives import UNNAMED
from unstuck._diagnose.judge.ranks import is_due, judge
from unstuck._diagnose.render import ranks as render
from unstuck._diagnose.snapshot import Call, Rank

SYNC = Call(UNNAMED, Frame("/project/train.py", 30, "step"), certainty="possible")
WORK_WAIT = replace(SYNC, certainty="likely")
VERSIONS = [(2, 3), (2, 4), (2, 5), (2, 7), (2, 13)]


def read(nccl, members=(0, 1)):
    facts = known.recorder_of("{}.{}".format(*nccl.version))
    groups = {nccl.group: {rank: within for within, rank in enumerate(members)}}
    return recorded.entries([nccl.dump(members)], facts, groups)


def rank_of(nccl, size=2):
    made = read(nccl, range(size))
    first, *rest = [replace(c, waited=20.0) for c in recorded.waits(made, SYNC, 0)] or [None]
    counts, recent = recorded.counts(made), recorded.recent(made)
    return Rank(nccl.rank, size, call=first, queued=rest, counts=counts, recent=recent)


@pytest.mark.parametrize("version", ["2.10", "2.13", "2.15", "2.16"])
def test_a_real_dump_of_gloo(version):
    dump = json.loads((Path(__file__).with_name("dumps") / f"{version}.json").read_text())
    made = recorded.entries([dump], known.recorder_of(version), {"0": {0: 0, 1: 1}})
    assert recorded.counts(made) == {"0": 3}
    reduce, *others = recorded.waits(made, WORK_WAIT, since=0)
    assert (reduce.operation, reduce.number, reduce.shapes) == ("all_reduce", 3, "float[2, 3]")
    assert (reduce.where.file, reduce.timeout) == ("/project/record_dumps.py", 1800)
    # Only 2.16 records gloo's transfers.
    assert [(call.operation, call.peer) for call in others] == [("recv", 1)] * (version == "2.16")
    assert recorded.waits(made, SYNC, since=0) == [], "a thread that computes waits for none"
    inside = recorded.waits(made, Call("all_gather_object", reduce.where), since=0)
    assert [(call.operation, call.certainty) for call in inside] == [("all_gather_object", "sure")]
    assert recorded.waits(made, Call("recv", SYNC.where), since=0) == []


@pytest.mark.parametrize("version", VERSIONS)
def test_the_members_of_a_batch_take_its_state(version):
    nccl = Nccl(0, version=version)
    nccl.end(nccl.collective("all_reduce"))
    nccl.end(nccl.batch(("isend", 1), ("irecv", 1)))
    assert recorded.waits(read(nccl), SYNC, 0) == []
    nccl.batch(("isend", 1), ("irecv", 1))
    calls = recorded.waits(read(nccl, (2, 6)), SYNC, 0)
    assert [(c.operation, c.peer, c.number) for c in calls] == [
        ("send", 6, None),
        ("recv", 6, None),
    ]


@pytest.mark.parametrize("version", VERSIONS)
def test_a_batch_is_never_taken_for_another_ranks_collective(version):
    first, second, third = (Nccl(rank, version=version) for rank in range(3))
    for nccl, peer in (first, 1), (second, 0):
        nccl.end(nccl.batch(("isend", peer), ("irecv", peer)))
        nccl.collective("all_reduce")
    third.collective("all_reduce")
    third.collective("broadcast")
    wait = judge([rank_of(nccl, 3) for nccl in (first, second, third)])
    assert (wait.kind, wait.fate) == ("together", "open")


def test_a_coalesced_collective_is_one_call():
    ranks = [Nccl(0), Nccl(1)]
    for nccl in ranks:
        nccl.end(nccl.uneven_all_gather())
        assert rank_of(nccl).call is None
        nccl.uneven_all_gather()
    wait = judge(list(map(rank_of, ranks)))
    assert (wait.kind, wait.calls[0].number) == ("together", 2)


def test_a_collective_that_was_overtaken_is_no_wait():
    nccl = Nccl(0)
    nccl.collective("all_reduce")
    nccl.end(nccl.collective("broadcast"))
    assert rank_of(nccl).call is None


def test_an_early_irecv_or_a_recv_that_may_have_its_data_never_ends_a_job():
    for function, verdict in ("irecv", "unknown"), ("recv", "waiting"):
        ranks = [Nccl(0), Nccl(1)]
        for nccl in ranks:
            nccl.transfer(function, 1 - nccl.rank)
        wait = judge(list(map(rank_of, ranks)))
        assert (wait.kind, wait.verdict, wait.fate) == ("receive", verdict, "open")
        assert not is_due(wait, 300)


def test_a_thread_in_unknown_native_code_may_wait_for_a_collective_but_not_for_an_irecv():
    nccl = Nccl(0)
    nccl.transfer("irecv", 1)
    nccl.collective("all_reduce")
    calls = recorded.waits(read(nccl), Call(UNNAMED), 0, is_native=True)
    assert [(call.operation, call.certainty) for call in calls] == [("all_reduce", "possible")]


@pytest.mark.parametrize("needed", ["collective", "transfer"])
def test_the_late_rank_is_found_behind_any_unfinished_work(needed):
    ranks = [Nccl(0), Nccl(1)]
    for nccl in ranks:
        nccl.transfer("irecv", 1 - nccl.rank if needed == "collective" else 2)
        nccl.collective("all_reduce")
    late = Rank(2, 3, counts={"0": needed == "transfer"}, verdict="waiting")
    wait = judge([*(rank_of(nccl, 3) for nccl in ranks), late])
    assert (wait.culprits, wait.fate) == ([2], "stuck")


def test_a_rank_whose_gpu_has_not_ended_what_the_others_have_is_named():
    ranks = [Nccl(0), Nccl(1), Nccl(2)]
    for nccl in ranks:
        first, _ = nccl.collective("all_reduce"), nccl.collective("broadcast")
        if nccl.rank != 1:
            nccl.end(first)
    wait = judge([rank_of(nccl, 3) for nccl in ranks])
    assert (wait.culprits, wait.fate) == ([1], "open")
    assert render.summary(wait).startswith("rank 1 has not ended all_reduce #1 (train.py:1)")


def test_different_collectives_are_a_proof_wherever_the_threads_stand():
    first, second = Nccl(0), Nccl(1)
    first.collective("all_reduce_barrier")
    second.collective("all_reduce")["frames"] = []
    wait = judge([rank_of(first), rank_of(second)])
    assert (wait.kind, wait.fate) == ("different", "dead")
    barrier, reduce = wait.calls
    assert (barrier.operation, barrier.timeout) == ("barrier", 600)
    assert (reduce.inside, reduce.shapes) == (known.BACKWARD, "bfloat16[8, 2]")


@pytest.mark.parametrize(
    ("sizes", "kind"),
    [([(), (1,)], "together"), ([(16,), (8, 2)], "together"), ([(1,), (2,)], "shapes")],
)
def test_only_the_numbers_of_elements_have_to_agree(sizes, kind):
    ranks = [Nccl(0), Nccl(1)]
    for nccl, name, size in zip(ranks, ["all_gather", "_all_gather_base"], sizes, strict=True):
        nccl.collective(name, [size])
    assert judge(list(map(rank_of, ranks))).kind == kind


def test_a_rank_that_has_left_may_have_sent_its_part():
    receives, reduces = Nccl(0), Nccl(0)
    receives.transfer("recv", 1)
    reduces.collective("all_reduce")
    left = Rank(1, 2, state="left", verdict="waiting")
    assert [judge([rank_of(nccl), left]).fate for nccl in (receives, reduces)] == ["open"] * 2
    assert judge([rank_of(reduces), replace(left, counts={"0": 0})]).fate == "dead"


def test_two_back_ends_of_one_group_count_apart():
    nccl, gloo = Nccl(0), Nccl(0)
    nccl.collective("all_reduce")
    gloo.end(gloo.collective("barrier"))
    gloo.entries[0]["profiling_name"] = "gloo:barrier"
    made = recorded.entries([nccl.dump(), gloo.dump()], known.RECORDERS[-1], {}, mixed={"0"})
    assert recorded.counts(made) == {"0:nccl": 1, "0:gloo": 1}


@pytest.mark.parametrize(
    ("version", "backend", "variables", "says"),
    [
        ("2.2.2", "nccl", {}, "torch 2.2.2 has no Flight Recorder"),
        ("2.7.1+cu126", "gloo", {}, "torch 2.7.1+cu126 does not record gloo"),
        ("2.13.0", "mpi", {}, "torch 2.13.0 does not record mpi"),
        ("2.16.0", "nccl2", {"TORCH_NCCL_TRACE_BUFFER_SIZE": "0"}, "SIZE turns torch's"),
        ("2.13.0", "nccl", {"TORCH_NCCL_BLOCKING_WAIT": "1"}, "unsafe to read"),
        ("2.3.1", "nccl", {}, ""),
        ("2.10.0a0+git1234", "gloo", {"TORCH_FR_BUFFER_SIZE": "9"}, ""),
        ("2.16.0", "nccl2", {}, ""),
    ],
)
def test_where_there_is_no_recorder_the_reason_is_given(version, backend, variables, says):
    lack = recorded.lack(version, [backend], variables)
    assert says in lack and bool(lack) == bool(says)
