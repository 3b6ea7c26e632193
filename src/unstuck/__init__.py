"""Worker processes that give the same results, faster, and finish or say why not."""

from __future__ import annotations

import importlib

TYPE_CHECKING = False
if TYPE_CHECKING:
    from unstuck._api.executor import ProcessPoolExecutor
    from unstuck._api.map import map as map
    from unstuck._api.mapping import MapIterator
    from unstuck._api.pool import Pool
    from unstuck._api.shared_list import SharedList
    from unstuck._report.checks import Report as Report
    from unstuck._report.stats import Stats as Stats
    from unstuck._runtime.skips import Skip as Skip
    from unstuck._takeover.backend import register_joblib_backend
    from unstuck._takeover.install import install, uninstall
    from unstuck._torch.check import check as check
    from unstuck._torch.loader import DataLoader as DataLoader
    from unstuck._torch.stateful import StatefulDataLoader as StatefulDataLoader
    from unstuck.errors import (
        Deadlock,
        Error,
        NotRepeatable,
        OptionError,
        RemoteError,
        ResumeError,
        StartError,
        Timeout,
        TooManyErrors,
        TransferError,
        WorkerDied,
        WorkerError,
    )

__version__ = "0.1.0"
# The names that need torch are left out, so that `import *` works without it; so is map.
__all__ = [
    "Deadlock",
    "Error",
    "MapIterator",
    "NotRepeatable",
    "OptionError",
    "Pool",
    "ProcessPoolExecutor",
    "RemoteError",
    "ResumeError",
    "SharedList",
    "StartError",
    "Timeout",
    "TooManyErrors",
    "TransferError",
    "WorkerDied",
    "WorkerError",
    "install",
    "register_joblib_backend",
    "uninstall",
]

# Each is imported at its first use, so that torch is loaded only by those who use it, and so that
# `unstuck run` loads nothing into a program before the program does.
_HOMES = {
    **dict.fromkeys(__all__, "errors"),
    "install": "_takeover.install",
    "uninstall": "_takeover.install",
    "register_joblib_backend": "_takeover.backend",
    "DataLoader": "_torch.loader",
    "MapIterator": "_api.mapping",
    "Pool": "_api.pool",
    "ProcessPoolExecutor": "_api.executor",
    "map": "_api.map",
    "Report": "_report.checks",
    "SharedList": "_api.shared_list",
    "StatefulDataLoader": "_torch.stateful",
    "check": "_torch.check",
    "Skip": "_runtime.skips",
    "Stats": "_report.stats",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "errors":
            return importlib.import_module("unstuck.errors")
        if name not in _HOMES:
            raise AttributeError(f"module 'unstuck' has no attribute {name!r}")
        try:
            home = importlib.import_module(f"unstuck.{_HOMES[name]}")
        except ModuleNotFoundError as error:
            if error.name != "torch":
                raise
            message = f"unstuck.{name} needs PyTorch: pip install torch"
            raise ModuleNotFoundError(message, name="torch") from None
        if name == "map":
            home.back_ends["cluster"] = importlib.import_module("unstuck._cluster").starter
        globals()[name] = getattr(home, name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES})
