"""The entry of a spawned interpreter: becomes a worker, or a keeper that forks them."""

from __future__ import annotations

import atexit
import contextlib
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
from unstuck._os.native import memory, pipes, processes
from unstuck._worker import own_stack
from unstuck._worker.faults import prepare_for_faults, stop_recording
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
    hide_hash_seed: bool = False
    modules: list[str] = field(default_factory=list)  # those that the program needs
    libraries: list[Import] = field(default_factory=list)  # If there are any, it is a keeper.
    reusable: bool = False


@dataclass
class Imported(Ready):
    """A keeper's message that it is ready, and which libraries it has imported."""

    ran: list[Import]
    covered: set[Import]  # the imports that would do nothing more there
    refused: Import | None  # If this one could not be shared, the keeper exits.


def main() -> None:
    sys.exit(_start(*processes.attach(sys.argv[1:])))


class ServedEntry:
    """Stands for the Process that a child of stock's fork server expects."""

    def _bootstrap(self, parent_sentinel: int) -> int:
        from multiprocessing import forkserver

        os.close(parent_sentinel)
        handle, lifeline = forkserver.get_inherited_fds() or []
        os.set_inheritable(lifeline, False)
        try:
            return _start(pipes.Pipe(handle, blocking=True), lifeline)
        finally:
            flush_streams()
            stop_recording()


def _start(pipe: pipes.Pipe, sentinel: int) -> int:
    # Until there is work to interrupt, Ctrl-C is the parent's to report.
    interrupt = signal.signal(signal.SIGINT, lambda *_: None)
    link = Link(pipe)
    while (messages := link.read()) == []:
        pass
    if messages is None:
        return 0
    preparation = messages.pop(0)
    assert isinstance(preparation, Preparation)
    parent_link = ParentLink(link, preparation.handles[0], messages)
    processes.die_with(sentinel)
    if preparation.hide_hash_seed:
        del os.environ["PYTHONHASHSEED"]
    prepare_for_faults(parent_link.log, preparation.parent)
    signal.signal(signal.SIGINT, interrupt)
    if preparation.libraries:
        _run_keeper(parent_link, preparation, sentinel)
    return _run_worker(parent_link, preparation, sentinel)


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
        yield
    except BaseException as error:
        parent_link.fail_to_start(error)
    del process._inheriting


def _run_keeper(parent_link: ParentLink, own: Preparation, sentinel: int) -> None:
    """Import the libraries, and fork workers on request. This never returns."""
    if sys.platform == "linux":
        from unstuck._worker.forkable import Importer
        from unstuck._worker.keeper import Keeper

        def run_worker(parent_link: ParentLink, unblock_signals: Callable[[], object]) -> int:
            if not isinstance(preparation := parent_link.receive(), Preparation):
                return 0
            prepare_for_faults(parent_link.log, preparation.parent)
            unblock_signals()
            importer.reseed()
            return _run_worker(parent_link, preparation, sentinel)

        importer = Importer()
        with _importing(parent_link):
            spawn.prepare(own.stock)
            refused = importer.run(own.libraries)
        flush_streams()
        covered = {*own.libraries, *map(Import, sys.modules.copy())}
        parent_link.link.send(Imported(importer.ran, covered, refused))
        if refused:
            os._exit(0)
        processes.outlive(sentinel)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        if "torch" in sys.modules:  # The workers share our own code too.
            with contextlib.suppress(Exception):
                importlib.import_module("unstuck._loader.worker.program")
        stop_recording()
        os.close(parent_link.log)
        memory.return_free_heap()
        Keeper(parent_link.link, own.parent, "spawn", run_worker).run(mask)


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
