"""Worker processes that give the same results, faster, and finish or say why not."""

from __future__ import annotations

import importlib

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

TYPE_CHECKING = False
if TYPE_CHECKING:
    from unstuck._api.executor import ProcessPoolExecutor
    from unstuck._api.map import map as map
    from unstuck._api.mapping import MapIterator
    from unstuck._api.pool import Pool
    from unstuck._report.stats import Stats as Stats
    from unstuck._runtime.skips import Skip as Skip
    from unstuck._torch.loader import DataLoader as DataLoader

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
    "StartError",
    "Timeout",
    "TooManyErrors",
    "TransferError",
    "WorkerDied",
    "WorkerError",
]

# Each is imported at its first use, so that torch is loaded only by those who use it.
_HOMES = {
    "DataLoader": "_torch.loader",
    "MapIterator": "_api.mapping",
    "Pool": "_api.pool",
    "ProcessPoolExecutor": "_api.executor",
    "map": "_api.map",
    "Skip": "_runtime.skips",
    "Stats": "_report.stats",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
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
