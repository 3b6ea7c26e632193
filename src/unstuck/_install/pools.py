"""Runs stock's executor and Pool on our engine, and registers our joblib backend.

The program's object keeps its class, and holds an instance of ours as its delegate. Stock's methods
forward to the delegate, so a subclass may reach them through super() or by name.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

from unstuck._install.patches import Patches

_TWIN = "_unstuck_twin"
_Method = Callable[..., Any]


class _Takeover:
    """Patches one pool class. It imports lazily, since our own modules may be half imported."""

    job: str
    arguments: tuple[str, ...]
    context_argument: str
    passed_on: tuple[str, ...]  # methods that are forwarded to the delegate
    adapted: dict[str, str]  # methods that are replaced by a method of this class
    mirrored: tuple[str, ...]  # private attributes that programs are known to read

    def __init__(self) -> None:
        self._twins: set[int] = set()
        self._installed = Patches()
        self._routes: Patches | None = None

    def make_twin(self, arguments: dict[str, Any]) -> Any:
        raise NotImplementedError

    def obstacle(self, kind: type, stock: type, context: object) -> str | None:
        from unstuck._install import obstacles

        provided = (*self.passed_on, *self.mirrored)
        return obstacles.in_class(kind, stock, provided) or obstacles.in_context(context)

    def apply(self, stock: Any, patches: Patches) -> None:
        stock_init = stock.__init__

        @functools.wraps(stock_init)
        def init(pool: Any, /, *args: Any, **kwargs: Any) -> None:
            vars(pool).pop(_TWIN, None)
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

        from unstuck._install import obstacles

        vars(pool)[_TWIN] = _Unmade()
        try:
            bound = inspect.signature(init).bind(pool, *args, **kwargs)
        except TypeError:  # Stock will raise its own error.
            obstacle: str | None = "its arguments are wrong"
        else:
            arguments = dict(list(bound.arguments.items())[1:])
            obstacle = self.obstacle(type(pool), stock, arguments.get(self.context_argument))
            for unknown in set(arguments) - set(self.arguments):
                obstacle = obstacle or f"its argument {unknown} is new to unstuck"
        obstacles.tell(self.job, type(pool), obstacle)
        if obstacle:
            del vars(pool)[_TWIN]
            return False
        vars(pool)[_TWIN] = twin = self.make_twin(arguments)
        self._twins.add(id(twin))
        self.follow(twin)
        return True

    def follow(self, twin: Any) -> None:
        weakref.finalize(twin, self.forget, id(twin)).atexit = False

    def forget(self, twin: int) -> None:
        self._twins.discard(twin)
        self._unroute()

    def _route(self, stock: type) -> Patches:
        routes = Patches()
        for name in self.passed_on:
            if hasattr(stock, name):
                routes.set(stock, name, _passing_on(getattr(stock, name), name))
        for name, ours in self.adapted.items():
            routes.set(stock, name, _adapting(getattr(stock, name), getattr(self, ours)))

        def mirror(pool: Any, name: str) -> Any:
            kind, twin = type(pool).__name__, vars(pool).get(_TWIN)
            if twin is None or name[0] != "_" or name[-1] == "_":
                raise AttributeError(f"{kind!r} object has no attribute {name!r}")
            if name in self.mirrored:
                return getattr(twin, name)
            from unstuck._install import obstacles

            raise AttributeError(obstacles.not_provided(kind, name))

        routes.set(stock, "__getattr__", mirror)
        return routes

    def _unroute(self) -> None:
        # The patched methods must stay for as long as any delegate lives.
        if (routes := self._routes) and not (self._twins or self._installed.active):
            self._routes = None
            routes.undo()


class _Unmade:
    """Stands in for a delegate whose constructor raised, so that __del__ has nothing to do."""


def _passing_on(stock: _Method, name: str) -> _Method:
    @functools.wraps(stock)
    def method(pool: Any, /, *args: Any, **kwargs: Any) -> Any:
        twin = pool.__dict__.get(_TWIN)
        if twin is None:
            return stock(pool, *args, **kwargs)
        return getattr(twin, name)(*args, **kwargs)

    return method


def _adapting(stock: _Method, ours: _Method, key: str = _TWIN) -> _Method:
    @functools.wraps(stock)
    def method(pool: Any, /, *args: Any, **kwargs: Any) -> Any:
        # The key is a default argument, since __del__ may run after globals are cleared.
        twin = pool.__dict__.get(key)
        return stock(pool, *args, **kwargs) if twin is None else ours(pool, twin, *args, **kwargs)

    return method


class _Executors(_Takeover):
    job, context_argument = "ProcessPoolExecutor", "mp_context"
    arguments = ("max_workers", "mp_context", "initializer", "initargs", "max_tasks_per_child")
    passed_on = ("submit", "shutdown", "terminate_workers", "kill_workers")
    adapted = {"map": "map", "__exit__": "leave"}  # noqa: RUF012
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

    def make_twin(self, arguments: dict[str, Any]) -> Any:
        from unstuck._pools.executor import ProcessPoolExecutor

        twin: Any = ProcessPoolExecutor(**arguments)
        # Our executor allows this, but a program that relied on it would fail without unstuck.
        if arguments.get("max_tasks_per_child") and twin._mp_context.get_start_method() == "fork":
            raise ValueError("max_tasks_per_child cannot be used with the 'fork' start method")
        return twin

    # These two call the program's own submit() and shutdown(), which it may have replaced.

    def map(self, executor: Any, twin: Any, /, *args: Any, **kwargs: Any) -> Any:
        return type(twin).map(executor, *args, **kwargs)

    def leave(self, executor: Any, twin: Any, kind: Any, error: Any, trace: Any) -> bool:
        twin._heed_interrupt(error)
        executor.shutdown(wait=True)
        return False


class _Pools(_Takeover):
    job, context_argument = "Pool", "context"
    arguments = ("processes", "initializer", "initargs", "maxtasksperchild", "context")
    passed_on = (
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

    def make_twin(self, arguments: dict[str, Any]) -> Any:
        from unstuck._pools.pool import Pool

        return Pool(**arguments)

    def follow(self, twin: Any) -> None:
        """Left to drop(), since a weak reference in a cycle dies before the pool's __del__."""

    def drop(self, pool: Any, twin: Any) -> None:
        """Replaces __del__. The delegate itself warns if it was left open."""
        self.forget(id(twin))


_executors, _pools = _Executors(), _Pools()


def take_executor(module: Any, patches: Patches) -> None:
    _executors.apply(module.ProcessPoolExecutor, patches)


def take_pool(module: Any, patches: Patches) -> None:
    _pools.apply(module.Pool, patches)


def register_joblib_backend() -> None:
    """Let `joblib.parallel_config(backend="unstuck")` work. install() does this too."""
    import joblib

    joblib.register_parallel_backend("unstuck", _make_backend)


def offer_joblib_backend(joblib: Any, patches: Patches) -> None:
    # A module of the user's may be named joblib too.
    backends = getattr(getattr(joblib, "parallel", None), "BACKENDS", None)
    if backends is None or "unstuck" in backends:
        return
    # A distinct object lets uninstall() leave a backend that the program has registered.
    offered = functools.partial(_make_backend)
    joblib.register_parallel_backend("unstuck", offered)
    patches.on_undo(lambda: backends.get("unstuck") is offered and backends.pop("unstuck"))


def _make_backend(**options: Any) -> Any:
    from unstuck._pools.joblib_backend import Backend

    return Backend(**options)
