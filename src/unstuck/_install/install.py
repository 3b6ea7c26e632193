"""`unstuck.install()` and `unstuck.uninstall()`.

Classes are changed in place, so names and subclasses from before the call are reached too. Nothing
is imported for the program: each class is changed when the program imports its module.
"""

from __future__ import annotations

import importlib
import sys
from _thread import RLock

from unstuck._watch import hooks as watch
from unstuck._watch.patches import ImportHooks, Patches

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# Each module maps to the function of this package that patches it once it is imported.
_PATCHERS = {
    "multiprocessing.process": "install.patch_children",
    "concurrent.futures.process": "pools.patch_executor",
    "multiprocessing.pool": "pools.patch_pool",
    # Torch is patched in two steps, since it may be our own module that is importing it.
    "torch": "loaders.load_private",
    "unstuck._loader.private": "loaders.patch_loader",
    "fastai.data.load": "loaders.patch_fastai",
    "multiprocess.process": "install.patch_children",
}
_lock = RLock()
_patches: Patches | None = None


def install() -> None:
    """Run torch's DataLoader, ProcessPoolExecutor and multiprocessing's Pool on our engine.

    The workers of other pools and loaders are watched. It holds for every pool made, and
    every epoch begun, from now on: in this process, and in those that it starts through
    multiprocessing. A second call does nothing.
    """
    global _patches
    with _lock:
        if _patches:
            return
        _patches = patches = Patches()

    def patch(name: str, module: object) -> None:
        file, function = _PATCHERS[name].split(".")
        getattr(importlib.import_module(f"unstuck._install.{file}"), function)(module, patches)

    # What the engine does not run is watched.
    watch.start(patches)
    watch.has_engine = True
    patches.on_undo(lambda: setattr(watch, "has_engine", False))
    hooks = ImportHooks(list(_PATCHERS), patch)
    patches.on_undo(hooks.stop)
    hooks.start()


def uninstall() -> None:
    """Undo install(). Pools and epochs that are running go on as they began."""
    global _patches
    with _lock:
        patches, _patches = _patches, None
    if patches:
        patches.undo()
    if faults := sys.modules.get("unstuck._worker.faults"):  # This may be a worker.
        faults.stop_recording_exits()


class _InstallOnUnpickle:
    """Calls install() in the child process that unpickles it.

    It is kept in multiprocessing's `_config`, which each Process copies from its parent and is
    pickled with.
    """

    def __reduce__(self) -> Any:
        return _install_in_child, ()


def _install_in_child() -> _InstallOnUnpickle:
    install()
    return _InstallOnUnpickle()


def patch_children(process: Any, patches: Patches) -> None:
    process.current_process()._config["unstuck"] = _InstallOnUnpickle()
    patches.on_undo(lambda: process.current_process()._config.pop("unstuck", None))
