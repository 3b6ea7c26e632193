"""The entry of a spawned interpreter: imports the user's code, then works or keeps."""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import importlib
import multiprocessing
import os
import pickle
import signal
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing import spawn, util
from typing import Any

from unstuck._child import reuse
from unstuck._child.worker import IDLE_LIFE, Port, flush_streams, prepare_for_faults, run_as_child
from unstuck._os.native import memory, processes
from unstuck._wire import frames
from unstuck._wire.link import Link


@dataclass
class Preparation:
    stock: dict[str, Any]  # what multiprocessing tells a spawned child
    modules: list[str]  # those that unpickling the program will import
    parent: int
    as_keeper: bool
    reusable: bool
    hide_hash_seed: bool


def main() -> None:
    # Until there is work to interrupt, Ctrl-C is the parent's to report.
    interrupt = signal.signal(signal.SIGINT, lambda *_: None)
    pipe, sentinel = processes.attach(sys.argv[1:])
    link = Link(pipe)
    while (messages := link.read()) == []:
        pass
    if messages is None:
        return
    processes.die_with(sentinel)
    body, (slot_handle,) = messages.pop(0)[3]
    port = Port(link, slot_handle, messages)
    preparation: Preparation = pickle.loads(body)
    if preparation.hide_hash_seed:
        del os.environ["PYTHONHASHSEED"]
    prepare_for_faults(port, preparation.parent)
    signal.signal(signal.SIGINT, interrupt)
    if preparation.as_keeper:
        _keep(port, preparation, sentinel)
    else:
        _import(port, preparation)
        sys.exit(run_as_child(port, sentinel, lambda: _work(port, preparation)))


def _import(port: Port, preparation: Preparation) -> None:
    process: Any = multiprocessing.current_process()
    process._inheriting = True  # makes any attempt to start a process raise
    try:
        with _stderr_in_log(port):
            spawn.prepare(preparation.stock)
            for name in preparation.modules:
                importlib.import_module(name)
    except BaseException as error:
        port.fail_to_start(error)
    del process._inheriting


@contextlib.contextmanager
def _stderr_in_log(port: Port) -> Iterator[None]:
    """Native libraries print why they cannot load, and exit. The parent's error should say it."""
    try:
        stderr = os.dup(2)
    except OSError:  # pythonw has none
        yield
        return
    os.dup2(port.log, 2)
    try:
        yield
    finally:
        flush_streams()
        os.dup2(stderr, 2)
        os.close(stderr)
    if printed := port.take_log():
        with contextlib.suppress(OSError):
            os.write(2, printed.encode())


def _keep(port: Port, preparation: Preparation, sentinel: int) -> None:
    if sys.platform == "linux":
        from unstuck._child import forkable
        from unstuck._child.keeper import Keeper

        descriptors = forkable.open_descriptors()
        _import(port, preparation)
        obstacle = forkable.why_not_fork(descriptors)
        port.ready(pickle.dumps((obstacle, reuse.users_files())))
        if obstacle is None:
            processes.outlive(sentinel)
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            faulthandler.disable()
            os.close(port.log)
            memory.return_free_heap()
            Keeper(port.link, preparation.parent, sentinel, None).run(mask)


def _work(port: Port, preparation: Preparation) -> None:
    fresh = reuse.snapshot() if preparation.reusable else None
    if preparation.reusable:
        gc.freeze()  # makes the collection between jobs quick
    while True:
        program = port.load_program()
        obligations = reuse.obligations()
        program.serve(port)
        if fresh is None or not port.may_stay:
            return
        del program
        port.definitions.undo()
        gc.collect()
        util._run_finalizers()  # type: ignore[attr-defined]
        flush_streams()
        if reuse.obligations() != obligations or reuse.snapshot() != fresh:
            return
        port.link.drop_blocks()
        port.link.post(frames.PARKED, body=pickle.dumps(reuse.users_files()))
        port.link.flush()
        if not port.link.pipe.wait(IDLE_LIFE):
            return
        kind, _, _, body = port.receive()
        if kind != frames.START:
            return
        pickle.loads(body[0]).apply(multiprocessing.current_process())
