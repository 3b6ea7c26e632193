"""The wait graph, on facts that are made up."""

from hypothesis import given
from hypothesis import strategies as st

from unstuck._core.frames import Frame, Stack
from unstuck._diagnose.render import jobs
from unstuck._diagnose.rules.activity import Activity, Wait
from unstuck._diagnose.rules.conclusion import conclude
from unstuck._diagnose.rules.job import Job, Member
from unstuck._diagnose.rules.threads import Awaited, DeadThread, ThreadFacts
from unstuck._diagnose.rules.verdict import Finding

LOCK = Wait("lock", timed=False)


def process(pid, *threads, parent=0, **more):
    """Thread number n has the ident n + 1, and stands on line n + 1."""
    idents = range(1, len(threads) + 1)
    stacks = tuple(Stack((Frame("job.py", i, "f"),), f"t{i}", i, i, i == 1) for i in idents)
    activity = Activity(seconds=2, threads=tuple(idents), wakeups=dict.fromkeys(idents, 0))
    facts = dict(zip(idents, threads, strict=True))
    finding = Finding(pid, "waiting", stacks=stacks, activity=activity, threads=facts)
    return Member(finding, parent, "python job.py", **more)


def behind(holder, wait=LOCK):
    return ThreadFacts(wait, Awaited("lock", threads=(holder + 1,)))


WORKS = ThreadFacts(advance="steps")
SLEEPS = ThreadFacts(Wait("sleep", timed=True))


@given(st.lists(st.integers(0, 7) | st.sampled_from(["works", "sleeps"]), min_size=8, max_size=8))
def test_the_verdict_is_that_of_the_main_threads_chain_whatever_the_others_do(waits):
    ends = {"works": WORKS, "sleeps": SLEEPS}
    job = Job((process(1, *(ends.get(wait) or behind(wait) for wait in waits)),))
    path = [0]
    while isinstance(following := waits[path[-1]], int) and following not in path:
        path.append(following)
    conclusion = conclude(job)
    if following == "sleeps":  # A sleeper may be waiting for any thread that works.
        assert conclusion.verdict == ("working" if "works" in waits else "waiting")
    else:
        assert conclusion.verdict == ("working" if following == "works" else "deadlocked")
    if conclusion.verdict != "working":
        assert [hop.node.stack.ident - 1 for hop in conclusion.chain.hops] == path
        assert f"job.py:{path[-1] + 1} " in "\n".join(jobs.paragraph(job, conclusion))


def test_a_timeout_in_a_cycle_makes_it_no_deadlock():
    conclusion = conclude(Job((process(1, behind(1), behind(0, Wait("lock", timed=True))),)))
    assert (conclusion.verdict, conclusion.chain.cycle) == ("waiting", 0)


def test_another_jobs_work_is_no_progress_of_this_one():
    waiter = process(1, ThreadFacts(Wait("file lock", "/a.lock", timed=False, peers=(2,))))
    job = Job((waiter,), outsiders=(process(2, WORKS),))
    conclusion = conclude(job)
    assert conclusion.verdict == "waiting" and not conclusion.at_rest
    assert "held by process 2 (python job.py), which is working" in jobs.summary(job, conclusion)


def test_a_process_that_may_not_be_read_ends_the_chain_at_its_pid():
    waiter = process(1, ThreadFacts(Wait("file lock", "/a.lock", timed=False, peers=(2,))))
    hidden = Member(Finding(2, "unknown", obstacle="refused"), 0, "python prep.py")
    job = Job((waiter,), outsiders=(hidden,))
    assert jobs.summary(job, conclude(job)).endswith(
        "process 2 (python prep.py), which is not ours to read, so what it waits for is unknown"
    )


def test_a_shell_that_polls_is_named_and_not_the_sleep_that_it_runs_just_now():
    def program(pid, parent, command, wakeups):
        activity = Activity(seconds=2, threads=(pid,), wakeups={pid: wakeups})
        facts = {0: SLEEPS}
        finding = Finding(pid, "waiting", activity=activity, threads=facts, obstacle="not python")
        return Member(finding, parent, command)

    job = Job((program(1, 0, "sh", 2), program(2, 1, "sleep", 0)))
    assert "process 1 (sh) is polling" in jobs.summary(job, conclude(job))


def test_a_thread_that_died_earlier_is_named_as_text():
    dead = DeadThread("prefetch", "KeyError: '\x1b[2J'", Frame("job.py", 9, "fill"))
    starving = ThreadFacts(LOCK, Awaited("queue", "get", sure=False))
    job = Job((process(1, starving, dead_threads=(dead,)),))
    screen = jobs.screen(job, conclude(job), {})
    assert r"  thread prefetch died earlier, at job.py:9 in fill: KeyError: '\x1b[2J'" in screen
