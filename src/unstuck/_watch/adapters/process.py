"""Gives a slot to each process that is started on a work loop that we know.

This is the one way into every watched worker. A package's adapter only names its loop, so the
package's subclasses, contexts and replaced workers are reached too.
"""

from __future__ import annotations

import _thread
import sys
import weakref

from unstuck._watch import hooks
from unstuck._watch.adapters.common import around, has
from unstuck._watch.patches import Patches
from unstuck._watch.shield import finish_imports, shielded

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from unstuck._watch.group import Group, Member

# Each work loop maps to what finds its worker's group from its arguments.
_loops: list[tuple[object, Callable[[dict[str, Any]], Group | None]]] = []
pools: weakref.WeakKeyDictionary[Any, Group] = weakref.WeakKeyDictionary()  # by queue of results
_starting = _thread._local()

# A spawned child runs this before it imports the program. Its Python may have no unstuck.
_ARRIVE = """
try:
    from unstuck._watch.shield import shielded
except ImportError:
    pass
else:
    import sys
    first_path, sys.path = sys.path, path  # The shield must see the program's files.
    with shielded:
        from unstuck._watch.worker.loop import arrive
        arrive(handle, module)
    sys.path = first_path
"""


def watch_loop(
    patches: Patches, loop: object, group_for: Callable[[dict[str, Any]], Group | None]
) -> None:
    _loops.append(entry := (loop, group_for))
    patches.on_undo(lambda: _loops.remove(entry))


def watch_pool_loop(
    patches: Patches, loop: object, job: str, results: str, is_stdlib: bool
) -> None:
    """`results` names the loop's argument that is the queue of results."""

    def group_for(arguments: dict[str, Any]) -> Group:
        from unstuck._watch.pool_group import PoolGroup

        if (queue := arguments[results]) not in pools:
            has_engine = is_stdlib and not hooks.has_engine
            pools[queue] = PoolGroup(job, has_engine, arguments.get("initializer") is not None)
        return pools[queue]

    watch_loop(patches, loop, group_for)


def patch_start(module: Any, patches: Patches) -> None:
    if not has(getattr(module, "BaseProcess", None), "start"):
        return

    @around(patches, module.BaseProcess, "start")
    def start(stock: Any, process: Any) -> Any:
        target, started = vars(process).get("_target"), None
        for loop, group_for in _loops:
            if loop is target:
                with shielded:
                    started = _Start(process, group_for, module.__package__)
        # Inside os.fork() it is late: a module that is imported then, such as logging, would
        # have only the second of its two hooks called.
        finish_imports()
        if started is None or started.member is None:
            return stock(process)
        _starting.now = started
        try:
            return stock(process)
        except BaseException as error:
            process._target = target
            with shielded:
                started.explain(error)
            raise
        finally:
            _starting.now = None
            with shielded:
                started.finish(process)


class _Start:
    """The start of one worker. Pickled for a spawned one, it hands over the slot."""

    member: Member | None = None
    spawn_module = ""

    def __init__(
        self, process: Any, group_for: Callable[[dict[str, Any]], Group | None], package: str
    ) -> None:
        from unstuck._watch.worker.loop import WatchedLoop

        loop, self._package = process._target, package
        arguments = dict(zip(loop.__code__.co_varnames, process._args, strict=False))
        if (group := group_for(arguments)) is not None:
            context = sys.modules[f"{package}.context"]._default_context
            method = getattr(process, "_start_method", None) or context.get_start_method()
            self._group = group
            self.member, self._handle = group.add(method == "fork")
            process._target = WatchedLoop(loop, self._handle)

    def __reduce__(self) -> Any:
        popen = sys.modules[f"{self._package}.context"].get_spawning_popen()
        handle = popen.duplicate_for_child(self._handle)
        handle = handle if sys.platform == "win32" else popen.DupFd(handle)
        return exec, (_ARRIVE, {"handle": handle, "module": self.spawn_module, "path": sys.path})

    def explain(self, error: BaseException) -> None:
        """A broken pipe means that the worker has died before it could read its arguments."""
        assert self.member
        if isinstance(error, BrokenPipeError):
            from unstuck._watch import deaths

            loss = self._group.lose(self.member, 1)
            loss.tell(self._group.reporter, shown=not deaths.SHOWS_NOTES)
            deaths.add_notes(error, [loss])
        else:
            self._group.retire(self.member)

    def finish(self, process: Any) -> None:
        from unstuck._os.native import memory

        assert self.member
        memory.close(self._handle)
        self.member.popen, self.member.note.is_started = process._popen, True


def patch_preparation(module: Any, patches: Patches) -> None:
    if not has(module, "get_preparation_data", "prepare"):
        return

    @around(patches, module, "get_preparation_data")
    def get_preparation_data(stock: Any, *args: Any, **kwargs: Any) -> Any:
        data = stock(*args, **kwargs)
        if started := getattr(_starting, "now", None):
            started.spawn_module, data["unstuck"] = module.__name__, started
        return data
