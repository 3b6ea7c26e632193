"""Walks the frames of another CPython process (64-bit, 3.7 to 3.15) through its memory.

The process keeps running, so any pointer may be stale by the time it is followed. A reading can
therefore fail or be wrong, and `rules.position` believes only what many readings agree on.
"""

from __future__ import annotations

import contextlib
import struct
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from unstuck._core.frames import Frame, Stack
from unstuck._diagnose.probes.remote_memory import Memory
from unstuck._os.stacks import starts_a_child

_MOST_THREADS = 256
_MOST_FRAMES = 400
_MOST_SLOTS = 96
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
    thread_exception: int
    frame_globals: int
    code_names: int
    code_variables: int  # Before 3.11, the names of free and cell variables follow.
    type_keys: int = 0  # the attribute names that a class's instances share, from 3.11 on
    code_first_line: int = 68
    code_bytes: int = 0  # From 3.11 on, the instructions are part of the code object.
    tuple_items: int = 24
    code_locals: int | None = None  # From 3.11 on, the value stack follows the locals.
    ascii_data: int = 48


_3_7 = Layout(176, (24,), 24, 32, 360, 28, 96, 16, 144, 48, 56, 64, code_first_line=36)
_3_8 = Layout(176, (24,), 24, 32, 360, 32, 104, 16, 144, 48, 64, 72, code_first_line=40)
_3_11 = Layout(152, (56, 8), 48, 32, 72, 68, 112, 80, 120, 8, 32, 96, 872, 72, 184, code_locals=76)
_3_12 = Layout(136, (56, 0), 8, 0, 72, 64, 112, 72, 104, 24, 32, 96, 880, 68, 192, 24, 72, 40)
_3_13 = replace(_3_12, thread_ident=152, thread_frame=(72,), thread_exception=120, code_bytes=200)
_3_14 = replace(_3_13, frame_locals=80, code_bytes=208, tuple_items=32)
LAYOUTS = {
    (3, 7): _3_7,
    (3, 8): _3_8,
    (3, 9): _3_8,
    (3, 10): replace(_3_8, frame_locals=352),
    (3, 11): _3_11,
    (3, 12): _3_12,
    (3, 13): _3_13,
    (3, 14): _3_14,
    (3, 15): replace(_3_14, thread_ident=176, thread_exception=144, type_keys=888),
}


@dataclass(frozen=True)
class Interpreter:
    version: tuple[int, int]
    address: int  # of its PyInterpreterState


@dataclass(frozen=True)
class Dump:
    stacks: tuple[Stack, ...]
    interpreter: Interpreter | None


@dataclass(frozen=True, eq=False)
class LiveFrame:
    address: int
    code: int
    file: str
    function: str
    stack: tuple[int, ...]  # where `for` keeps its iterator; slots past the top hold old values
    variables: tuple[int, ...]

    @property
    def objects(self) -> tuple[int, ...]:
        return self.stack + self.variables


@dataclass(frozen=True)
class LiveThread:
    address: int  # of its PyThreadState
    ident: int
    frames: list[LiveFrame]  # outermost first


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


def _lines_down(table: bytes, instruction: int, is_3_10: bool) -> int:
    """Before 3.11, the line table is pairs of a step in bytes and a step in lines."""
    offset = lines = 0
    for length, step in struct.iter_unpack("Bb", table):
        # In 3.10 a pair's line is that of its own bytes, and before that of the bytes after them.
        if offset > 2 * instruction if is_3_10 else offset + length > instruction:
            break
        offset += length
        lines += 0 if is_3_10 and step == -128 else step
    return lines


class Heap:
    """Decodes the objects of another process. Make a new one for each reading."""

    def __init__(self, memory: Memory, version: tuple[int, int]) -> None:
        self.memory = memory
        self.version = version
        self.layout = LAYOUTS[version]
        self._type_names: dict[int, str] = {}

    def threads(self, interpreter: int) -> Iterator[LiveThread]:
        """The newest first."""
        state = self._first_thread(interpreter)
        for _ in range(_MOST_THREADS):
            if not state:
                return
            (ident,) = self.memory.unpack("L", state + self.layout.thread_ident)
            with contextlib.suppress(OSError):
                yield LiveThread(state, ident, self._frames(state))
            state = self.memory.word(state + 8)

    def generator_frame(self, generator: int) -> LiveFrame | None:
        frame = generator + self.layout.generator_frame
        return self._frame(frame if self.layout.code_locals else self.memory.word(frame))

    def place(self, frame: LiveFrame) -> Frame:
        """The line is 0 if it cannot be told."""
        try:
            return Frame(frame.file, self._line(frame), frame.function)
        except (OSError, ValueError):  # The call has returned in the meantime.
            return Frame(frame.file, 0, frame.function)

    def type_name(self, address: int) -> str:
        """The name of the object's type, or "" if no live object seems to be at the address."""
        try:
            references, kind = self.memory.unpack("qq", address)
            # A freed object keeps its type, but its count becomes 0 or a free-list pointer.
            # The top bits of an immortal object's count hold flags.
            return self.name_of_type(kind) if 0 < references % (1 << 48) < 1 << 33 else ""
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
        for offset in self.layout.thread_frame:
            frame = self.memory.word(frame + offset)
        # Collect all the addresses before decoding any, since inner frames end in microseconds.
        chain: list[int] = []
        while frame and len(chain) < _MOST_FRAMES:
            chain.append(frame)
            frame = self.memory.word(frame + self.layout.frame_back)
        frames = []
        for found in filter(None, map(self._frame, chain)):
            frames.append(found)
            if starts_a_child(found.file, found.function):
                break  # The remaining frames were inherited through fork.
        return frames[::-1]

    def _frame(self, frame: int) -> LiveFrame | None:
        memory, layout = self.memory, self.layout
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
            file, function = map(self.string, memory.unpack("qq", code + layout.code_file))
            objects = self.slots(stack, slots), self.slots(variables, (stack - variables) // 8)
        except OSError:
            return None
        # From 3.12 a frame of this name stands for each call from C.
        return None if file == "<shim>" else LiveFrame(frame, code, file, function, *objects)

    def _line(self, frame: LiveFrame) -> int:
        memory, layout = self.memory, self.layout
        (first,) = memory.unpack("i", frame.code + layout.code_first_line)
        table = memory.word(frame.code + layout.code_file + (24 if layout.code_bytes else 16))
        if self.type_name(table) != "bytes":
            raise ValueError("no line table")
        data = memory.read(table + 32, min(memory.word(table + 16), 1 << 22))
        if self.version < (3, 11):
            (last,) = memory.unpack("i", frame.address + (96 if self.version == (3, 10) else 104))
            return first + _lines_down(data, last, self.version == (3, 10))
        # The later format is more intricate, so leave it to this interpreter, if that knows it.
        if sys.version_info < (3, 11):
            return 0
        offset = memory.word(frame.address + 56) - frame.code - layout.code_bytes
        code = system_thread_id.__code__.replace(co_firstlineno=first, co_linetable=data)
        spans = code.co_lines()
        return next((line for start, end, line in spans if start <= offset < end and line), first)

    def slots(self, address: int, count: int, most: int = _MOST_SLOTS) -> tuple[int, ...]:
        words = self.memory.unpack(f"{max(0, min(count, most))}q", address)
        # Python 3.14 marks borrowed references in the lowest bit.
        return tuple(word & ~1 for word in words)

    def string(self, address: int) -> str:
        length, _, state = self.memory.unpack("qqI", address + 16)
        width, is_ascii = state >> 2 & 7, state >> 6 & 1
        if width not in (1, 2, 4) or length > 4096:
            raise OSError(f"no string at {address:#x}")
        header = self.layout.ascii_data
        if not is_ascii:
            header += 24 if self.version < (3, 12) else 16
        data = self.memory.read(address + header, length * width)
        return data.decode({1: "latin-1", 2: "utf-16-le", 4: "utf-32-le"}[width], "replace")
