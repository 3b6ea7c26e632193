"""Worker processes that give the same results, faster, and finish or say why not.

PYTEST_DONT_REWRITE, or pytest would warn whenever its plugin's package has been imported before it.
"""

from __future__ import annotations

import importlib

from unstuck import _compat

TYPE_CHECKING = False
if TYPE_CHECKING:
    from unstuck._install.install import install, uninstall
    from unstuck._install.pools import register_joblib_backend
    from unstuck._loader.check import check as check
    from unstuck._loader.check_report import Report as Report
    from unstuck._loader.loader import DataLoader as DataLoader
    from unstuck._loader.resume.loader import StatefulDataLoader as StatefulDataLoader
    from unstuck._loader.stats import Stats as Stats
    from unstuck._map.api import map as map
    from unstuck._map.iterator import MapIterator
    from unstuck._pools.executor import ProcessPoolExecutor
    from unstuck._pools.pool import Pool
    from unstuck._report.skips import Skip as Skip
    from unstuck._shared_list import SharedList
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

__version__ = "0.2.0"
_compat.enter_old_modules()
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
    "install": "_install.install",
    "uninstall": "_install.install",
    "register_joblib_backend": "_install.pools",
    "DataLoader": "_loader.loader",
    "MapIterator": "_map.iterator",
    "Pool": "_pools.pool",
    "ProcessPoolExecutor": "_pools.executor",
    "map": "_map.api",
    "Report": "_loader.check_report",
    "SharedList": "_shared_list",
    "StatefulDataLoader": "_loader.resume.loader",
    "check": "_loader.check",
    "Skip": "_report.skips",
    "Stats": "_loader.stats",
}


def load_ipython_extension(shell: object) -> None:
    """For `%load_ext unstuck`."""
    importlib.import_module("unstuck._plugins.ipython").load(shell)


def unload_ipython_extension(shell: object) -> None:
    importlib.import_module("unstuck._plugins.ipython").unload(shell)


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
        globals()[name] = getattr(home, name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES})
