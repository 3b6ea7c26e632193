"""Reads variables, attributes and containers in another CPython process, by name.

An object is its address. The process keeps running, so whatever cannot be read is left out, and 0
stands for an object that is not there.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from unstuck._diagnose.collect.cpython import Heap, LiveFrame, LiveThread

_MOST_ITEMS = 4096
_TP_BASICSIZE, _TP_FLAGS, _TP_NEXT, _TP_MEMBERS = 32, 168, 224, 240
_TP_BASE, _TP_DICT, _TP_DICTOFFSET, _TP_MRO = 256, 264, 288, 344
_INLINE_VALUES, _MANAGED_DICT, _HEAP_TYPE, _IS_TYPE = 1 << 2, 1 << 4, 1 << 9, 1 << 31
_LENGTH_OFFSETS = {
    **dict.fromkeys(("list", "tuple", "dict", "collections.deque", "bytes", "bytearray"), 16),
    **dict.fromkeys(("set", "frozenset"), 24),
}
_SLOT_MEMBER = 16  # T_OBJECT_EX


class Objects(Heap):
    def variables(self, frame: LiveFrame) -> dict[str, int]:
        """The frame's locals, and the globals that its code names."""
        found = {}
        with contextlib.suppress(OSError):
            word, layout = self.memory.word, self.layout
            named = set(self.items(word(frame.code + layout.code_names)))
            # Names are interned, so comparing addresses saves decoding every global's.
            table = self.entries(word(frame.address + layout.frame_globals))
            found = {self._key(key): value for key, value in table if key in named}
        return found | self.locals(frame)

    def locals(self, frame: LiveFrame) -> dict[str, int]:
        found = {}
        with contextlib.suppress(OSError):
            word, start = self.memory.word, frame.code + self.layout.code_variables
            groups = (0,) if self.version >= (3, 11) else (0, 16, 8)  # then cells, then free ones
            tuples = [word(start + offset) for offset in groups]
            if (key := (frame.code, frame.place, *tuples)) not in self.kinds:
                self.kinds[key] = [self._key(name) for each in tuples for name in self.items(each)]
            for name, value in zip(self.kinds[key], frame.variables, strict=False):
                if value := word(value + 16) if self.type_name(value) == "cell" else value:
                    found[name] = value
        return found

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
            found.update((self._key(key), value) for key, value in self._in_dict(instance, kind))
        return found

    def is_class(self, address: int) -> bool:
        return bool(self.memory.word(self.memory.word(address + 8) + _TP_FLAGS) & _IS_TYPE)

    def is_iterator(self, address: int) -> bool:
        if not (name := self.type_name(address)):
            return False
        word, kind = self.memory.word, self.class_of(address)
        if (key := (kind, name)) not in self.kinds:
            native = (k for k in self._bases(kind) if not word(k + _TP_FLAGS) & _HEAP_TYPE)
            self.kinds[key] = bool(word(kind + _TP_NEXT)) and (
                any(word(k + _TP_NEXT) for k in native) or self.is_written_iterator(address)
            )
        return bool(self.kinds[key])

    def is_written_iterator(self, address: int) -> bool:
        """Whether its class has `__next__` in Python. Every such class fills the slot for that."""
        kind = self.class_of(address)
        if (key := (kind, "next")) not in self.kinds:
            self.kinds[key] = any("__next__" in table for table in self.namespaces(kind))
        return bool(self.kinds[key])

    def class_of(self, address: int) -> int:
        return self.memory.word(address + 8)

    def namespaces(self, kind: int) -> Iterator[dict[str, int]]:
        """What a class and its bases define, but for those that are built in."""
        for base in self.items(self.memory.word(kind + _TP_MRO)):
            if self.memory.word(base + _TP_FLAGS) & _HEAP_TYPE:
                yield self.by_name(self.memory.word(base + _TP_DICT))

    def built_in(self, address: int) -> str:
        """The name of the type that gives the object its layout, such as "dict" for a Counter."""
        return next((name for name in reversed(self.classes(address)) if name != "object"), "")

    def by_name(self, dictionary: int) -> dict[str, int]:
        return {self._key(key): value for key, value in self.entries(dictionary)}

    def _key(self, address: int) -> str:
        """A module has thousands of names, and one reading may look into it many times."""
        if address not in self._keys:
            self._keys[address] = self.text(address)
        return self._keys[address]

    def entries(self, dictionary: int, most: int = _MOST_ITEMS) -> list[tuple[int, int]]:
        """A dict's keys and values."""
        with contextlib.suppress(OSError):
            if self.built_in(dictionary) == "dict":
                keys, values = self.memory.unpack("qq", dictionary + 32)
                return self._entries(keys, values, most)
        return []

    def items(self, container: int, most: int = _MOST_ITEMS) -> tuple[int, ...]:
        """The items of a tuple, list, set or SimpleQueue, or the keys of a dict."""
        with contextlib.suppress(OSError):
            word = self.memory.word
            match self.built_in(container):
                case "tuple":
                    start = container + self.layout.tuple_items
                    return self.slots(start, word(container + 16), most)
                case "list":
                    return self.slots(word(container + 24), word(container + 16), most)
                case "set" | "frozenset":
                    mask, table = self.memory.unpack("qq", container + 32)
                    pairs = self.memory.unpack(f"{2 * min(abs(mask) + 1, most)}q", table)
                    # The hash -1 marks an item that was removed.
                    keys = zip(pairs[::2], pairs[1::2], strict=True)
                    return tuple(key for key, hashed in keys if key and hashed != -1)
                case "_queue.SimpleQueue" if self.version < (3, 13):
                    return self.items(word(container + 32))
                case "_queue.SimpleQueue":
                    return self.slots(word(container + 40), word(container + 48), most)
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
        return os.path.join("", *(self.text(part) or self.path(part) for part in parts))

    def method(self, value: int) -> tuple[int, str]:
        """The object that a method is bound to, if any, and the method's name."""
        word = self.memory.word
        with contextlib.suppress(OSError):
            match self.type_name(value):
                case "builtin_function_or_method" | "builtin_method":
                    return word(value + 24), self.memory.c_string(word(word(value + 16)), 32)
                case "method_descriptor":
                    return 0, self.text(word(value + 24))
                case "method":
                    return word(value + 24), self.method(word(value + 16))[1]
                case "function":
                    return 0, self.text(word(value + (32 if self.version >= (3, 10) else 64)))
        return 0, ""

    def function(self, function: int) -> tuple[int, int, tuple[int, ...]]:
        """Its code, its globals and the contents of its cells."""
        offsets = (48, 16, 72) if self.version >= (3, 10) else (16, 24, 48)
        code, names, cells = (self.memory.word(function + offset) for offset in offsets)
        return code, names, tuple(self.memory.word(cell + 16) for cell in self.items(cells))

    def surroundings(self, function: int) -> dict[str, int]:
        """The globals and the free variables of a function."""
        code, table, cells = self.function(function)
        names = self.memory.word(code + self.layout.code_variables + 8 * (self.version < (3, 11)))
        free = zip(map(self.text, self.items(names)[::-1]), cells[::-1], strict=False)
        return {**self.by_name(table), **dict(free)}

    def length(self, container: int) -> int | None:
        if (kind := self.built_in(container)) == "_queue.SimpleQueue":
            items, taken, _, count = self.memory.unpack("4q", container + 32)
            return count if self.version >= (3, 13) else self.memory.word(items + 16) - taken
        offset = _LENGTH_OFFSETS.get(kind)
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

    def _entries(self, keys: int, values: int, most: int = _MOST_ITEMS) -> list[tuple[int, int]]:
        if self.version >= (3, 11):
            index_bits, text_keys, count = self.memory.unpack("9xBB13xq", keys)
            table, width = keys + 32 + (1 << index_bits), 2 if text_keys else 3
        else:
            size, count = self.memory.unpack("8xq16xq", keys)
            table, width = keys + 40 + size * (1 if size <= 0xFF else 2 if size <= 0xFFFF else 4), 3
        words = self.slots(table, width * count, width * most)
        found = words[width - 1 :: width]
        if values and self.version >= (3, 13):
            (capacity,) = self.memory.unpack("B", values)
            found = self.slots(values + 8, min(count, capacity))
        elif values:
            found = self.slots(values, count)
        pairs = zip(words[width - 2 :: width], found, strict=False)
        return [(key, value) for key, value in pairs if key and value]
