"""The pickler: multiprocessing's, plus buffers beside the pickle and code by value."""

from __future__ import annotations

import copyreg
import functools
import io
import marshal
import operator
import pickle
import sys
import types
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

from cloudpickle import cloudpickle

from unstuck import _compat
from unstuck._ipc import arrays, names
from unstuck._ipc.parcel import INLINE_LIMIT, Packed, Pieces
from unstuck._ipc.spans import Span, StorageSpan

CACHED_FUNCTION = type(functools.cache(len))
_HEAP_TYPE = 1 << 9
_SMALL_PICKLE = 200
_FORKING_REDUCERS: dict[type, Any] = ForkingPickler._extra_reducers  # type: ignore[attr-defined]


class Peer:
    """What the other process knows. This base class, for a worker's results, knows every name."""

    def is_partial(self, module: str) -> bool:
        """Whether the peer may lack some names of this module, or have older objects under them."""
        return False

    def has(self, module: str, name: str, thing: object) -> bool:
        return True

    def can_import(self, module: str) -> bool:
        return True

    def need_globals(self, module: str, values: dict[str, Any]) -> None:
        """Note the globals that a function which is sent by value uses."""

    def reduce_class(self, kind: type, attach: arrays.Attach) -> Any:
        """Reduce a class that cannot be found by name."""
        if kind in names.tokens:
            return names.class_for, (names.tokens[kind],)
        identity = Span(memoryview(_identify(kind)), volatile=True)
        return names.inherited_class, (kind.__qualname__, attach(identity))


@functools.lru_cache(maxsize=256)
def _identify(kind: type) -> bytes:
    try:
        copy = cloudpickle.dumps(kind)
    except Exception:  # The parent needs no copy if it has the class itself.
        copy = b""
    return pickle.dumps((id(kind), copy))


class _Namespace:
    """Pickles as a module's own dictionary, so that all its functions share their globals."""

    def __init__(self, module: str, importable: bool) -> None:
        self._arguments = module, importable

    def __reduce__(self) -> Any:
        return _namespace, self._arguments


def _namespace(module: str, importable: bool) -> dict[str, Any]:
    return vars(names.find_module(module, importable))


def _reduce_bytecode(code: types.CodeType) -> Any:
    """cloudpickle would drop the file's name, which every report needs."""
    return marshal.loads, (marshal.dumps(code),)


_BY_VALUE = {**cloudpickle.Pickler._dispatch_table, types.CodeType: _reduce_bytecode}
del _BY_VALUE[io.TextIOWrapper]  # cloudpickle would send a copy of the file's text.


def _cached(function: Callable[..., Any], options: dict[str, Any]) -> Any:
    return functools.lru_cache(**options)(function)


class Packer(pickle.Pickler):
    """A pickler for one thread at a time. Without `copy_tensors`, torch shares them as in stock."""

    def __init__(self, peer: Peer, copy_tensors: bool, join: bool = True) -> None:
        """Without `join`, a large pickle is left in `Pieces`."""
        self._written: list[Any] = []
        super().__init__(
            types.SimpleNamespace(write=self._written.append), 5, buffer_callback=self._buffer
        )
        self.peer, self._copy_tensors, self._join = peer, copy_tensors, join
        self._spans: list[Span | StorageSpan] = []
        self._attached: Span | StorageSpan | None = None
        self._by_name: dict[int, object] = {}
        self._own: dict[type, Callable[[Any, arrays.Attach], Any]] = {}
        self._registered = -1

    def _refresh(self) -> None:
        """Take over the types that imports have brought, unless the user has a reducer."""
        self._registered = len(_FORKING_REDUCERS) + len(copyreg.dispatch_table)
        self._own = {CACHED_FUNCTION: self._reduce_cached, types.ModuleType: self._reduce_module}
        if lazy := getattr(types, "LazyImportType", None):  # A function's global may be one.
            self._own[lazy] = lambda thing, _: (operator.getitem, ([thing.resolve()], 0))
        numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
        array = getattr(numpy, "ndarray", None)
        if array and array not in _FORKING_REDUCERS and array not in copyreg.dispatch_table:
            reduce = arrays.reduce_array if self._copy_tensors else arrays.reduce_array_beside_moves
            self._own[array] = reduce
        if self._copy_tensors and torch and hasattr(torch, "UntypedStorage"):
            self._own[torch.UntypedStorage] = arrays.reduce_storage
            if getattr(_FORKING_REDUCERS.get(torch.Tensor), "__module__", "").startswith("torch."):
                self._own[torch.Tensor] = arrays.reduce_tensor

    def pack(self, thing: object) -> Packed:
        if self._registered != len(_FORKING_REDUCERS) + len(copyreg.dispatch_table):
            self._refresh()
        written, is_small = self._written, False
        try:
            self.dump(thing)
            if len(written) == 1:
                stream = written[0]
            elif self._join or sum(map(len, written)) <= INLINE_LIMIT:
                stream = b"".join(written)
            else:
                stream = Pieces(written)
            is_small = len(stream) < _SMALL_PICKLE
            return Packed(stream, self._spans or ())
        finally:
            written.clear()
            if is_small:
                self.clear_memo()
            else:  # clear_memo() would keep, and wipe each time, its largest table ever.
                self.memo = {}
            if self._spans:
                self._spans = []

    def by_name(self, function: object) -> bytes | None:
        """The pickle of a function that the peer finds by its name; None for any other callable."""
        if type(function) is types.FunctionType:
            is_named = self._reduce_named(function) is not None
        else:
            is_named = names.is_builtin(function)
        return self.pack(function).stream if is_named else None

    def _attach(self, span: Span | StorageSpan) -> object:
        self._attached = span
        return pickle.PickleBuffer(bytearray())

    def _buffer(self, buffer: pickle.PickleBuffer) -> bool:
        # Reducers name their buffer before anything else that could bring one.
        span, self._attached = self._attached, None
        self._spans.append(span or Span(buffer.raw()))
        return False

    def reducer_override(self, thing: Any) -> Any:
        kind = type(thing)
        if reduce := self._own.get(kind):
            reduced = reduce(thing, self._attach)
        elif kind is types.FunctionType or issubclass(kind, type):
            reduced = NotImplemented if id(thing) in self._by_name else self._reduce_code(thing)
        elif kind.__name__ == "ndarray":  # Numpy may have been imported since.
            self._refresh()
            reduced = self._own[kind](thing, self._attach) if kind in self._own else NotImplemented
        else:
            reduced = self.reduce_other(thing)
        if reduced is not NotImplemented:
            return reduced
        # Pickle itself looks in copyreg's table. A merged copy would cost a fork 80 page faults.
        registered = _FORKING_REDUCERS.get(kind)
        if registered is None and kind not in copyreg.dispatch_table:
            registered = _BY_VALUE.get(kind)
        return registered(thing) if registered else NotImplemented

    def reduce_other(self, thing: Any) -> Any:
        return NotImplemented

    def _reduce_code(self, thing: Any) -> Any:
        # In a worker, a class that came by value may also stand under its name.
        if isinstance(thing, type) and names.was_received(thing):
            return self.reduce_class(thing)
        if (by_name := self._reduce_named(thing)) is not None:
            return by_name
        if not isinstance(thing, type):
            return self._reduce_function(thing)
        if not thing.__flags__ & _HEAP_TYPE:
            return cloudpickle._class_reduce(thing)  # The type of None is one such.
        return self.reduce_class(thing)

    def reduce_class(self, kind: type) -> Any:
        return self.peer.reduce_class(kind, self._attach)

    def _reduce_named(self, thing: Any) -> Any:
        """Returns None if the peer would not find this very object under its name."""
        module = getattr(thing, "__module__", None)
        if not isinstance(module, str):  # Pickle will search for its module.
            return NotImplemented
        name, qualname = names.module_name(module), thing.__qualname__
        if not names.is_at(name, qualname, thing):
            return None
        if self.peer.is_partial(name):
            top = qualname.partition(".")[0]
            if not self.peer.has(name, top, getattr(sys.modules[name], top)):
                return None
        elif name != "__main__" and not names.being_imported(sys.modules[name]):
            self.note_module(name)
            self._by_name[id(thing)] = thing
            return NotImplemented
        return names.find, (name, qualname)

    def note_module(self, name: str) -> None:
        """Note a module that the peer will import."""

    def _reduce_function(self, function: types.FunctionType) -> Any:
        make, arguments, state, *rest = cloudpickle.Pickler(io.BytesIO())._dynamic_function_reduce(
            function
        )
        module = names.module_name(function.__globals__.get("__name__") or "")
        home = getattr(sys.modules.get(module), "__dict__", {})
        # A spawned child's __main__ is a copy of the namespace that its functions run in.
        if home is function.__globals__ or function.__globals__.get("__name__") == "__mp_main__":
            self.peer.need_globals(module, state[1]["__globals__"])
            state[1]["__globals__"] = {}
            namespace = _Namespace(module, self.peer.can_import(module))
            arguments = (arguments[0], namespace, *arguments[2:])
        return make, arguments, state, *rest

    def _reduce_cached(self, function: Any, attach: arrays.Attach) -> Any:
        by_name = self._reduce_named(function)
        return by_name or (_cached, (function.__wrapped__, function.cache_parameters()))

    def _reduce_module(self, module: types.ModuleType, attach: arrays.Attach) -> Any:
        name = names.module_name(module.__name__)
        if sys.modules.get(name) is not module:
            return NotImplemented
        return names.find_module, (name, self.peer.can_import(name))


_compat.keep_old_names(__name__)
