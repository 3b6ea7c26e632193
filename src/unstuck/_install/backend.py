"""Makes our joblib backend known to joblib, and loads it only if it is chosen."""

from __future__ import annotations

import functools
from typing import Any

from unstuck._install.patches import Patches


def register_joblib_backend() -> None:
    """Let `joblib.parallel_config(backend="unstuck")` work. install() does this too."""
    import joblib

    joblib.register_parallel_backend("unstuck", _make)


def offer(joblib: Any, patches: Patches) -> None:
    # A file of the user's may have this name.
    backends = getattr(getattr(joblib, "parallel", None), "BACKENDS", None)
    if backends is None or "unstuck" in backends:
        return
    offered = functools.partial(_make)  # unlike one that the program registers, it is taken back
    joblib.register_parallel_backend("unstuck", offered)
    patches.on_undo(lambda: backends.get("unstuck") is offered and backends.pop("unstuck"))


def _make(**options: Any) -> Any:
    from unstuck._pools.joblib_backend import Backend

    return Backend(**options)
