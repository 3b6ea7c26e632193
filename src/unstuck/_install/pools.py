"""Runs stock's executor and Pool on our engine, and registers our joblib backend.

The program's object keeps its class, and holds an instance of ours as its delegate. Stock's methods
forward to the delegate, so a subclass may reach them through super() or by name.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

from unstuck._watch.adapters.common import tell
from unstuck._watch.patches import Patches

_DELEGATE = "_unstuck_delegate"
_Method = Callable[..., Any]


class _PoolPatcher:
    """Patches one pool class. It imports lazily, since our own modules may be half imported."""

    job: str
    arguments: tuple[str, ...]
    context_argument: str
    forwarded: tuple[str, ...]  # methods that are forwarded to the delegate
    adapted: dict[str, str]  # methods that are replaced by a method of this class
    mirrored: tuple[str, ...]  # private attributes that programs are known to read

    def __init__(self) -> None:
        self._delegates: set[int] = set()
        self._installed = Patches()
        self._routes: Patches | None = None

    def make_delegate(self, arguments: dict[str, Any]) -> Any:
        raise NotImplementedError

    def obstacle(self, kind: type, stock: type, context: object) -> str | None:
        from unstuck._install import obstacles

        provided = (*self.forwarded, *self.mirrored)
        return obstacles.in_class(kind, stock, provided) or obstacles.in_context(context)

    def apply(self, stock: Any, patches: Patches) -> None:
        stock_init = stock.__init__

        @functools.wraps(stock_init)
        def init(pool: Any, /, *args: Any, **kwargs: Any) -> None:
            vars(pool).pop(_DELEGATE, None)
            if not (patches.active and self._adopt(pool, stock, stock_init, args, kwargs)):
                stock_init(pool, *args, **kwargs)

        patches.set(stock, "__init__", init)
        self._installed = patches
        patches.on_undo(self._unroute)
        # Patch the methods now and not at first use, since a subclass may copy one as it is
        # defined.
        self._routes = self._routes or self._route(stock)

    def _adopt(self, pool: Any, stock: Any, init: _Method, args: Any, kwargs: Any) -> bool:
        import inspect

        vars(pool)[_DELEGATE] = _NoDelegate()
        try:
            bound = inspect.signature(init).bind(pool, *args, **kwargs)
        except TypeError:  # Stock will raise its own error.
            obstacle: str | None = "its arguments are wrong"
        else:
            arguments = dict(list(bound.arguments.items())[1:])
            obstacle = self.obstacle(type(pool), stock, arguments.get(self.context_argument))
            for unknown in set(arguments) - set(self.arguments):
                obstacle = obstacle or f"its argument {unknown} is new to unstuck"
        tell(self.job, type(pool), obstacle, "taken over")
        if obstacle:
            del vars(pool)[_DELEGATE]
            return False
        vars(pool)[_DELEGATE] = delegate = self.make_delegate(arguments)
        self._delegates.add(id(delegate))
        self.forget_when_collected(delegate)
        return True

    def forget_when_collected(self, delegate: Any) -> None:
        weakref.finalize(delegate, self.forget, id(delegate)).atexit = False

    def forget(self, delegate: int) -> None:
        self._delegates.discard(delegate)
        self._unroute()

    def _route(self, stock: type) -> Patches:
        routes = Patches()
        for name in self.forwarded:
            if hasattr(stock, name):
                routes.set(stock, name, _forwarding(getattr(stock, name), name))
        for name, ours in self.adapted.items():
            routes.set(stock, name, _adapting(getattr(stock, name), getattr(self, ours)))

        def mirror(pool: Any, name: str) -> Any:
            kind, delegate = type(pool).__name__, vars(pool).get(_DELEGATE)
            if delegate is None or name[0] != "_" or name[-1] == "_":
                raise AttributeError(f"{kind!r} object has no attribute {name!r}")
            if name in self.mirrored:
                return getattr(delegate, name)
            raise AttributeError(
                f"{kind!r} object has no attribute {name!r}. It runs on unstuck's engine; if this"
                " is one of stock's private parts, call unstuck.uninstall() before making it"
            )

        routes.set(stock, "__getattr__", mirror)
        return routes

    def _unroute(self) -> None:
        # The patched methods must stay for as long as any delegate lives.
        if (routes := self._routes) and not (self._delegates or self._installed.active):
            self._routes = None
            routes.undo()


class _NoDelegate:
    """Stands in for a delegate whose constructor raised, so that __del__ has nothing to do."""


def _forwarding(stock: _Method, name: str) -> _Method:
    @functools.wraps(stock)
    def method(pool: Any, /, *args: Any, **kwargs: Any) -> Any:
        delegate = pool.__dict__.get(_DELEGATE)
        if delegate is None:
            return stock(pool, *args, **kwargs)
        return getattr(delegate, name)(*args, **kwargs)

    return method


def _adapting(stock: _Method, ours: _Method, key: str = _DELEGATE) -> _Method:
    @functools.wraps(stock)
    def method(pool: Any, /, *args: Any, **kwargs: Any) -> Any:
        # The key is a default argument, since __del__ may run after globals are cleared.
        delegate = pool.__dict__.get(key)
        return (
            stock(pool, *args, **kwargs)
            if delegate is None
            else ours(pool, delegate, *args, **kwargs)
        )

    return method


class _ExecutorPatcher(_PoolPatcher):
    job, context_argument = "ProcessPoolExecutor", "mp_context"
    arguments = ("max_workers", "mp_context", "initializer", "initargs", "max_tasks_per_child")
    forwarded = ("submit", "shutdown", "terminate_workers", "kill_workers")
    adapted = {"map": "map"}  # noqa: RUF012
    mirrored = (
        "_broken",
        "_executor_manager_thread",
        "_initargs",
        "_initializer",
        "_max_workers",
        "_mp_context",
        "_pending_work_items",
        "_processes",
        "_shutdown_thread",
    )

    def make_delegate(self, arguments: dict[str, Any]) -> Any:
        from unstuck._pools.executor import ProcessPoolExecutor

        delegate: Any = ProcessPoolExecutor(**arguments)
        # Our executor allows this, but a program that relied on it would fail without unstuck.
        if (
            arguments.get("max_tasks_per_child")
            and delegate._mp_context.get_start_method() == "fork"
        ):
            raise ValueError("max_tasks_per_child cannot be used with the 'fork' start method")
        return delegate

    def map(self, executor: Any, delegate: Any, /, *args: Any, **kwargs: Any) -> Any:
        """It calls the program's own submit(), which that may have replaced."""
        return type(delegate).map(executor, *args, **kwargs)


class _MultiprocessingPoolPatcher(_PoolPatcher):
    job, context_argument = "Pool", "context"
    arguments = ("processes", "initializer", "initargs", "maxtasksperchild", "context")
    forwarded = (
        "apply_async",
        "_map_async",
        "imap",
        "imap_unordered",
        "_check_running",
        "close",
        "terminate",
        "join",
    )
    adapted = {"__del__": "drop"}  # noqa: RUF012
    mirrored = (
        "_cache",
        "_ctx",
        "_initargs",
        "_initializer",
        "_maxtasksperchild",
        "_pool",
        "_processes",
        "_state",
    )

    def obstacle(self, kind: type, stock: type, context: object) -> str | None:
        from multiprocessing.pool import ThreadPool

        if issubclass(kind, ThreadPool):
            return "it runs threads"
        return super().obstacle(kind, stock, context)

    def make_delegate(self, arguments: dict[str, Any]) -> Any:
        from unstuck._pools.pool import Pool

        return Pool(**arguments)

    def forget_when_collected(self, delegate: Any) -> None:
        """Left to drop(), since a weak reference in a cycle dies before the pool's __del__."""

    def drop(self, pool: Any, delegate: Any) -> None:
        """Replaces __del__. The delegate itself warns if it was left open."""
        self.forget(id(delegate))


_executors, _pools = _ExecutorPatcher(), _MultiprocessingPoolPatcher()


def patch_executor(module: Any, patches: Patches) -> None:
    _executors.apply(module.ProcessPoolExecutor, patches)


def patch_pool(module: Any, patches: Patches) -> None:
    _pools.apply(module.Pool, patches)


def register_joblib_backend() -> None:
    """Let `joblib.parallel_config(backend="unstuck")` work. install() does this too."""
    import joblib

    from unstuck._watch.adapters.executor import make_joblib_backend

    joblib.register_parallel_backend("unstuck", make_joblib_backend)
