"""The entry of a spawned interpreter: becomes a worker, or a keeper that forks them."""

from __future__ import annotations

import atexit
import contextlib
import faulthandler
import gc
import importlib
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from multiprocessing import spawn, util
from typing import Any

from unstuck._inspect.fingerprint import fingerprints
from unstuck._inspect.walk import ObjectWalk, users_modules
from unstuck._ipc.link import Link
from unstuck._ipc.protocol import Identity, Parked, Ready, Record
from unstuck._os import devices
from unstuck._os.native import memory, processes
from unstuck._worker import own_stack
from unstuck._worker.faults import prepare_for_faults
from unstuck._worker.libraries import Import
from unstuck._worker.worker import (
    IDLE_LIFE,
    ParentLink,
    flush_streams,
    run_as_child,
)

_SNAPSHOT_BUDGET = 100_000


@dataclass
class Preparation(Record):
    """A new interpreter's first message. Its handle is the slot."""

    stock: dict[str, Any]  # what multiprocessing tells a spawned child
    parent: int
    hide_hash_seed: bool
    modules: list[str] = field(default_factory=list)  # the program's, or a server's preloads
    role: str = "worker"  # or "keeper", which imports `libraries`, or "server", as in forkserver
    libraries: list[Import] = field(default_factory=list)
    reusable: bool = False


@dataclass
class Imported(Ready):
    """A keeper's message that it is ready, and which libraries it has imported."""

    ran: list[Import]
    covered: set[Import]
    is_standby: bool


def main() -> None:
    # Until there is work to interrupt, Ctrl-C is the parent's to report.
    interrupt = signal.signal(signal.SIGINT, lambda *_: None)
    pipe, sentinel = processes.attach(sys.argv[1:])
    link = Link(pipe)
    while (messages := link.read()) == []:
        pass
    if messages is None:
        return
    preparation = messages.pop(0)
    assert isinstance(preparation, Preparation)
    parent_link = ParentLink(link, preparation.handles[0], messages)
    # Outside Linux, die_with() needs a thread, which a process that forks should not have.
    if preparation.role == "worker" or sys.platform == "linux":
        processes.die_with(sentinel)
    if preparation.hide_hash_seed:
        del os.environ["PYTHONHASHSEED"]
    prepare_for_faults(parent_link.log, preparation.parent)
    signal.signal(signal.SIGINT, interrupt)
    if preparation.role == "worker":
        sys.exit(_run_worker(parent_link, preparation, sentinel))
    elif preparation.role == "server":
        _run_server(parent_link, preparation, sentinel)
    else:
        _run_keeper(parent_link, preparation, sentinel)


def _run_worker(parent_link: ParentLink, preparation: Preparation, sentinel: int) -> int:
    own_stack.answer_requests(parent_link.slot, parent_link.log)
    with _importing(parent_link):
        spawn.prepare(preparation.stock)
        for name in preparation.modules:
            importlib.import_module(name)
    return run_as_child(parent_link, sentinel, lambda: _work(parent_link, preparation))


@contextlib.contextmanager
def _importing(parent_link: ParentLink) -> Iterator[None]:
    process: Any = multiprocessing.current_process()
    process._inheriting = True  # This makes any attempt to start a process raise.
    try:
        with _stderr_in_log(parent_link):
            yield
    except BaseException as error:
        parent_link.fail_to_start(error)
    del process._inheriting


@contextlib.contextmanager
def _stderr_in_log(parent_link: ParentLink) -> Iterator[None]:
    """Capture stderr for the parent's error: native libraries print why they fail, and exit."""
    try:
        stderr = os.dup(2)
    except OSError:  # Under pythonw there is no stderr.
        yield
        return
    os.dup2(parent_link.log, 2)
    try:
        yield
    finally:
        flush_streams()
        os.dup2(stderr, 2)
        os.close(stderr)
    if printed := parent_link.take_log():
        with contextlib.suppress(OSError):
            os.write(2, printed.encode())


def _run_server(parent_link: ParentLink, preparation: Preparation, sentinel: int) -> None:
    with _importing(parent_link):
        spawn.prepare(preparation.stock)
        for name in preparation.modules:
            with contextlib.suppress(ImportError):
                importlib.import_module(name)
    parent_link.ready()
    processes.outlive(sentinel)
    _fork_on_request(parent_link, preparation, sentinel, util._run_after_forkers)  # type: ignore[attr-defined]


def _run_keeper(parent_link: ParentLink, preparation: Preparation, sentinel: int) -> None:
    if sys.platform == "linux":
        from unstuck._os.native import pipes
        from unstuck._worker.forkable import Importer

        importer = Importer()
        # Forking closes the link, but a standby will need it.
        spare = os.dup(parent_link.link.pipe.handle)
        with _importing(parent_link):
            spawn.prepare(preparation.stock)
            importer.run(preparation.libraries)
        # The standby follows its own parent, the first keeper, which still dies with the program.
        if importer.is_standby:
            parent_link.link, preparation.parent = (
                Link(pipes.Pipe(spare, blocking=True)),
                os.getppid(),
            )
        else:
            os.close(spare)
            processes.outlive(sentinel)
        parent_link.link.send(Imported(importer.ran, importer.covered(), importer.is_standby))
        _fork_on_request(parent_link, preparation, sentinel, importer.generators.reseed)


def _fork_on_request(
    parent_link: ParentLink, own: Preparation, sentinel: int, after_fork: Callable[[], None]
) -> None:
    if sys.platform != "win32":
        from unstuck._worker.keeper import Keeper

        def run_worker(parent_link: ParentLink, unblock_signals: Callable[[], object]) -> int:
            if not isinstance(preparation := parent_link.receive(), Preparation):
                return 0
            prepare_for_faults(parent_link.log, preparation.parent)
            unblock_signals()
            after_fork()
            return _run_worker(parent_link, preparation, sentinel)

        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        # Import the workers' own code here too, so that they share it.
        importlib.import_module("unstuck._worker.tasks")
        if "torch" in sys.modules:
            with contextlib.suppress(Exception):
                importlib.import_module("unstuck._loader.worker.program")
        faulthandler.disable()
        os.close(parent_link.log)
        flush_streams()
        memory.return_free_heap()
        method = "forkserver" if own.role == "server" else "spawn"
        Keeper(parent_link.link, own.parent, method, run_worker).run(mask)


def _work(parent_link: ParentLink, preparation: Preparation) -> None:
    fresh = _snapshot() if preparation.reusable else None
    if preparation.reusable:
        gc.freeze()  # This makes the collection between jobs quick.
    while True:
        program = parent_link.load_program()
        exit_work = _exit_work()
        program.serve(parent_link)
        # An idle process would keep its context, and hundreds of megabytes of the GPU's memory.
        if fresh is None or not parent_link.may_stay or devices.is_started():
            return
        del program
        parent_link.definitions.undo()
        gc.collect()
        util._run_finalizers()  # type: ignore[attr-defined]
        flush_streams()
        if _exit_work() != exit_work or _snapshot() != fresh:
            return
        parent_link.link.drop_blocks()
        parent_link.link.send(Parked(_users_files()))
        if not parent_link.link.pipe.wait(IDLE_LIFE):
            return
        if not isinstance(identity := parent_link.receive(), Identity):
            return
        identity.apply(multiprocessing.current_process())


def _users_files() -> dict[str, int]:
    """When each of the user's modules was last edited. A spawned worker would see an edit."""
    files = {}
    for module in users_modules().values():
        with contextlib.suppress(OSError, AttributeError, TypeError):
            files[str(module.__file__)] = os.stat(str(module.__file__)).st_mtime_ns
    return files


def _snapshot() -> object | None:
    """The interpreter's visible state, or None if it cannot all be seen.

    With reuse_workers, a worker stays for another job only if this is as its imports left it.
    """
    walk = ObjectWalk(dict(users_modules()), _SNAPSHOT_BUDGET)
    prints = fingerprints(walk)
    if not walk.complete or None in prints.values():
        return None
    torch = sys.modules.get("torch")
    modes = torch and (
        torch.get_default_dtype(),
        torch.is_grad_enabled(),
        torch.are_deterministic_algorithms_enabled(),
    )
    return prints, dict(os.environ), os.getcwd(), list(sys.path), modes


def _exit_work() -> tuple[int, int]:
    """Count the threads and exit handlers, which only a real exit would deal with."""
    # The monitor thread of tqdm does not count, since it does nothing once a job has ended.
    threads = [thread for thread in threading.enumerate() if type(thread).__name__ != "TMonitor"]
    return len(threads), atexit._ncallbacks()
