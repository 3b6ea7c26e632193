"""Imports libraries in a Linux keeper, as long as its forks would behave like fresh processes."""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import pickle
import random
import signal
import sys
import tempfile
import time
import types
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

from unstuck._os import devices
from unstuck._os.native import processes
from unstuck._worker.libraries import UNLOADED, Import, refusing_users_modules
from unstuck._worker.worker import flush_streams

assert sys.platform != "win32"

_GLOBAL: random.Random = random.random.__self__  # type: ignore[attr-defined]
_STATELESS_FILES = ("/dev/null", "/dev/random", "/dev/urandom")
# This is a thread of pyarrow's allocator, which works without it.
_FORK_AWARE_THREADS = ("jemalloc_bg_thd",)
_LOOK_EVERY = 0.02  # seconds between looks for a GPU, since an import has thousands of modules


class Importer:
    """Before each import it forks a standby, which takes over if that import cannot be shared."""

    def __init__(self) -> None:
        self.generators = UnseededGenerators()
        self.ran: list[Import] = []  # those that loaded something, or were refused
        self.is_standby = False
        self._values: dict[Import, object] = {}

    def run(self, imports: list[Import]) -> None:
        gc.freeze()  # From here on, gc lists only the objects that the latest import made.
        for step in imports:
            if step.peek() is UNLOADED:
                self.ran.append(step)
                if not self._try(step):
                    self.is_standby = True
                    return
            self._values.setdefault(step, step.peek())

    def covered(self) -> set[Import]:
        """The imports that would do nothing more here."""
        return {*self._values, *map(Import, sys.modules)}

    def _try(self, step: Import) -> bool:
        flush_streams()
        read_end, write_end = os.pipe()
        pid, standby = os.getpid(), _fork()
        if standby == 0:
            os.close(write_end)
            with contextlib.suppress(KeyboardInterrupt):
                if os.read(read_end, 1):
                    os.close(read_end)
                    return False
            os._exit(0)
        os.close(read_end)
        next_look = 0.0

        def give_up() -> NoReturn:
            os.write(write_end, b".")
            _wait_for(standby)

        def give_up_on_gpu() -> None:
            """Each worker has to do this import again, so finishing it here would only add time."""
            nonlocal next_look
            if time.monotonic() >= next_look:
                next_look = time.monotonic() + _LOOK_EVERY
                if os.getpid() == pid and devices.is_started():
                    give_up()

        try:
            is_shared = self._import(step, give_up_on_gpu) and not devices.is_started()
        except (Exception, SystemExit):
            # Each worker will get this error too, and handle or report it.
            is_shared = False
        if not is_shared:
            give_up()
        os.kill(standby, signal.SIGKILL)
        os.close(write_end)
        with contextlib.suppress(ChildProcessError):  # SIGCHLD may be ignored.
            os.waitpid(standby, 0)
        return True

    def _import(self, step: Import, before_each_module: Callable[[], None]) -> bool:
        shared_before, modules_before = _shared_by_forks(), set(sys.modules)
        gc.disable()  # One collection afterwards is far quicker than hundreds during the import.
        with refusing_users_modules(before_each_module), self.generators.watching():
            step.run()
        gc.enable()
        gc.collect()
        made = gc.get_objects()
        gc.freeze()
        return (
            self.generators.find_numpys(made)
            and _shared_by_forks() <= shared_before
            # The first worker to exit would delete a temporary directory for all the others.
            and tempfile.TemporaryDirectory not in map(type, made)
            and not any(_holds_pid(sys.modules[name]) for name in set(sys.modules) - modules_before)
            and not self._has_rebound()
            and not _has_threads()
        )

    def _has_rebound(self) -> bool:
        """Whether this import has rebound a name that the user's module would have read earlier."""
        return any(
            now is not before and now is not UNLOADED and before is not UNLOADED
            for step, before in self._values.items()
            if not issubclass(type(before), types.ModuleType)
            for now in [step.peek()]
        )


def _fork() -> int:
    with warnings.catch_warnings():
        # Python warns of forking with threads, which this module checks for itself.
        warnings.simplefilter("ignore")
        return processes.fork()


def _wait_for(standby: int) -> NoReturn:
    """Wait for the standby, since the parent watches this pid. Exec drops what the import left."""
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # Every keeper blocks signals.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.execv(sys.executable, [sys.executable, "-ISc", f"import os; os.waitpid({standby}, 0)"])


def _shared_by_forks() -> set[str]:
    """What forks would share: open files, sockets and writable shared memory, including locks."""
    found = set()
    for number in os.listdir("/proc/self/fd"):
        # This was the descriptor of the listing itself.
        with contextlib.suppress(FileNotFoundError):
            if (target := os.readlink(f"/proc/self/fd/{number}")) not in _STATELESS_FILES:
                found.add(f"{number} {target}")
    mappings = Path("/proc/self/maps").read_text(errors="replace").splitlines()
    return found | {line for line in mappings if " rw-s " in line}


def _holds_pid(module: object) -> bool:
    names = vars(module) if type(module) is types.ModuleType else {}
    pid = os.getpid()
    return any(type(v) is int and v == pid and "pid" in k.lower() for k, v in names.items())


def _has_threads() -> bool:
    if not _other_threads():
        return False
    if (pid := _fork()) == 0:  # Fork once, since BLAS ends its threads when the process forks.
        os._exit(0)
    with contextlib.suppress(ChildProcessError):
        os.waitpid(pid, 0)
    for _ in range(20):  # A thread stays listed for a moment after it has been joined.
        if not _other_threads():
            return False
        time.sleep(0.005)
    return True


def _other_threads() -> bool:
    for task in set(os.listdir("/proc/self/task")) - {str(os.getpid())}:
        with contextlib.suppress(OSError):
            if Path(f"/proc/self/task/{task}/comm").read_text().strip() not in _FORK_AWARE_THREADS:
                return True
    return False


class UnseededGenerators:
    """Finds the random generators that imports made without a seed, to reseed them after fork."""

    def __init__(self) -> None:
        self._pythons: dict[int, random.Random] = {id(_GLOBAL): _GLOBAL}
        self._numpys: list[Any] = []
        self._entropy: set[int] = set()  # what the system gave, which numpy keeps as the seed
        self._global_state = _GLOBAL.getstate()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        module: Any = random
        kind = module.Random
        seed, setstate, urandom = kind.seed, kind.setstate, module._urandom
        global_seed = module.seed

        @functools.wraps(seed)
        def noting_seed(generator: Any, a: Any = None, version: int = 2) -> None:
            self._pythons.pop(id(generator), None)
            if a is None:
                self._pythons[id(generator)] = generator
            seed(generator, a, version)

        @functools.wraps(setstate)
        def noting_state(generator: Any, state: Any) -> None:
            # A copy of an unseeded generator is unseeded too.
            if all(o is generator or o.getstate() != state for o in self._pythons.values()):
                self._pythons.pop(id(generator), None)
            setstate(generator, state)

        def noting_entropy(size: int) -> bytes:
            data: bytes = urandom(size)
            self._entropy.add(int.from_bytes(data, "big"))
            return data

        kind.seed, kind.setstate, module._urandom = noting_seed, noting_state, noting_entropy
        module.seed = _GLOBAL.seed
        try:
            yield
        finally:
            kind.seed, kind.setstate, module._urandom = seed, setstate, urandom
            module.seed = global_seed
            self._global_state = _GLOBAL.getstate()

    def find_numpys(self, new_objects: list[Any]) -> bool:
        """Record numpy's new generators, and return whether they can be reseeded.

        An unseeded one whose state has changed cannot: drawing from it looks the same as setting
        it.
        """
        module = sys.modules.get("numpy.random")
        if module is None:
            return True
        for bits in [o for o in new_objects if issubclass(type(o), module.BitGenerator)]:
            self._numpys.append(bits)
            if self._lacks_seed(bits) and bits is not module.mtrand._rand._bit_generator:
                untouched = type(bits)(bits._seed_seq)
                if pickle.dumps(untouched.state) != pickle.dumps(bits.state):
                    return False
        return True

    def _lacks_seed(self, bits: Any) -> bool:
        entropy = getattr(bits._seed_seq, "entropy", None)
        return isinstance(entropy, int) and entropy in self._entropy

    def reseed(self) -> None:
        # Forking reseeds the global generator, even if an import has seeded it.
        _GLOBAL.setstate(self._global_state)
        for generator in list(self._pythons.values()):
            random.Random.seed(generator)
        for bits in filter(self._lacks_seed, self._numpys):
            bits.__init__()
        torch = sys.modules.get("torch")
        # Torch seeds itself with 64 bits from the system, whereas seeds in code fit in the 32 that
        # numpy accepts.
        if torch and torch.initial_seed() >> 32:
            torch.default_generator.seed()
