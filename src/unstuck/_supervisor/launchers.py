"""Starts workers as stock's start method would: as copies of this process, or afresh."""

from __future__ import annotations

import itertools
import multiprocessing
import os
import subprocess
import sys
import threading
from dataclasses import replace
from multiprocessing import spawn
from typing import TYPE_CHECKING, Any

from unstuck._ipc import blame
from unstuck._ipc.definitions import Definitions
from unstuck._ipc.link import Link
from unstuck._ipc.payload import Payload
from unstuck._ipc.protocol import Identity
from unstuck._ipc.slot import Slot
from unstuck._os import interrupts
from unstuck._os.native import memory, processes
from unstuck._supervisor import idle, main_module
from unstuck._supervisor.leading_imports import leading_imports
from unstuck._supervisor.surroundings import Surroundings
from unstuck._supervisor.worker import Worker
from unstuck._worker.libraries import Import
from unstuck._worker.spawned import Imported, Preparation
from unstuck._worker.worker import Program

if TYPE_CHECKING:
    from unstuck._supervisor.fork_server import Served
    from unstuck._supervisor.keepers import KeeperHandle

_PACKAGE_ROOT = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
_BOOT = (
    f"import sys; sys.path.append({_PACKAGE_ROOT!a});"
    " from unstuck._worker.spawned import main; main()"
)
_MAIN_KEYS = "init_main_from_name", "init_main_from_path"
# Where work is replayed, a replacement must iterate over a set in its predecessor's order.
_HASH_SEED = str(int.from_bytes(os.urandom(4), "little") or 1)
_unshared: set[Import] = set()  # imports that a keeper has tried, and could not share


def new_identity(context: Any, daemon: bool, kind: str = "Process") -> Identity:
    """Create a Process as stock would, so that names and numbers continue from the user's own."""
    process = context.Process()
    if daemon:
        process.daemon = True  # A context may ignore this, as the recipes for nested pools do.
    config = {**process._config, "daemon": process.daemon, "authkey": bytes(process.authkey)}
    name = process.name.replace("Process", kind)
    parent = multiprocessing.current_process().name
    return Identity(
        context.get_start_method(), name, process._identity, config, parent, os.getpid()
    )


class ForkLauncher:
    """Forks each worker from this process, as stock does.

    With `snapshot` it forks a keeper instead, so that a replacement starts from the same state.
    """

    keeps_workers = is_served = False

    def __init__(self, program: Program, snapshot: bool) -> None:
        from unstuck._supervisor import forks

        self._program, self._forks, self.recovers = program, forks, snapshot
        self.other_threads = _other_threads()
        self.definitions = Definitions(forked=True)
        self.keeper: KeeperHandle | None = forks.fork_keeper(program) if snapshot else None

    def launch(self, identity: Identity) -> Worker:
        if not self.keeper:
            self.other_threads[:] = _other_threads()
            return self._forks.fork_worker(self._program, identity)
        worker = self.keeper.launch()
        worker.link.post(identity)
        return worker

    def park(self, worker: Worker, files: dict[str, int]) -> None:
        raise AssertionError("a forked worker is never asked to stay")

    def close(self) -> None:
        self.__dict__.pop("_program", None)
        if self.keeper:
            self.keeper.close()


def _other_threads() -> list[str]:
    me = threading.current_thread()
    return [thread.name for thread in threading.enumerate() if thread is not me]


class SpawnLauncher:
    """Starts each worker as an interpreter, or forks it from the fork server or a fresh keeper.

    With `shares_imports`, such a keeper imports libraries for them. With `reusable`, workers may
    outlive the job, and serve the next in a fresh one's place.
    """

    def __init__(
        self, program: Program, method: str, shares_imports: bool, reusable: bool, recovers: bool
    ) -> None:
        self.recovers = recovers
        self.other_threads: list[str] = []
        self.keeper: KeeperHandle | None = None
        self.keeps_workers = reusable
        self._shared: idle.SharedKeeper | None = None
        # This raises if it is called while a worker is importing the main script.
        self._stock = spawn.get_preparation_data("Process")
        self._stock["authkey"] = bytes(self._stock["authkey"])
        self._stock["sys_argv"] = list(self._stock["sys_argv"])
        # In a worker of loky the default method is "loky", which a fresh interpreter does not know.
        if self._stock["start_method"] not in ("fork", "spawn", "forkserver"):
            del self._stock["start_method"]
        names = main_module.importable_names()
        # The server of a newer Python would run a script that has no guard.
        self.is_served = method == "forkserver" and not (
            names is None and "init_main_from_path" in self._stock
        )
        if names is None:
            for key in _MAIN_KEYS:
                self._stock.pop(key, None)
        self.definitions = Definitions(forked=False, importable_main=names or ())
        with interrupts.allowed(), blame.explaining(program, ""):
            self._payload = Payload(program, self.definitions)
            self.definitions.settle()
        self.payload_size = self._payload.size
        # The program's module is imported first, as torch is in stock's workers.
        modules = sorted(self._payload.modules | self.definitions.modules())
        self._modules = [type(program).__module__, *modules]
        self._environment = processes.environment()
        self._shares_imports = shares_imports and processes.CAN_SHARE_IMPORTS and not self.is_served
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        self._command = [os.fsdecode(spawn.get_executable()), *flags]
        self._conditions = self._command, self._environment, self._stock, processes.inherited()

    def follow(self, surroundings: Surroundings) -> None:
        """Start later workers in these. A fork server keeps its environment, as stock's does."""
        self._stock |= surroundings.paths
        self._environment = surroundings.environment

    def park(self, worker: Worker, files: dict[str, int]) -> None:
        idle.park(worker, (self._conditions, self.keeper), files)

    def needs_keeper(self) -> bool:
        """Whether a keeper must be started. If a suitable one is running, this attaches to it."""
        if not self._shares_imports:
            return False
        leading = leading_imports(self._stock, self._modules)
        self._libraries = list(itertools.takewhile(lambda step: step not in _unshared, leading))
        if all(step.is_standard for step in self._libraries):
            return False
        self._shared = idle.keeper_for(self._conditions, self._libraries, self)
        self.keeper = self._shared.handle if self._shared else None
        return not self.keeper

    def importer(self) -> Worker:
        """Start the process that will become the keeper. Pass it to adopt() once it is ready."""
        stock = {key: value for key, value in self._stock.items() if key not in _MAIN_KEYS}
        return self._new_process(Preparation(stock, os.getpid(), libraries=self._libraries))

    def adopt(self, importer: Worker, answer: Imported) -> None:
        from unstuck._supervisor.keepers import KeeperHandle

        self.keeper = KeeperHandle(importer.link, importer.process)
        self._shared = idle.SharedKeeper(self.keeper, self._conditions, answer.ran, answer.covered)
        self._shared.users.add(self)
        idle.share_keeper(self._shared)

    def stop_sharing(self, refused: Import | None) -> None:
        """Leave this import and the later ones to the workers; with None, every library's."""
        _unshared.add(refused or next(step for step in self._libraries if not step.is_standard))

    def _new_process(self, preparation: Preparation) -> Worker:
        worker_slot, slot_handle = Slot.create()
        try:
            process: processes.Interpreter | Served
            if self.is_served and sys.platform != "win32":
                from unstuck._supervisor import fork_server

                process = fork_server.Served(_PACKAGE_ROOT)
            else:
                seed = {"PYTHONHASHSEED": _HASH_SEED} if self.recovers else {}
                preparation.hide_hash_seed = bool(seed.keys() - self._environment.keys())
                process = processes.Interpreter(self._command, _BOOT, seed | self._environment)
            worker = Worker(Link(process.pipe), worker_slot, process)
            with worker.ended_on_failure():
                worker.link.post(replace(preparation, handles=[slot_handle]))
        finally:
            memory.close(slot_handle)
        return worker

    def _new_worker(self, name: str) -> Worker:
        stock = self._stock
        # The keeper has applied the other keys, and repeating them would undo what its libraries
        # added to sys.path.
        if self._shared:
            stock = {key: value for key, value in stock.items() if key in _MAIN_KEYS}
        preparation = Preparation(
            {**stock, "name": name}, os.getpid(), modules=self._modules, reusable=self.keeps_workers
        )
        if not self.keeper:
            return self._new_process(preparation)
        worker = self.keeper.launch()
        worker.link.post(preparation)
        return worker

    def launch(self, identity: Identity) -> Worker:
        if self.keeps_workers and (parked := idle.take_worker((self._conditions, self.keeper))):
            parked.slot.reset()
            worker = Worker(parked.link, parked.slot, parked.process)
        else:
            worker = self._new_worker(identity.name)
        # Nothing here waits for the child, so one that dies importing cannot block us.
        with worker.ended_on_failure():
            worker.link.post(identity)
            worker.definitions = self.definitions.post(worker.link, 0)
            self._payload.post(worker.link)
        return worker

    def close(self) -> None:
        self.__dict__.pop("_payload", None)
        if self._shared:
            self._shared.leave(self)


Launcher = ForkLauncher | SpawnLauncher


def launcher_for(
    context: Any,
    program: Program,
    reusable: bool,
    shares_imports: bool = False,
    snapshot: bool = True,
) -> Launcher:
    method = context.get_start_method()
    if method == "fork" and sys.platform != "win32":
        return ForkLauncher(program, snapshot)
    return SpawnLauncher(program, method, shares_imports, reusable, recovers=snapshot)
