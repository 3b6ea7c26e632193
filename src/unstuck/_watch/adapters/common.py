"""What the adapters share: wrapping a method, and listing each decision under `--verbose`."""

from __future__ import annotations

import functools
import os
import sys

from unstuck._watch import hooks
from unstuck._watch.patches import Patches
from unstuck._watch.shield import hide_our_frames, shielded

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

OWN_LOOP = "the program has replaced its work loop"
UNKNOWN_VERSION = "this version of its package is new to unstuck"


def around(
    patches: Patches, owner: Any, name: str
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Replace a method with the decorated function, whose first argument is stock's."""

    def replace(ours: Callable[..., Any]) -> Callable[..., Any]:
        member = vars(owner).get(name) or getattr(owner, name)
        stock = getattr(member, "__func__", member)

        @functools.wraps(stock)
        def method(*args: Any, **kwargs: Any) -> Any:
            try:
                return ours(stock, *args, **kwargs)
            except BaseException as error:
                hide(error)
                raise

        hide = hide_our_frames  # A __del__ may call the method after our globals are gone.
        patches.set(owner, name, method if member is stock else type(member)(method))
        return ours

    return replace


def has(owner: Any, *names: str) -> bool:
    return all(hasattr(owner, name) for name in names)


def takes(function: Any, *names: str) -> bool:
    code = getattr(function, "__code__", None)
    return bool(code) and set(names) <= set(code.co_varnames[: code.co_argcount])  # type: ignore[union-attr]


def capped(count: int) -> int:
    with shielded:
        from unstuck import _settings as settings

        return settings.worker_count(count)
    return count


def tell(job: str, kind: type, obstacle: str | None = None, outcome: str = "watched") -> None:
    """With `verbose`, report a decision, once for each line of the user's that starts workers."""
    if not os.environ.get("UNSTUCK_VERBOSE"):
        return
    with shielded:
        from unstuck import _settings as settings
        from unstuck._os.stacks import users_running_frame

        if settings.setting("verbose"):
            where = users_running_frame(sys._getframe())
            name = f"{kind.__module__}.{kind.__qualname__}"
            place = f" at {os.path.basename(where.file)}:{where.line}" if where else ""
            line = f"left to stock: {name}{place}: {obstacle}" if obstacle else ""
            settings.reporter(job, False, None).warn_once(
                "takeover", [line or f"{outcome}: {name}{place}"], name=name, obstacle=obstacle
            )


def list_when_made(
    kind: Any, patches: Patches, obstacle: Callable[[Any], str | None], has_engine: bool = False
) -> None:
    """With `has_engine`, the engine lists the class itself whenever it is installed."""
    # A module of the user's may have the package's name.
    if not (isinstance(kind, type) and os.environ.get("UNSTUCK_VERBOSE")):
        return

    @around(patches, kind, "__init__")
    def init(stock: Any, made: Any, /, *args: Any, **kwargs: Any) -> None:
        if patches.active and not (has_engine and hooks.has_engine):
            tell("Pool", type(made), obstacle(made))
        stock(made, *args, **kwargs)


def list_as_left(module: Any, patches: Patches) -> None:
    name = hooks.OTHER_POOLS[module.__name__]
    obstacle = "it runs threads" if "Thread" in name else "unstuck does not reach its package"
    list_when_made(getattr(module, name, None), patches, lambda _: obstacle)
