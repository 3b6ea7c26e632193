"""Finds out whether lanes write to the large data that they share in one process.

The user's source shows some writes in advance, and that data is copied at once. Of the rest, a
fixed sample is watched, and the rows that each batch's indices name. All of it is compared too, as
often as costs little, where that can be done without writing to its pages, which a fork would copy.
"""

from __future__ import annotations

import ast
import contextlib
import gc
import inspect
import itertools
import marshal
import sys
import textwrap
import time
import types
import zlib
from collections.abc import Iterator
from typing import Any

from unstuck._inspect import kinds
from unstuck._inspect.fingerprint import fingerprints, is_readable, is_shared, size_of
from unstuck._inspect.walk import ObjectWalk, Reference, family, is_users

_SAMPLED = 32
_MOST_PARTS = 12
_ALWAYS_WATCHED = 12  # batches; after those, watching takes a twentieth of the time at most
_LARGEST_ROWS = 1 << 24  # bytes
_MOST_COMPARED = 1 << 29  # bytes of arrays
_LARGEST_CONTAINER = 1 << 26  # bytes, which comparing it takes for a moment
_FREE_SECONDS = 0.1  # of comparing everything after each batch; from then on, a twentieth


class Written(Exception):
    """Its argument is the path of the data that a lane has written to."""


class SharedData:
    def __init__(self, references: list[Reference]) -> None:
        near, rest = references[:_MOST_PARTS], references[_MOST_PARTS:]
        chosen = near + rest[:: len(rest) // _MOST_PARTS + 1]
        self._parts = [(ref.path, part) for ref in chosen for part in _parts_of(ref.value)]
        self._at_start = self._look(None)
        self._watched, self._next = 0, 0.0
        self._all = [(ref.path, part) for ref in references for part in _parts_of(ref.value)]
        self._began, self._spent = time.monotonic(), 0.0
        self._checksums = self._read_all()

    def _read_all(self) -> list[object]:
        started, room, found = time.thread_time(), _MOST_COMPARED, []
        for _, part in self._all:
            fits = (size := size_of(part)) <= room
            room -= size * fits
            found.append(_checksum(part) if fits else None)
        self._spent += time.thread_time() - started
        return found

    def compare_all(self) -> None:
        if self._spent <= _FREE_SECONDS + (time.monotonic() - self._began) / 20:
            pairs = zip(self._all, self._checksums, self._read_all(), strict=True)
            for (path, _), then, now in pairs:
                if then != now:
                    raise Written(path)

    def _look(self, indices: list[int] | None) -> list[object]:
        return [_glance(part, indices, 5000 // len(self._parts) + 200) for _, part in self._parts]

    @contextlib.contextmanager
    def watching(self, indices: Any = None) -> Iterator[None]:
        started = time.monotonic()
        if not self._parts or (self._watched > _ALWAYS_WATCHED and started < self._next):
            yield
            return
        listed = indices if type(indices) is list else [indices]
        rows = [index for index in listed if type(index) is int and index >= 0]
        before = self._look(rows)
        cost = time.monotonic() - started
        yield
        started = time.monotonic()
        then, now = self._at_start + before, self._look(None) + self._look(rows)
        for (path, _), first, second in zip(self._parts * 2, then, now, strict=True):
            if first != second:
                raise Written(path)
        self._watched += 1
        self._next = time.monotonic() + 20 * (cost + time.monotonic() - started)


def _parts_of(thing: object) -> list[Any]:
    """A native object, such as a DataFrame's set of columns, shows its arrays to the collector."""
    if family(type(thing)) or kinds.container_base(type(thing)) or type(thing) is bytearray:
        return [thing]
    level, arrays = [thing], []
    for _ in range(4):
        level = gc.get_referents(*[t for t in level if not callable(t)])[:500]
        arrays += [part for part in level if family(type(part)) == "array"]
    return arrays[:_MOST_PARTS] or [(thing,)]


def _checksum(part: Any) -> object:
    """None for what is not plain data. marshal reads without counting references."""
    with contextlib.suppress(Exception):
        is_array = family(type(part)) == "array"
        if family(type(part)) == "tensor" or (is_array and not part.dtype.hasobject):
            return fingerprints(ObjectWalk({"": part}), _MOST_COMPARED)
        if type(part) in (list, tuple, dict, set, bytearray):
            few = list(itertools.islice(part.items() if type(part) is dict else part, _SAMPLED))
            # marshal would take an array for its bytes, and that may be a mapped file.
            if any(family(type(ref.value)) for ref in ObjectWalk({"": few}).references):
                return None
            if len(marshal.dumps(few, 2)) * len(part) <= _LARGEST_CONTAINER * _SAMPLED:
                return zlib.crc32(marshal.dumps(part, 2))
    return None


def _glance(part: Any, indices: list[int] | None, budget: int) -> object:
    """The rows at `indices`, or with None the fixed sample. What cannot be read gives None."""
    with contextlib.suppress(Exception):
        return fingerprints(ObjectWalk({"rows": _rows(part, indices)}, budget), _LARGEST_ROWS)
    return None


def _rows(part: Any, indices: list[int] | None) -> Any:
    sort, base = family(type(part)), kinds.container_base(type(part))
    if sort and (not is_readable(part) or is_shared(part)):
        return None
    if sort == "tensor" and indices is None:  # torch counts the writes to a tensor and its views
        torch = sys.modules["torch"]
        sample = part.detach().take(torch.tensor(_spread(part.numel()), device="cpu"))
        return sample, 0 if part.is_inference() else part._version
    length = base.__len__(part) if base else len(part)
    if indices is None and sort:
        return part.flat[list(_spread(part.size))].tolist()
    if base is dict:
        keys = itertools.islice(dict.keys(part), _SAMPLED) if indices is None else indices
        return length, [dict.get(part, key) for key in keys]
    if base in (set, frozenset):
        return length
    chosen = _spread(length) if indices is None else [at for at in indices if at < length]
    if sort:
        rows = part[chosen if part.nbytes * len(chosen) <= _LARGEST_ROWS * length else []]
        return rows.tolist() if sort == "array" and part.dtype.hasobject else rows
    return length, [(base or type(part)).__getitem__(part, at) for at in chosen]


def _spread(length: int) -> range:
    # An odd step does not stay in one column of a table.
    return range(0, length, length // _SAMPLED | 1)


ARGUMENT = "*"  # stands for whatever a caller has passed
_WRITING_METHODS = {
    *("append", "appendleft", "extend", "insert", "pop", "popleft", "popitem", "remove", "clear"),
    *("update", "setdefault", "add", "discard", "sort", "reverse", "rotate", "move_to_end", "fill"),
}
_WRITING_FUNCTIONS = {"shuffle", "setattr", "copyto", "heappush", "heappop", "insort", "next"}
_LOOKUPS = {"get", "values", "items", "view", "reshape"}  # Their results are no copies.


def written_names(walk: ObjectWalk) -> set[str]:
    """Of attributes and globals. A method that only `__init__` calls has already run."""
    names: set[str] = set()
    for ref in walk.references:
        if type(function := ref.value) is types.FunctionType and is_users(function):
            name, is_method = function.__name__, issubclass(type(ref.holder), type)
            is_called = name in walk.names or name == "forward" or name.startswith("__")
            if name != "__init__" and (is_called or not is_method):
                names.update(_written_in(function))
    return names


def _written_in(function: types.FunctionType) -> Iterator[str]:
    try:
        nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function.__code__)))))
    except (OSError, SyntaxError, ValueError):  # There is no source, or a lambda's is not whole.
        return
    sources = {node.arg: {ARGUMENT} for node in nodes if isinstance(node, ast.arg)}
    sources = {name: set[str]() for name in function.__code__.co_varnames} | sources
    sources["self"] = set()
    bindings = [(t, n.value) for n in nodes if isinstance(n, ast.Assign) for t in n.targets]
    bindings += [(node.target, node.iter) for node in nodes if isinstance(node, ast.For)]
    for target, value in sorted(bindings, key=lambda binding: binding[0].lineno):
        for name in getattr(target, "elts", [target]):
            sources.get(getattr(name, "id", ""), set()).update(_stored_under(value, sources))
    for node in nodes:
        for target in _targets_of(node):
            yield from _stored_under(target, sources)


def _stored_under(value: ast.expr, sources: dict[str, set[str]]) -> Iterator[str]:
    """The names through which an expression reaches stored data, if it gives no copy."""
    if isinstance(value, ast.Name):
        yield from list(sources.get(value.id, {value.id}))
    elif isinstance(value, ast.Attribute):
        yield value.attr
        yield from _stored_under(value.value, sources)
    elif isinstance(value, ast.Subscript) and not isinstance(value.slice, ast.Slice):
        yield from _stored_under(value.value, sources)
    elif isinstance(value, ast.Call) and getattr(value.func, "attr", "") in _LOOKUPS:
        yield from _stored_under(value.func, sources)


def _targets_of(node: ast.AST) -> Iterator[ast.expr]:
    if isinstance(node, (ast.Subscript, ast.Attribute)) and not isinstance(node.ctx, ast.Load):
        yield node.value
    elif isinstance(node, ast.AugAssign):
        yield node.target
    elif isinstance(node, ast.Call):
        name = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
        is_in_place = name in _WRITING_METHODS or (name.endswith("_") and "__" not in name)
        if is_in_place and isinstance(node.func, ast.Attribute):
            yield node.func.value
        yield from node.args[:1] if name in _WRITING_FUNCTIONS else ()
        yield from (keyword.value for keyword in node.keywords if keyword.arg == "out")
