"""Starts the watching in this process. Each package is patched once the program imports it."""

from __future__ import annotations

import importlib
import os
import sys

from unstuck._watch.patches import ImportHooks, Patches
from unstuck._watch.shield import shielded

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# Each module maps to the function of `adapters` that patches it.
_ADAPTERS = {
    "multiprocessing.process": "process.patch_start",
    "multiprocess.process": "process.patch_start",
    "multiprocessing.spawn": "process.patch_preparation",
    "multiprocess.spawn": "process.patch_preparation",
    "loky.backend.spawn": "process.patch_preparation",
    "joblib.externals.loky.backend.spawn": "process.patch_preparation",
    "multiprocessing.pool": "pool.patch_pool",
    "multiprocess.pool": "pool.patch_pool",
    "concurrent.futures.process": "executor.patch_executor",
    "loky.process_executor": "executor.patch_loky",
    "joblib.externals.loky.process_executor": "executor.patch_loky",
    "joblib.parallel": "executor.patch_joblib",
    "joblib": "executor.offer_joblib_backend",
    "torch.utils.data.dataloader": "loader.patch_loader",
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
FIRST_ITEM = "_unstuck_first_item"  # of a task's call, which the worker reads
has_engine = False  # whether install() is in force, which then decides what runs stock's classes


def start(patches: Patches) -> None:
    """Watch until `patches` is undone. It does nothing if this process is watched already."""
    finder: Any = shielded
    if finder in sys.meta_path:
        return
    listed = OTHER_POOLS if os.environ.get("UNSTUCK_VERBOSE") else ()
    adapters = _ADAPTERS | dict.fromkeys(listed, "common.list_as_left")

    def patch(name: str, module: object) -> None:
        file, function = adapters[name].split(".")
        with shielded:
            adapter = importlib.import_module(f"unstuck._watch.adapters.{file}")
            getattr(adapter, function)(module, patches)

    sys.meta_path.insert(0, finder)
    patches.on_undo(lambda: sys.meta_path.remove(finder) if finder in sys.meta_path else None)
    hooks = ImportHooks(list(adapters), patch)
    patches.on_undo(hooks.stop)
    hooks.start()
