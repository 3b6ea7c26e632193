"""Makes our joblib backend known to joblib, and loads it only if it is chosen."""

from __future__ import annotations

from typing import Any

from unstuck._takeover.patches import Patches


def register_joblib_backend() -> None:
    """Let `joblib.parallel_config(backend="unstuck")` work. install() does this too."""
    import joblib

    joblib.register_parallel_backend("unstuck", _make)


def offer(joblib: Any, patches: Patches) -> None:
    """It stays after uninstall(): a name that nobody chooses changes nothing."""
    if hasattr(joblib, "register_parallel_backend"):  # a file of the user's may have this name
        joblib.register_parallel_backend("unstuck", _make)


def _make(**options: Any) -> Any:
    from unstuck._api.joblib_backend import Backend

    return Backend(**options)
