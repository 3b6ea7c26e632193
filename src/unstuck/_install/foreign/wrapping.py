"""What the patches of other packages share, and the listing of pools that are left to stock."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from unstuck._install.patches import Patches

if TYPE_CHECKING:
    pass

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
            return ours(stock, *args, **kwargs)

        patches.set(owner, name, method if member is stock else type(member)(method))
        return ours

    return replace


def tell(kind: type, obstacle: str | None = None) -> None:
    if os.environ.get("UNSTUCK_VERBOSE"):
        from unstuck._install import obstacles

        obstacles.tell("Pool", kind, obstacle, "watched")


def capped(count: int) -> int:
    from unstuck import _settings as settings

    return settings.worker_count(count)


def list_when_made(kind: Any, patches: Patches, obstacle: str) -> None:
    if not isinstance(kind, type):  # A module of the user's may have the package's name.
        return

    @around(patches, kind, "__init__")
    def init(stock: Any, pool: Any, /, *args: Any, **kwargs: Any) -> None:
        if patches.active:
            tell(type(pool), obstacle)
        stock(pool, *args, **kwargs)


def list_as_left(module: Any, patches: Patches) -> None:
    from unstuck._install.install import OTHER_POOLS

    name = OTHER_POOLS[module.__name__]
    obstacle = "it runs threads" if "Thread" in name else "unstuck does not reach its package"
    list_when_made(getattr(module, name, None), patches, obstacle)


def has(kind: Any, *names: str) -> bool:
    return all(hasattr(kind, name) for name in names)
