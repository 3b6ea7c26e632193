"""Starts workers as stock's start method would: from a snapshot of this process, or afresh."""

from __future__ import annotations

import multiprocessing
import os
import pickle
import subprocess
import sys
import threading
from multiprocessing import spawn
from typing import TYPE_CHECKING, Any

from unstuck._child.spawned import Preparation
from unstuck._child.worker import Identity, Program
from unstuck._os import interrupts
from unstuck._os.native import memory, processes
from unstuck._runtime import idle, main_module
from unstuck._runtime.worker import Worker
from unstuck._wire import blame, frames
from unstuck._wire.definitions import Definitions
from unstuck._wire.link import Link
from unstuck._wire.payload import Payload
from unstuck._wire.slot import FORMAT, PID, Slot

if TYPE_CHECKING:
    from unstuck._runtime.keepers import KeeperHandle

_PACKAGE_ROOT = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
_BOOT = (
    f"import sys; sys.path.append({_PACKAGE_ROOT!a});"
    " from unstuck._child.spawned import main; main()"
)
# One for all workers, so that a replacement walks a set in the order that its predecessor did.
_HASH_SEED = str(int.from_bytes(os.urandom(4), "little") or 1)


def new_identity(context: Any, daemon: bool, kind: str = "Process") -> Identity:
    """Made as stock makes it, so that names and numbers go on from the user's own processes."""
    process = context.Process()
    if daemon:
        process.daemon = True  # a context may refuse this, as the recipes for nested pools do
    config = {**process._config, "daemon": process.daemon, "authkey": bytes(process.authkey)}
    name = process.name.replace("Process", kind)
    parent = multiprocessing.current_process().name
    return Identity(
        context.get_start_method(), name, process._identity, config, parent, os.getpid()
    )


class ForkLauncher:
    keeper: KeeperHandle | None
    keeps_workers = False

    def __init__(self, program: Program) -> None:
        from unstuck._runtime.keepers import fork_keeper

        me = threading.current_thread()
        self.other_threads = [thread.name for thread in threading.enumerate() if thread is not me]
        self.definitions = Definitions(forked=True)
        self.keeper = self._keeper = fork_keeper(program)

    def launch(self, identity: Identity) -> Worker:
        worker = self._keeper.launch()
        worker.link.post_handles(frames.START, pickle.dumps(identity), [])
        return worker

    def park(self, worker: Worker, answer: bytes) -> None:
        raise AssertionError("a forked worker is never asked to stay")

    def close(self) -> None:
        self._keeper.close()


class SpawnLauncher:
    """With `reusable`, processes may outlive the job, and serve the next in a fresh one's place."""

    def __init__(self, program: Program, reusable: bool) -> None:
        self.other_threads: list[str] = []
        self.keeper: KeeperHandle | None = None
        self.reusable = reusable
        self._shared: idle.SharedKeeper | None = None
        self._stock = spawn.get_preparation_data("Process")  # raises inside a worker's imports
        self._stock["authkey"] = bytes(self._stock["authkey"])
        self._stock["sys_argv"] = list(self._stock["sys_argv"])
        names = main_module.importable_names()
        if names is None:
            self._stock.pop("init_main_from_name", None)
            self._stock.pop("init_main_from_path", None)
        self.definitions = Definitions(forked=False, importable_main=names or ())
        with interrupts.allowed(), blame.explaining(program, ""):
            self._payload = Payload(program, self.definitions)
            self.definitions.settle()
        self.payload_size = self._payload.size
        self._modules = sorted(self._payload.modules | self.definitions.modules())
        self._environment = dict(os.environ)
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        self._command = [os.fsdecode(spawn.get_executable()), *flags]
        self.circumstances = self._command, self._environment, self._stock

    @property
    def keeps_workers(self) -> bool:
        return self.reusable and not self.keeper

    def park(self, worker: Worker, answer: bytes) -> None:
        idle.park(worker, self.circumstances, pickle.loads(answer))

    def needs_importer(self) -> bool:
        """Whether to try for a keeper that imports once and forks the workers."""
        if not (self.reusable and processes.CAN_SHARE_IMPORTS) or self._shared:
            return False
        self._use(idle.keeper_for(self.circumstances, self))
        return not self._shared and not idle.is_unforkable(self.circumstances)

    def adopt_importer(self, importer: Worker, answer: bytes) -> bool:
        """False if it found that forking could change results, and is exiting."""
        from unstuck._runtime.keepers import KeeperHandle

        obstacle, files = pickle.loads(answer)
        if obstacle:
            idle.note_unforkable(self.circumstances, files)
            return False
        handle = KeeperHandle(importer.link, importer.process)
        shared = idle.SharedKeeper(handle, self.circumstances, files)
        shared.users.add(self)
        idle.share_keeper(shared)
        self._use(shared)
        return True

    def _use(self, shared: idle.SharedKeeper | None) -> None:
        self._shared, self.keeper = shared, shared.handle if shared else None

    def interpreter(self, name: str, as_keeper: bool = False) -> Worker:
        hide_seed = self._environment.get("PYTHONHASHSEED") is None
        environment = {"PYTHONHASHSEED": _HASH_SEED, **self._environment}
        stock = {**self._stock, "name": name}
        preparation = Preparation(
            stock, self._modules, os.getpid(), as_keeper, self.reusable, hide_seed
        )
        worker_slot, slot_handle = Slot.create()
        try:
            process = processes.Interpreter(self._command, _BOOT, environment)
            worker = Worker(Link(process.pipe), worker_slot, process)
            with worker.ended_on_failure():
                worker.link.post_handles(frames.PREPARE, pickle.dumps(preparation), [slot_handle])
        finally:
            memory.close(slot_handle)
        return worker

    def launch(self, identity: Identity) -> Worker:
        if self.keeper:
            worker = self.keeper.launch()
        elif self.reusable and (parked := idle.take_worker(self.circumstances)):
            for field in range(len(parked.fields)):
                if field not in (FORMAT, PID):
                    parked.fields[field] = 0
            worker = Worker(parked.link, parked.slot, parked.process)
        else:
            worker = self.interpreter(identity.name)
        # Nothing here waits for the child, so one that dies importing cannot block us.
        with worker.ended_on_failure():
            worker.link.post_handles(frames.START, pickle.dumps(identity), [])
            worker.definitions = self.definitions.post(worker.link, 0)
            self._payload.post(worker.link, frames.PROGRAM)
        return worker

    def close(self) -> None:
        self.__dict__.pop("_payload", None)
        if self._shared:
            self._shared.leave(self)


Launcher = ForkLauncher | SpawnLauncher


def launcher_for(context: Any, program: Program, reusable: bool) -> Launcher:
    if context.get_start_method() == "fork" and sys.platform != "win32":
        return ForkLauncher(program)
    return SpawnLauncher(program, reusable)
