"""Works out a simple expression from another process's variables, and runs none of its code."""

from __future__ import annotations

import ast
import contextlib
import functools
import operator
import struct
import time
from collections.abc import Callable
from typing import Any

from unstuck._diagnose import known
from unstuck._diagnose.collect.flow import path_of
from unstuck._diagnose.collect.names import Names, Ref
from unstuck._diagnose.collect.objects import Objects

_OPERATORS: dict[type, Callable[[Any, Any], float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
}
# These read the same in every process of a machine.
_CLOCKS = {"time": time.time, "monotonic": time.monotonic, "perf_counter": time.perf_counter}
Drawn = Callable[[int], "tuple[int, int] | None"]  # an iterator's items so far, and in all


class Freed(Exception):
    """The process replaced a number while it was read, so the reading shows nothing."""


class _Unreadable(Exception):
    pass


@functools.cache
def _parsed(text: str) -> ast.AST:
    return ast.parse(text, mode="eval").body


class Numbers:
    """It knows arithmetic, `and`, `or`, `not`, clocks, `len()`, and `taken()` of an iterator.

    None counts as 0. Without `names`, the only variable is `this`.
    """

    def __init__(self, heap: Objects, drawn: Drawn, names: Names | None, this: int = 0) -> None:
        self._heap, self._names, self._this = heap, names, this
        self._drawn, self._attributes = functools.cache(drawn), functools.cache(heap.attributes)

    def of(self, expression: ast.AST | str) -> float | None:
        """None if some part is no number that can be read. May raise Freed."""
        with contextlib.suppress(_Unreadable, OSError, ArithmeticError, ValueError, SystemError):
            value = self._value(_parsed(expression) if isinstance(expression, str) else expression)
            return value if abs(value) < 1 << 62 else None  # It may be infinite, or NaN.
        return None

    def renew(self) -> None:
        """Reads all anew, since the numbers that were there a moment ago may have been freed."""
        self._attributes.cache_clear()
        self._names.renew() if self._names else self._heap.memory.forget()

    def length(self, node: ast.AST) -> float | None:
        return self.of(ast.Call(ast.Name("len"), [node], []))  # type: ignore[list-item]

    def object(self, node: ast.AST) -> int:
        """0 if there is none."""
        heap = self._heap
        match node:
            case ast.Name(id=name):
                return self._names.find(Ref(0, (name,))) if self._names else self._this
            case ast.Attribute(value=owner, attr=name):
                return self._attributes(self.object(owner)).get(name, 0)
            case ast.Subscript(value=owner, slice=ast.Constant(value=str(key))):
                return heap.by_name(self.object(owner)).get(key, 0)
        return 0

    def clock(self, node: ast.AST) -> Callable[[], float] | None:
        path = path_of(node.func) if isinstance(node, ast.Call) else ()
        found = self._names.callee(Ref(0, path)).identities if path and self._names else ()
        return _CLOCKS.get(found[0].function) if known.find(found, "clock") else None

    def _value(self, node: ast.AST) -> float:
        match node:
            case ast.Constant(value=int(number) | float(number)):
                return number
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](self._value(left), self._value(right))
            case ast.UnaryOp(op=ast.USub() | ast.Not() as op, operand=operand):
                value = self._value(operand)
                return -value if isinstance(op, ast.USub) else not value
            case ast.BoolOp(op=op, values=values):
                for part in values:
                    if bool(value := self._value(part)) == isinstance(op, ast.Or):
                        break
                return value
            case ast.Call(func=ast.Name(id="len"), args=[container]):
                return self._length(container)
            case ast.Call(func=ast.Name(id="taken"), args=[iterator]):
                return self._drawn_from(self.object(iterator))[0]
            case ast.Call() if clock := self.clock(node):
                return clock()
        heap, address = self._heap, self.object(node)
        match heap.type_name(address):
            case "" if address:
                raise Freed
            case "NoneType":
                return 0
            case "float" | "numpy.float64":
                return float(struct.unpack("d", heap.memory.read(address + 16, 8))[0])
            case "numpy.int64":
                return heap.memory.word(address + 16)
            case "int" | "bool" if (integer := heap.integer(address)) is not None:
                return integer
        raise _Unreadable

    def _length(self, node: ast.AST) -> int:
        heap, address = self._heap, self.object(node)
        match node:
            case ast.Call(func=ast.Name(id="range"), args=[_, *_] as bounds):
                return len(range(*(int(self._value(bound)) for bound in bounds[:3])))
            case ast.List(elts=items) if not any(isinstance(x, ast.Starred) for x in items):
                return len(items)
        match heap.type_name(address):
            case "NoneType":
                return 0
            case "range":
                return heap.integer(heap.memory.word(address + 40)) or 0
            case "numpy.ndarray":
                return heap.memory.word(heap.memory.word(address + 32))
            case "generator" if heap.has_ended(address):
                return 0
        length = heap.length(address)
        return self._drawn_from(address)[1] if length is None else length

    def _drawn_from(self, iterator: int) -> tuple[int, int]:
        if not (iterator and (counts := self._drawn(iterator))):
            raise _Unreadable
        return counts
