"""Carries install() into the processes that multiprocessing spawns."""

from __future__ import annotations

from unstuck._install.install import install
from unstuck._install.patches import Patches

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class _Passenger:
    """Rides in the settings that each Process copies from its parent, and is pickled with."""

    def __reduce__(self) -> Any:
        return _arrive, ()


def _arrive() -> _Passenger:
    install()
    return _Passenger()


def follow(process: Any, patches: Patches) -> None:
    process.current_process()._config["unstuck"] = _Passenger()
    patches.on_undo(lambda: process.current_process()._config.pop("unstuck", None))
