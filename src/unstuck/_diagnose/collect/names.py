"""Looks up what the names in a frame's source stand for, so that their spelling does not matter."""

from __future__ import annotations

import contextlib
from typing import NamedTuple

from unstuck._core.frames import Frame
from unstuck._diagnose.collect.cpython import LiveFrame
from unstuck._diagnose.collect.objects import Objects
from unstuck._diagnose.known import Row
from unstuck._diagnose.snapshot import Frames

Path = tuple[str, ...]


class Ref(NamedTuple):
    """A variable and its attributes."""

    function: int  # whose global or free variable it is; 0 for the frame's own
    path: Path


class Callee(NamedTuple):
    identities: Frames = ()  # as the table of known code would name it
    function: int = 0  # if it is written in Python
    is_bound: bool = False  # The object before the dot becomes its first argument.


def read_by(row: Row, heap: Objects, frame: LiveFrame) -> list[int]:
    """The objects that a row of the table names among the frame's locals; 0 for a missing one."""
    variables, paths = heap.locals(frame), (path.split(".") for path in row.reads.split())
    return [heap.attribute(variables.get(name, 0), *rest) for name, *rest in paths]


class Names:
    """For one reading of one frame."""

    def __init__(self, heap: Objects, frame: LiveFrame) -> None:
        self.heap, self._frame = heap, frame
        self._tables: dict[int, dict[str, int]] = {}

    def renew(self) -> None:
        """Read the frame anew, since the objects that it had a moment ago may be gone."""
        self.heap.memory.forget()
        self._tables.clear()
        frame = self.heap.frame(self._frame.address)
        if frame is None or frame.code != self._frame.code:
            raise OSError("the call has returned")
        self._frame = frame

    def _variables(self, function: int) -> dict[str, int]:
        if function not in self._tables:
            heap = self.heap
            self._tables[function] = (
                heap.surroundings(function) if function else heap.variables(self._frame)
            )
        return self._tables[function]

    def find(self, ref: Ref) -> int:
        """0 if there is no such object."""
        with contextlib.suppress(OSError):
            if not ref.function or self.heap.type_name(ref.function) == "function":
                value = self._variables(ref.function).get(ref.path[0], 0)
                for name in ref.path[1:]:
                    value = value and self._attribute(value, name)
                return value
        return 0

    def _attribute(self, value: int, name: str) -> int:
        heap = self.heap
        is_class = heap.is_class(value)
        if not is_class and (own := heap.attributes(value).get(name)):
            return own
        tables = heap.namespaces(value if is_class else heap.class_of(value))
        return next((table[name] for table in tables if name in table), 0)

    def callee(self, ref: Ref) -> Callee:
        heap, name = self.heap, ref.path[-1]
        owner = self.find(Ref(ref.function, ref.path[:-1])) if ref.path[1:] else 0
        with contextlib.suppress(OSError):
            value = self.find(ref)
            is_method = bool(owner) and name not in heap.attributes(owner)
            if not value and not ref.path[1:]:
                return Callee((Frame("<builtins>", 0, name),))
            if heap.type_name(value) in ("property", "staticmethod", "classmethod"):
                is_method &= heap.type_name(value) != "staticmethod"
                value = heap.memory.word(value + 16)
            if found := self.identify(value):
                return found._replace(is_bound=is_method)
            return Callee(self._methods(owner, name) if is_method else ())
        return Callee()

    def identify(self, value: int) -> Callee | None:
        heap = self.heap
        match heap.type_name(value):
            case "":
                return None
            case "function":
                return Callee((heap.definition(heap.function(value)[0]),), value)
            case "method" if inner := self.identify(heap.memory.word(value + 16)):
                return Callee(inner.identities)
            case "method" | "builtin_function_or_method" | "builtin_method":
                return Callee(self._methods(*heap.method(value)))
        if not heap.is_class(value):
            return None
        module = next(heap.namespaces(value), {}).get("__module__", 0)
        file = f"<frozen {heap.text(module)}>" if module else "<builtins>"
        return Callee((Frame(file, 0, heap.name_of_type(value)),))

    def _methods(self, owner: int, name: str) -> Frames:
        heap = self.heap
        if not heap.type_name(owner):
            return ()
        if heap.type_name(owner) == "module":
            owners = [heap.text(heap.attribute(owner, "__name__"))]
        else:
            owners = [heap.name_of_type(owner)] if heap.is_class(owner) else heap.classes(owner)
        return tuple(Frame(f"<{kind}>", 0, name) for kind in owners)
