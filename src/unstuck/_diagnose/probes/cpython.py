"""Walks the frames of another CPython process (64-bit, 3.7 to 3.14) through its memory.

The process keeps running, so any pointer may be stale by the time it is followed. A reading can
therefore fail or be wrong, and `rules.position` believes only what many readings agree on.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from unstuck._core.frames import Stack
from unstuck._diagnose.probes.remote_memory import Memory
from unstuck._os.stacks import starts_a_child

_MOST_THREADS = 256
_MOST_FRAMES = 400
_MOST_SLOTS = 48
_MOST_ATTRIBUTE_WORDS = 320
_TP_DICTOFFSET = 288
_INTERPRETER_WORDS = 1000  # In every version, the list of threads starts within these.


@dataclass(frozen=True)
class Layout:
    """Byte offsets, from offsetof() against each version's headers."""

    thread_ident: int
    thread_frame: tuple[int, ...]  # the pointers to follow from a thread to its innermost frame
    frame_back: int
    frame_code: int
    frame_locals: int
    code_stack_size: int
    code_file: int  # The function's name is the next field.
    generator_frame: int
    code_locals: int | None = None  # From 3.11 on, the value stack follows the locals.
    ascii_data: int = 48


LAYOUTS = {
    (3, 7): Layout(176, (24,), 24, 32, 360, 28, 96, 16),
    (3, 8): Layout(176, (24,), 24, 32, 360, 32, 104, 16),
    (3, 9): Layout(176, (24,), 24, 32, 360, 32, 104, 16),
    (3, 10): Layout(176, (24,), 24, 32, 352, 32, 104, 16),
    (3, 11): Layout(152, (56, 8), 48, 32, 72, 68, 112, 80, code_locals=76),
    (3, 12): Layout(136, (56, 0), 8, 0, 72, 64, 112, 72, code_locals=72, ascii_data=40),
    (3, 13): Layout(152, (72,), 8, 0, 72, 64, 112, 72, code_locals=72, ascii_data=40),
    (3, 14): Layout(152, (72,), 8, 0, 80, 64, 112, 72, code_locals=72, ascii_data=40),
}


@dataclass(frozen=True)
class Interpreter:
    version: tuple[int, int]
    address: int  # of its PyInterpreterState


@dataclass(frozen=True)
class Dump:
    stacks: tuple[Stack, ...]
    interpreter: Interpreter | None


@dataclass(frozen=True)
class LiveFrame:
    address: int
    code: int
    file: str
    function: str
    objects: tuple[int, ...]  # the value stack, where `for` keeps its iterator, then the locals


def system_thread_id(pid: int, ident: int, threads: Sequence[int], main: bool) -> int | None:
    """Which of the system's `threads`, the main one first, has this threading.get_ident()."""
    if sys.platform == "win32":
        return ident
    if main:
        return threads[0] if threads else None
    # The ident is a pthread_t, which points to a record with the id in it.
    with contextlib.suppress(OSError), Memory(pid) as memory:
        record = memory.unpack("256i", ident)
        return next((field for field in record if field != pid and field in threads), None)
    return None


class Heap:
    """Decodes the objects of another process. Make a new one for each reading."""

    def __init__(self, memory: Memory, version: tuple[int, int]) -> None:
        self.memory = memory
        self.version = version
        self._layout = LAYOUTS[version]
        self._type_names: dict[int, str] = {}

    def threads(self, interpreter: int) -> Iterator[tuple[int, list[LiveFrame]]]:
        """Each thread's ident, and its frames from the outermost in."""
        state = self._first_thread(interpreter)
        for _ in range(_MOST_THREADS):
            if not state:
                return
            (ident,) = self.memory.unpack("L", state + self._layout.thread_ident)
            with contextlib.suppress(OSError):
                yield ident, self._frames(state)
            state = self.memory.word(state + 8)

    def generator_frame(self, generator: int) -> LiveFrame | None:
        frame = generator + self._layout.generator_frame
        return self._frame(frame if self._layout.code_locals else self.memory.word(frame))

    def attribute_words(self, instance: int) -> tuple[int, ...]:
        """The words of an instance's attribute table. Unrelated words are among them."""
        word = self.memory.word
        if self.version < (3, 11):
            table, attributes = 0, word(instance + word(word(instance + 8) + _TP_DICTOFFSET))
        elif self.version == (3, 11):
            table, attributes = word(instance - 32), word(instance - 24)
        elif (attributes := word(instance - 24)) & 1:
            # Python 3.12 stores a tagged pointer to the values in place of a dict.
            table, attributes = attributes + 1, 0
        else:
            table = instance + 24  # From 3.13 on, the values are inline until there is a dict.
        if attributes:
            keys, values = self.memory.unpack("qq", attributes + 32)
            table = values or keys
        try:
            return self._slots(table, _MOST_ATTRIBUTE_WORDS, _MOST_ATTRIBUTE_WORDS)
        except OSError:  # The next page is not mapped.
            return self._slots(table, -table % 4096 // 8, _MOST_ATTRIBUTE_WORDS)

    def type_name(self, address: int) -> str:
        """The name of the object's type, or "" if no live object seems to be at the address."""
        try:
            references, kind = self.memory.unpack("qq", address)
            # A freed object keeps its type, but its count becomes 0 or a free-list pointer.
            return self.name_of_type(kind) if 0 < references < 1 << 20 else ""
        except OSError:
            return ""

    def name_of_type(self, kind: int) -> str:
        if kind not in self._type_names:
            self._type_names[kind] = self.memory.c_string(self.memory.word(kind + 24), 48)
        return self._type_names[kind]

    def _first_thread(self, interpreter: int) -> int:
        # The list's offset differs by version and platform, so search for a pointer to a structure
        # that points back to the interpreter, as only a thread state does.
        count = (
            4 if self.version < (3, 12) else 16 if self.version < (3, 13) else _INTERPRETER_WORDS
        )
        for pointer in self.memory.unpack(f"{count}q", interpreter):
            with contextlib.suppress(OSError):
                if pointer > 1 << 16 and pointer % 8 == 0:
                    previous, _, owner = self.memory.unpack("qqq", pointer)
                    if previous == 0 and owner == interpreter:
                        return pointer
        return 0

    def _frames(self, state: int) -> list[LiveFrame]:
        frame = state
        for offset in self._layout.thread_frame:
            frame = self.memory.word(frame + offset)
        # Collect all the addresses before decoding any, since inner frames end in microseconds.
        chain: list[int] = []
        while frame and len(chain) < _MOST_FRAMES:
            chain.append(frame)
            frame = self.memory.word(frame + self._layout.frame_back)
        frames = []
        for found in filter(None, map(self._frame, chain)):
            frames.append(found)
            if starts_a_child(found.file, found.function):
                break  # The remaining frames were inherited through fork.
        return frames[::-1]

    def _frame(self, frame: int) -> LiveFrame | None:
        memory, layout = self.memory, self._layout
        try:
            code = memory.word(frame + layout.frame_code) & ~1
            if self.name_of_type(memory.word(code + 8)) != "code":
                return None
            variables = frame + layout.frame_locals
            if layout.code_locals is None:
                stack = memory.word(frame + 64)
            else:
                stack = variables + 8 * memory.unpack("i", code + layout.code_locals)[0]
            (slots,) = memory.unpack("I", code + layout.code_stack_size)
            file, function = map(self._string, memory.unpack("qq", code + layout.code_file))
            objects = self._slots(stack, slots) + self._slots(variables, (stack - variables) // 8)
        except OSError:
            return None
        # From 3.12 a frame of this name stands for each call from C.
        return None if file == "<shim>" else LiveFrame(frame, code, file, function, objects)

    def _slots(self, address: int, count: int, most: int = _MOST_SLOTS) -> tuple[int, ...]:
        words = self.memory.unpack(f"{max(0, min(count, most))}q", address)
        # Python 3.14 marks borrowed references in the lowest bit.
        return tuple(word & ~1 for word in words)

    def _string(self, address: int) -> str:
        length, _, state = self.memory.unpack("qqI", address + 16)
        width, is_ascii = state >> 2 & 7, state >> 6 & 1
        if width not in (1, 2, 4) or length > 4096:
            raise OSError(f"no string at {address:#x}")
        header = self._layout.ascii_data
        if not is_ascii:
            header += 24 if self.version < (3, 12) else 16
        data = self.memory.read(address + header, length * width)
        return data.decode({1: "latin-1", 2: "utf-16-le", 4: "utf-32-le"}[width], "replace")
