"""Recognises the processes and threads of the standard pools and torch's loader by their stacks."""

from __future__ import annotations

from typing import Literal

from unstuck._core.frames import Stack
from unstuck._diagnose.rules.verdict import Finding

Role = Literal["Pool worker", "executor worker", "loader worker", "worker", "helper", "process"]

POOL = "multiprocessing/pool.py"
_EXECUTOR = "concurrent/futures/process.py"
_LOKY = "loky/process_executor.py"
_WORK_LOOPS: tuple[tuple[Role, str, str], ...] = (
    ("Pool worker", POOL, "worker"),
    ("executor worker", _EXECUTOR, "_process_worker"),
    ("executor worker", _LOKY, "_process_worker"),
    ("loader worker", "torch/utils/data/_utils/worker.py", "_worker_loop"),
)
_HELPERS = (
    "resource_tracker.py",
    "multiprocessing/semaphore_tracker.py",
    "multiprocessing/forkserver.py",
    "unstuck/_worker/keeper.py",
    "unstuck/_child/keeper.py",  # in a job that runs release 0.1.0
)


def role_of(finding: Finding) -> Role:
    if not finding.stacks:
        return "process"
    main = finding.stacks[0]
    if loop := _work_loop(main):
        return loop[0]
    innermost = Stack(main.frames[:3])
    is_helper = finding.verdict == "waiting" and any(innermost.runs(file) for file in _HELPERS)
    return "helper" if is_helper else "process"


def is_idle_worker(finding: Finding) -> bool:
    """Whether its work loop is asking the queue for a task."""
    if finding.verdict != "waiting" or not finding.stacks:
        return False
    main = finding.stacks[0]
    loop = _work_loop(main)
    inner = Stack(main.frames[: loop[1]] if loop else ())
    # Check the innermost frames too, since `get` unpickles the task, which may run the user's code.
    return inner.runs("queues.py", "get") and inner.is_within(
        "queues.py", "connection.py", "synchronize.py", "selectors.py"
    )


def results_arrive(owner: Finding) -> bool:
    """Whether the thread that collects a pool's results woke, which nothing else makes it do."""
    return any(
        owner.wakeups_of(stack)
        for stack in owner.stacks
        if stack.runs(POOL, "_handle_results")
        or any(stack.runs(file, "run", "_queue_management_worker") for file in (_EXECUTOR, _LOKY))
    )


def takes_results(finding: Finding) -> bool:
    """Whether futures keep ending a wait that has no timeout, as in a thread pool's `map`."""
    stack, wait = finding.stack, finding.wait
    if stack is None or wait is None or wait.timed is not False or finding.activity.wakers:
        return False
    iterating = stack.runs("concurrent/futures/_base.py", "result_iterator", "as_completed")
    return iterating and stack.is_at("threading.py") and (finding.wakeups_of(stack) or 0) > 1


def sends_batches(worker: Finding) -> bool:
    """A loader worker's feeder thread wakes only to send a batch."""
    feeders = (s for s in worker.stacks if s.runs("multiprocessing/queues.py", "_feed"))
    return any(worker.wakeups_of(stack) for stack in feeders)


def waits_for_children(finding: Finding) -> bool:
    if finding.verdict != "waiting" or finding.stack is None:
        return False
    if finding.wait and finding.wait.kind == "child":
        return True
    # Only frames called from the user's line count, since a worker's outer frames are a pool's too.
    frames = finding.stack.frames
    inner = Stack(frames[: frames.index(finding.where)] if finding.where in frames else frames)
    files = (POOL, _EXECUTOR, "multiprocessing/queues.py", "multiprocessing/process.py")
    return any(
        inner.runs(file)
        for file in (*files, "concurrent/futures/_base.py", "subprocess.py", "data/dataloader.py")
    ) or any("/unstuck/_" in frame.file.replace("\\", "/") for frame in inner.frames)


def _work_loop(main: Stack) -> tuple[Role, int] | None:
    """The innermost work loop, and the index of its frame."""
    for index, frame in enumerate(main.frames):
        for role, file, function in _WORK_LOOPS:
            if Stack((frame,)).runs(file, function):
                return role, index
    return None
