"""Recognises the processes and threads of the standard pools and torch's loader by their stacks."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from typing import Literal

from unstuck._core.frames import Stack
from unstuck._diagnose.rules.verdict import Finding
from unstuck._os.stacks import origin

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
_PARENTS_WAIT_IN = (
    POOL,
    _EXECUTOR,
    "concurrent/futures/_base.py",
    "multiprocessing/managers.py",
    "data/dataloader.py",
    "joblib/parallel.py",
)
_COMMAND = re.compile(r"[/\\](bin|Scripts)[/\\][\w-]+(\.exe.*)?$")


def role_of(finding: Finding) -> Role:
    if not finding.stacks:
        return "process"
    main = finding.stacks[0]
    if loop := _work_loop(main):
        return loop[0]
    if serves_proxies(main):
        return "helper"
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
    feeders = filter(feeds_a_queue, worker.stacks)
    return any(worker.wakeups_of(stack) for stack in feeders)


def waits_for_children(finding: Finding) -> bool:
    if finding.verdict != "waiting" or finding.stack is None:
        return False
    return bool(finding.wait and finding.wait.kind == "child") or waits_for_workers(finding.stack)


def waits_for_workers(stack: Stack) -> bool:
    """Whether the user's line has called into a pool, a loader or a wait for a process."""
    inner = below_user(stack)
    if loop := _work_loop(inner):  # A worker's outer frames are a pool's too.
        inner = Stack(inner.frames[: loop[1]])
    ours = [f.file.replace("\\", "/") for f in inner.frames if origin(f.file) == "unstuck"]
    if ours:
        return not any("/worker/" in file or "/_worker/" in file for file in ours)
    joins = inner.runs("multiprocessing/process.py", "join") or inner.runs("subprocess.py", "_wait")
    return joins or any(inner.runs(file) for file in _PARENTS_WAIT_IN)


def below_user(stack: Stack) -> Stack:
    """The frames that the user's innermost line has called, or all if there is no such line."""
    frames = itertools.takewhile(lambda frame: origin(frame.file) != "user", stack.frames)
    return Stack(tuple(frames))


def is_in_a_library(stack: Stack) -> bool:
    return any(origin(frame.file) == "library" for frame in below_user(stack).frames)


def runs_users_code(stack: Stack) -> bool:
    # The script that starts a command such as torchrun is not the user's own.
    return any(origin(f.file) == "user" and not _COMMAND.search(f.file) for f in stack.frames)


def runs_a_task(stack: Stack) -> bool:
    """Whether a pool's thread is in the code that it was given: a task, its input or a callback."""
    in_pool = stack.runs(POOL, "worker", "_handle_tasks", "_handle_results")
    in_pool = in_pool or stack.runs("concurrent/futures/thread.py", "run")
    given = any(origin(frame.file) in ("user", "library") for frame in stack.frames)
    return in_pool and given and not stack.main


def all_sleep(tasks: Sequence[Stack]) -> bool:
    return bool(tasks) and all(task.is_at("asyncio/tasks.py", "sleep") for task in tasks)


def feeds_a_queue(stack: Stack) -> bool:
    return stack.runs("multiprocessing/queues.py", "_feed")


def is_a_timer(stack: Stack) -> bool:
    return stack.is_within("threading.py") and stack.runs("threading.py", "run")


def serves_proxies(stack: Stack) -> bool:
    return stack.runs("multiprocessing/managers.py", "serve_forever", "serve_client")


def may_be_a_service(stack: Stack) -> bool:
    """Whether it is a thread that the program or a library started, other than a pool's own."""
    internal = stack.runs(POOL) or stack.runs(_EXECUTOR) or stack.runs("tqdm/_monitor.py")
    ours = any(origin(frame.file) == "unstuck" for frame in stack.frames)
    return not (stack.main or internal or ours or feeds_a_queue(stack))


def handles_a_request(stack: Stack) -> bool:
    return stack.runs("socketserver.py", "finish_request") and not stack.is_at("socket.py")


def is_idle_server(stack: Stack) -> bool:
    inner = below_user(stack)
    named = any(
        frame.function in ("serve_forever", "wait_for_termination") for frame in inner.frames
    )
    return named or (inner.is_at("selectors.py") and inner.runs("ipykernel/kernelapp.py"))


def being_imported(stack: Stack) -> str:
    """What a spawned worker is importing before it can start, or "" for any other thread."""
    if not stack.runs("multiprocessing/spawn.py") and not stack.runs("_worker/spawned.py"):
        return ""
    files = [f.file.replace("\\", "/") for f in reversed(stack.frames) if f.function == "<module>"]
    del files[:1]  # The worker's own command comes first, then the script, then what that imports.
    started = stack.runs("multiprocessing/process.py", "_bootstrap") or stack.runs(
        "_worker/worker.py"
    )
    if started or not files:
        return ""
    file = files[stack.runs("multiprocessing/spawn.py", "prepare") and len(files) > 1]
    if origin(file) == "library":
        return file.rpartition("-packages/")[2].partition("/")[0].removesuffix(".py")
    return file.removesuffix("/__init__.py").rpartition("/")[2]


def is_exiting(stack: Stack) -> bool:
    """Whether it is a main thread whose script, or whose function in a child, has returned."""
    if not stack.main or not stack.frames:
        return False
    outermost = stack.frames[-1]
    runs_script = outermost.function in ("<module>", "_run_module_as_main", "_bootstrap")
    cleans_up = stack.runs("threading.py", "_shutdown") or stack.runs("util.py", "_exit_function")
    return cleans_up or not (runs_script or origin(outermost.file) == "unstuck")


def _work_loop(main: Stack) -> tuple[Role, int] | None:
    """The innermost work loop, and the index of its frame."""
    for index, frame in enumerate(main.frames):
        for role, file, function in _WORK_LOOPS:
            if Stack((frame,)).runs(file, function):
                return role, index
    return None


def is_at_rendezvous(stack: Stack | None) -> bool:
    """Whether this is torchrun, which has yet to meet the job's other machines."""
    return bool(
        stack and stack.runs("torch/distributed/elastic/agent/server/api.py", "_rendezvous")
    )
