"""`unstuck.install()` and `unstuck.uninstall()`.

Classes are changed in place, so names and subclasses from before the call are reached too. Nothing
is imported for the program: each class is changed when the program imports its module.
"""

from __future__ import annotations

import importlib
import os
from _thread import RLock

from unstuck._install.patches import ImportHooks, Patches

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
    "joblib": "pools.offer_joblib_backend",
    "joblib.parallel": "foreign.loky_executor.patch_joblib",
    "joblib.externals.loky.process_executor": "foreign.loky_executor.patch_loky",
    "loky.process_executor": "foreign.loky_executor.patch_loky",
    "multiprocess.process": "install.patch_children",
    "multiprocess.pool": "foreign.multiprocess_pool.patch_pool",
}
# The pools that `verbose` lists as left to stock, by module.
OTHER_POOLS = {
    "concurrent.futures.thread": "ThreadPoolExecutor",
    "billiard.pool": "Pool",
    "mpire.pool": "WorkerPool",
    "pebble.pool.process": "ProcessPool",
    "pebble.pool.thread": "ThreadPool",
    "pathos.parallel": "ParallelPool",
    "distributed.deploy.local": "LocalCluster",
    "ray.util.multiprocessing.pool": "Pool",
}
_lock = RLock()
_patches: Patches | None = None


def install() -> None:
    """Run torch's DataLoader, ProcessPoolExecutor and multiprocessing's Pool on our engine.

    The workers of multiprocess's Pool and of loky are watched. It holds for every pool made, and
    every epoch begun, from now on: in this process, and in those that it starts through
    multiprocessing. A second call does nothing.
    """
    global _patches
    with _lock:
        if _patches:
            return
        _patches = patches = Patches()

    listed = OTHER_POOLS if os.environ.get("UNSTUCK_VERBOSE") else ()
    patchers = _PATCHERS | dict.fromkeys(listed, "foreign.wrapping.list_as_left")

    def patch(name: str, module: object) -> None:
        file, function = patchers[name].rsplit(".", 1)
        getattr(importlib.import_module(f"unstuck._install.{file}"), function)(module, patches)

    hooks = ImportHooks(list(patchers), patch)
    patches.on_undo(hooks.stop)
    hooks.start()


def uninstall() -> None:
    """Undo install(). Pools and epochs that are running go on as they began."""
    global _patches
    with _lock:
        patches, _patches = _patches, None
    if patches:
        patches.undo()
    if getattr(os._exit, "__module__", None) == "unstuck._worker.faults":  # This is a worker.
        os._exit = os._exit.__wrapped__  # type: ignore[attr-defined]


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
