"""Digests the value of an object in another process, so that two readings can be compared."""

from __future__ import annotations

import contextlib
import datetime
import math
import re
import struct
import time
from collections.abc import Collection
from typing import Literal, NamedTuple

from unstuck._diagnose import known
from unstuck._diagnose.collect.names import Path
from unstuck._diagnose.collect.objects import Objects
from unstuck._os.stacks import origin

Sort = Literal["scalar", "nan", "bytes", "rich", "opaque"]
_MOST_PARTS = 200
_MOST_ITEMS = 32
_MOST_NUMBERS = 32
_MOST_BYTES = 4096
_DEEPEST = 5
_CODE = ("module", "type", "function", "method", "builtin_function_or_method", "property")
_NUMPY = re.compile(r"numpy\.(bool_?|(?:u?int|float)(\d+))")
# A time of day, or an id that a server has made up for one request.
_INCIDENTAL = re.compile(rb"\d\d:\d\d:\d\d[\d.]*|\b1\d{9}(?:\d{3}|\.\d+)?\b|[0-9a-fA-F-]{16,}")


class Value(NamedTuple):
    sort: Sort
    firm: int  # a hash of all but the next two
    numbers: tuple[float, ...]  # Any of them may turn out to be a clock.
    loose: int  # a hash of times and ids in its texts
    unseen: int  # a hash of the addresses of the parts that cannot be read, or 0
    is_whole: bool = True  # False if it is too large to read, or has data in native code


def digest(heap: Objects, address: int, skipped: Collection[Path] = ()) -> Value:
    """`skipped` are attributes that do not count."""
    walk = _Walk(heap, skipped)
    sort: Sort = "opaque"
    with contextlib.suppress(OSError, struct.error):
        sort = walk.visit(address, (), 0)
    unseen = hash(tuple(walk.unseen)) if walk.unseen else 0
    firm, loose = hash(tuple(walk.firm)), hash(tuple(walk.loose))
    sort = "nan" if sort == "scalar" and walk.firm == [repr(math.nan)] else sort
    return Value(sort, firm, tuple(walk.numbers), loose, unseen, walk.is_whole)


class _Walk:
    def __init__(self, heap: Objects, skipped: Collection[Path]) -> None:
        self._heap, self._skipped, self._parts = heap, skipped, 0
        self.firm: list[object] = []
        self.numbers: list[float] = []
        self.loose: list[bytes] = []
        self.unseen: list[int] = []
        self.is_whole = True

    def visit(self, address: int, path: Path, depth: int) -> Sort:
        heap, memory = self._heap, self._heap.memory
        self._parts += 1
        if path in self._skipped or depth > _DEEPEST or self._parts > _MOST_PARTS:
            self.is_whole &= path in self._skipped
            return "opaque"
        name = heap.type_name(address)
        match "float" if name == "numpy.float64" else heap.built_in(address):
            case "NoneType":
                self.firm.append(None)
            case "int" if (integer := heap.integer(address)) is not None:
                self._number(integer)
            case "float":
                self._number(struct.unpack("d", memory.read(address + 16, 8))[0])
            case "str" if name == "str":
                length = memory.word(address + 16)
                text = heap.string(address) if length <= _MOST_BYTES else str(length)
                self._text(text.encode(errors="replace"))
                return "rich"
            case "bytes":
                self.firm.append((length := memory.word(address + 16)) > _MOST_BYTES and length)
                self._text(memory.read(address + 32, min(length, _MOST_BYTES)))
                return "bytes"
            case "numpy.generic" if scalar := _NUMPY.fullmatch(name):
                self.firm.append(memory.read(address + 16, int(scalar[2] or 8) // 8))
            case "numpy.ndarray":
                data, dimensions, shape, strides = memory.unpack("qiqq", address + 16)
                size = memory.word(shape) * memory.word(strides) if dimensions else 1
                # A page of a mapped file would have to come from its disk.
                is_a_view = memory.word(address + 48) != 0
                self.is_whole &= not is_a_view and size <= _MOST_BYTES
                if is_a_view:
                    self.unseen.append(address)
                    return "opaque"
                self.firm.append(memory.read(data, min(max(size, 0), _MOST_BYTES)))
                return "rich"
            case "torch._C.TensorBase" | "torch._C._TensorBase" if small := self._tensor(address):
                self.firm.append(small)
            case "datetime.date":
                self._date(address)
            case "range":
                for bound in heap.slots(address + 16, 3):
                    self.visit(bound, path, depth + 1)
            case kind if kind in _CODE:
                return "scalar"
            case kind:
                return self._holder(address, kind, path, depth)
        return "scalar"

    def _tensor(self, address: int) -> bytes:
        """The bytes of a small tensor in the CPU's memory. A loss may lie in a larger storage."""
        memory = self._heap.memory
        # Older versions have a flag ahead of the pointer to the TensorImpl.
        first, second = memory.unpack("qq", address + 16)
        storage = memory.word((first if first >> 16 and first % 8 == 0 else second) + 16)
        data, device, size = memory.unpack("q16xb7xq", storage + 16)
        return memory.read(data, size) if device == 0 and 0 < size <= _MOST_BYTES else b""

    def _date(self, address: int) -> None:
        """A date, a datetime or pandas' Timestamp. One of today may be a clock's reading."""
        high, low, month, day = self._heap.memory.unpack("4B", address + 25)
        has_time = "datetime.datetime" in self._heap.classes(address)
        of_day = self._heap.memory.read(address + 29, 6) if has_time else b""
        with contextlib.suppress(ValueError):
            date = datetime.date(256 * high + low, month, day)
            if has_time and abs(date - datetime.date.today()).days < 2:
                self.loose.append(of_day)
            else:
                self.firm.append((date, of_day))

    def _number(self, number: float) -> None:
        now = time.time()
        if any(abs(number / scale - now) < 86400 for scale in (1, 1e3, 1e6, 1e9)):
            return
        if math.isfinite(number) and len(self.numbers) < _MOST_NUMBERS:
            self.numbers.append(number)
        else:
            self.firm.append(repr(number))  # NaN is not equal to itself.

    def _text(self, data: bytes) -> None:
        self.loose += _INCIDENTAL.findall(data)
        self.firm.append(_INCIDENTAL.sub(b"", data))

    def _holder(self, address: int, kind: str, path: Path, depth: int) -> Sort:
        heap, word = self._heap, self._heap.memory.word
        if (length := heap.length(address)) is not None:
            self.firm.append(length)
            self.is_whole &= length <= _MOST_ITEMS and kind != "bytearray"
            if kind == "dict":
                items = [part for entry in heap.entries(address, _MOST_ITEMS) for part in entry]
            elif kind == "collections.deque":  # These are the first block, and an index into it.
                items = [word(word(address + 24) + 8 + 8 * word(address + 40))][:length]
            else:
                items = list(heap.items(address, _MOST_ITEMS))
            if kind == "list" and length > _MOST_ITEMS:
                items.insert(0, word(word(address + 24) + 8 * length - 8))
            for item in items:
                self.visit(item, ("[]",), depth + 1)
            return "rich"
        if (own := heap.class_of(address)) not in heap.kinds:
            heap.kinds[own] = self._author(address)
        whose = heap.kinds[own]
        # A library's object refers to its whole machinery, so only its own fields are read.
        if whose == "log" or (whose == "library" and depth):
            self.unseen.append(address)
            return "scalar"
        if not whose or not (attributes := heap.attributes(address)):
            self.unseen.append(address)
            self.is_whole &= bool(whose)
            return "opaque" if not whose else "scalar"
        for name, value in attributes.items():
            self.visit(value, (*path, name), depth + 1)
        return "rich"

    def _author(self, address: int) -> str:
        """Who wrote the object's class, or "" if a part of it is native."""
        heap, classes = self._heap, self._heap.classes(address)
        if classes[:1] == ["types.SimpleNamespace"]:
            return "user"
        if not classes or any("." in name for name in classes):
            return ""
        tables = list(heap.namespaces(heap.class_of(address)))
        methods = (v for table in tables for v in table.values() if heap.type_name(v) == "function")
        if not (first := next(methods, 0)):
            return "user" if len(tables) == len(classes) - 1 > 0 else ""
        start = heap.definition(heap.function(first)[0])
        if known.plays(start, "log"):
            return "log"
        # A dataclass's methods are generated, and have no file.
        return "user" if origin(start.file) == "user" else "library"
