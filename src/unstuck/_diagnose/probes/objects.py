"""Reads variables, attributes and containers in another CPython process, by name.

An object is its address. The process keeps running, so whatever cannot be read is left out, and 0
stands for an object that is not there.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace

from unstuck._core.frames import Frame, Stack
from unstuck._diagnose.probes.cpython import LAYOUTS, Dump, Heap, Interpreter, LiveFrame, LiveThread
from unstuck._diagnose.probes.remote_memory import Memory

_RENAMED = "<dynamic-code>"
_MOST_ITEMS = 4096
_TP_BASICSIZE, _TP_FLAGS, _TP_MEMBERS, _TP_BASE, _TP_DICTOFFSET = 32, 168, 240, 256, 288
_INLINE_VALUES, _MANAGED_DICT, _HEAP_TYPE = 1 << 2, 1 << 4, 1 << 9
_LENGTH_OFFSETS = {"list": 16, "dict": 16, "collections.deque": 16, "set": 24}
_SLOT_MEMBER = 16  # T_OBJECT_EX


@contextlib.contextmanager
def open_heap(
    pid: int, interpreter: Interpreter | None
) -> Iterator[tuple[Objects, list[LiveThread]]]:
    """A reader of the process's objects, and its threads. Raises OSError if there can be none."""
    if interpreter is None or interpreter.version not in LAYOUTS:
        raise OSError("unknown interpreter")
    with Memory(pid) as memory:
        heap = Objects(memory, interpreter.version)
        yield heap, list(heap.threads(interpreter.address))


def with_real_files(pid: int, dump: Dump) -> tuple[Stack, ...]:
    """cloudpickle renames the file of the code that it sends, but sends `__file__` along."""
    if not any(frame.file == _RENAMED for stack in dump.stacks for frame in stack.frames):
        return dump.stacks
    real = {}
    with contextlib.suppress(OSError), open_heap(pid, dump.interpreter) as (heap, threads):
        for live in (frame for thread in threads for frame in thread.frames):
            if live.file == _RENAMED and (file := heap.text(heap.globals(live).get("__file__", 0))):
                real[_RENAMED, live.function] = file

    def renamed(frame: Frame) -> Frame:
        return replace(frame, file=real.get((frame.file, frame.function), frame.file))

    return tuple(replace(s, frames=tuple(map(renamed, s.frames))) for s in dump.stacks)


class Objects(Heap):
    def variables(self, frame: LiveFrame) -> dict[str, int]:
        """The frame's locals, and the globals that its code names."""
        found = {}
        with contextlib.suppress(OSError):
            word, layout = self.memory.word, self.layout
            named = set(self.items(word(frame.code + layout.code_names)))
            # Names are interned, so comparing addresses saves decoding every global's.
            table = self.entries(word(frame.address + layout.frame_globals))
            found = {self.text(key): value for key, value in table if key in named}
            groups = (0,) if self.version >= (3, 11) else (0, 16, 8)  # then cells, then free ones
            tuples = (word(frame.code + layout.code_variables + offset) for offset in groups)
            names = (self.text(name) for names in tuples for name in self.items(names))
            for name, value in zip(names, frame.variables, strict=False):
                if value := word(value + 16) if self.type_name(value) == "cell" else value:
                    found[name] = value
        return found

    def constants(self, frame: LiveFrame) -> tuple[int, ...]:
        return self.items(self.memory.word(frame.code + self.layout.code_names - 8))

    def globals(self, frame: LiveFrame) -> dict[str, int]:
        with contextlib.suppress(OSError):
            return self.by_name(self.memory.word(frame.address + self.layout.frame_globals))
        return {}

    def handled_exception(self, thread: LiveThread) -> int:
        """The exception in whose `except` or `finally` block the thread is, or 0."""
        with contextlib.suppress(OSError):
            layout = "qq" if self.version >= (3, 11) else "8xq8xq"
            item = self.memory.word(thread.address + self.layout.thread_exception)
            # Each running generator has an item of its own.
            for _ in range(len(thread.frames) + 1):
                value, item = self.memory.unpack(layout, item)
                if self.type_name(value) not in ("", "NoneType"):
                    return value
        return 0

    def attribute(self, instance: int, *names: str) -> int:
        """`attribute(x, "a", "b")` is `x.a.b`. Only stored attributes are seen, no properties."""
        for name in names:
            instance = self.attributes(instance).get(name, 0)
        return instance

    def attributes(self, instance: int) -> dict[str, int]:
        found: dict[str, int] = {}
        with contextlib.suppress(OSError):
            kind = self.memory.word(instance + 8)
            found.update(self._in_slots(instance, kind))
            found.update((self.text(key), value) for key, value in self._in_dict(instance, kind))
        return found

    def by_name(self, dictionary: int) -> dict[str, int]:
        return {self.text(key): value for key, value in self.entries(dictionary)}

    def entries(self, dictionary: int) -> list[tuple[int, int]]:
        """A dict's keys and values."""
        with contextlib.suppress(OSError):
            if self.type_name(dictionary) == "dict":
                return self._entries(*self.memory.unpack("qq", dictionary + 32))
        return []

    def items(self, container: int) -> tuple[int, ...]:
        """The items of a tuple, list, set or SimpleQueue, or the keys of a dict."""
        with contextlib.suppress(OSError):
            word = self.memory.word
            match self.type_name(container):
                case "tuple":
                    start = container + self.layout.tuple_items
                    return self.slots(start, word(container + 16), _MOST_ITEMS)
                case "list":
                    return self.slots(word(container + 24), word(container + 16), _MOST_ITEMS)
                case "set" | "frozenset":
                    mask, table = self.memory.unpack("qq", container + 32)
                    pairs = self.memory.unpack(f"{2 * min(abs(mask) + 1, _MOST_ITEMS)}q", table)
                    # The hash -1 marks an item that was removed.
                    keys = zip(pairs[::2], pairs[1::2], strict=True)
                    return tuple(key for key, hashed in keys if key and hashed != -1)
                case "_queue.SimpleQueue" if self.version < (3, 13):
                    return self.items(word(container + 32))
                case "_queue.SimpleQueue":
                    return self.slots(word(container + 40), word(container + 48), _MOST_ITEMS)
                case "dict":
                    return tuple(key for key, _ in self.entries(container))
        return ()

    def text(self, address: int) -> str:
        """A str's characters, or "" for anything else."""
        with contextlib.suppress(OSError):
            if self.type_name(address) == "str":
                return self.string(address)
        return ""

    def path(self, address: int) -> str:
        """The text of a str or of a path from pathlib."""
        if not self.type_name(address).endswith("Path"):
            return self.text(address)
        found = self.attributes(address)
        parts = self.items(found.get("_raw_paths") or found.get("_parts", 0))
        return os.path.join("", *map(self.text, parts))

    def length(self, container: int) -> int | None:
        offset = _LENGTH_OFFSETS.get(self.type_name(container))
        return None if offset is None else self.memory.word(container + offset)

    def integer(self, address: int) -> int | None:
        with contextlib.suppress(OSError):
            if self.type_name(address) in ("int", "bool"):
                size = self.memory.word(address + 16)
                if self.version >= (3, 12):
                    size = (size >> 3) * (1 - (size & 3))
                digits = self.memory.unpack(f"{min(abs(size), 3)}I", address + 24)
                value = sum(digit << 30 * place for place, digit in enumerate(digits))
                return -value if size < 0 else value
        return None

    def classes(self, instance: int) -> list[str]:
        """The names of its class and of that class's first bases."""
        with contextlib.suppress(OSError):
            if self.type_name(instance):
                return list(map(self.name_of_type, self._bases(self.memory.word(instance + 8))))
        return []

    def _bases(self, kind: int) -> Iterator[int]:
        for _ in range(16):
            if kind:
                yield kind
                kind = self.memory.word(kind + _TP_BASE)

    def _in_slots(self, instance: int, kind: int) -> Iterator[tuple[str, int]]:
        word = self.memory.word
        for base in self._bases(kind):
            if not word(base + _TP_FLAGS) & _HEAP_TYPE:
                return
            for index in range(min(word(base + 16), 64)):
                member = word(base + _TP_MEMBERS) + 40 * index
                name, form, offset = self.memory.unpack("qiq", member)
                if form == _SLOT_MEMBER and (value := word(instance + offset)):
                    yield self.memory.c_string(name, 64), value

    def _in_dict(self, instance: int, kind: int) -> list[tuple[int, int]]:
        word = self.memory.word
        flags = word(kind + _TP_FLAGS)
        if self.version < (3, 11) or not flags & _MANAGED_DICT:
            offset = word(kind + _TP_DICTOFFSET)
            return self.entries(word(instance + offset)) if offset > 0 else []
        # Until something asks for `__dict__`, there are only values, and the class has the keys.
        dictionary, values = word(instance - 24), 0
        if self.version == (3, 11):
            values = word(instance - 32)
        elif self.version == (3, 12) and dictionary & 1:
            values = dictionary + 1
        elif self.version > (3, 12) and not dictionary and flags & _INLINE_VALUES:
            values = instance + word(kind + _TP_BASICSIZE)
        if values:
            return self._entries(word(kind + self.layout.type_keys), values)
        return self.entries(dictionary)

    def _entries(self, keys: int, values: int) -> list[tuple[int, int]]:
        if self.version >= (3, 11):
            index_bits, text_keys, count = self.memory.unpack("9xBB13xq", keys)
            table, width = keys + 32 + (1 << index_bits), 2 if text_keys else 3
        else:
            size, count = self.memory.unpack("8xq16xq", keys)
            table, width = keys + 40 + size * (1 if size <= 0xFF else 2 if size <= 0xFFFF else 4), 3
        words = self.slots(table, width * count, width * _MOST_ITEMS)
        found = words[width - 1 :: width]
        if values and self.version >= (3, 13):
            (capacity,) = self.memory.unpack("B", values)
            found = self.slots(values + 8, min(count, capacity))
        elif values:
            found = self.slots(values, count)
        pairs = zip(words[width - 2 :: width], found, strict=False)
        return [(key, value) for key, value in pairs if key and value]
