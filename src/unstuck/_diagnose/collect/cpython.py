"""Walks the frames of another CPython process (64-bit, 3.7 to 3.15) through its memory.

The process keeps running, so any pointer may be stale by the time it is followed. A reading can
therefore fail or be wrong, and `judge.progress` believes only what many readings agree on.
"""

from __future__ import annotations

import contextlib
import functools
import re
import struct
import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from unstuck._core.frames import Frame
from unstuck._diagnose.collect.remote_memory import Memory
from unstuck._os.stacks import starts_a_child

_MOST_THREADS = 1 << 15
_MOST_FRAMES = 400
_MOST_SLOTS = 96
_MOST_CODES = 4096
_MOST_REREADS = 2
_GENERATOR = 0x220  # plain or asynchronous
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


@dataclass(frozen=True, eq=False)
class LiveFrame:
    address: int
    code: int
    place: Frame
    first_line: int
    is_generator: bool
    stack: tuple[int, ...]  # where `for` keeps its iterator; slots past the top hold old values
    variables: tuple[int, ...]

    @property
    def start(self) -> Frame:
        """Where its function is defined."""
        return Frame(self.place.file, self.first_line, self.place.function)

    @functools.cached_property
    def objects(self) -> tuple[int, ...]:
        return self.stack + self.variables


@dataclass(frozen=True)
class LiveThread:
    address: int  # of its PyThreadState
    ident: int
    frames: list[LiveFrame]  # outermost first


def system_thread_id(memory: Memory, ident: int, ids: Collection[int], is_main: bool) -> int | None:
    """Which of the system's threads, the main one first, has this threading.get_ident()."""
    if sys.platform == "win32":
        return ident
    main = next(iter(ids), None)
    if is_main:
        return main
    # The ident is a pthread_t, which points to a record with the id in it.
    with contextlib.suppress(OSError):
        return next((x for x in memory.unpack("256i", ident) if x in ids and x != main), None)
    return None


def _lines_down_from_3_11(table: bytes, instruction: int) -> int:
    """Each entry starts with its form and length. Some forms go on with a signed step in lines."""
    offset = lines = 0
    for head, *rest in re.findall(rb"[\x80-\xff][\x00-\x7f]*", table):
        form = head >> 3 & 15
        if form in (13, 14):
            digits = next((i + 1 for i, byte in enumerate(rest) if byte < 64), 0)
            step = sum((byte & 63) << 6 * i for i, byte in enumerate(rest[:digits]))
            lines += -(step >> 1) if step & 1 else step >> 1
        elif form in (11, 12):
            lines += form - 10
        if (offset := offset + (head & 7) + 1) > instruction:
            break
    return lines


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

    def __init__(
        self, memory: Memory, version: tuple[int, int], earlier: Heap | None = None
    ) -> None:
        """What does not change is taken over from an `earlier` reading."""
        self.memory = memory
        self.version = version
        self.layout = LAYOUTS[version]
        self._keys: dict[int, str] = {}
        is_kept = earlier is not None and len(earlier._places) + len(earlier.kinds) < _MOST_CODES
        self._places: dict[object, Frame] = earlier._places if earlier and is_kept else {}
        # What is known of classes and of code objects.
        self.kinds: dict[object, Any] = earlier.kinds if earlier and is_kept else {}
        # The code of each thread's outermost frame, in the last reading and in this one.
        self._earlier_roots: dict[int, int] = earlier._roots if earlier else {}
        self._roots: dict[int, int] = {}
        self._type_names: dict[int, str] = {}
        self.cells: Mapping[str, str] = {}  # our name for each file that is a notebook's cell

    def threads(self, interpreter: int, unread: Collection[int] = ()) -> list[LiveThread]:
        """The main one first. Those whose idents are in `unread` get no frames."""
        found: dict[int, LiveThread] = {}
        state = self._first_thread(interpreter)
        while state and state not in found and len(found) < _MOST_THREADS:
            (ident,) = self.memory.unpack("L", state + self.layout.thread_ident)
            found[state] = LiveThread(state, ident, [])
            state = self.memory.word(state + 8)
        threads = list(found.values())[::-1]
        for thread in threads:
            # A thread that runs may free a frame as we follow it. It is still there, and may be the
            # main one, whose record would be lost.
            with contextlib.suppress(OSError):
                thread.frames.extend(() if thread.ident in unread else self._stack(thread.address))
        return threads

    def has_ended(self, generator: int) -> bool:
        frame = generator + self.layout.generator_frame
        if not self.layout.code_locals:
            return not self.memory.word(frame)
        return self.memory.unpack("b", frame - 5)[0] >= (4 if self.version < (3, 15) else 5)

    def generator_frame(self, generator: int) -> LiveFrame | None:
        frame = generator + self.layout.generator_frame
        found = self.frame(frame if self.layout.code_locals else self.memory.word(frame))
        if found is None or (depth := self._depth(found)) is None:
            return found
        return replace(found, stack=found.stack[:depth])

    def _depth(self, frame: LiveFrame) -> int | None:
        """How much of its stack is in use. Only a frame that is suspended says."""
        memory, start = self.memory, frame.address + self.layout.frame_locals
        if self.version == (3, 10):
            (depth,) = memory.unpack("i", frame.address + 80)
        elif self.version < (3, 10):
            depth = (memory.word(frame.address + 72) - memory.word(frame.address + 64)) // 8
        else:
            top = (
                (memory.word(frame.address + 64) - start) // 8
                if self.version >= (3, 14)
                else memory.unpack("i", frame.address + 64)[0]
            )
            depth = top - memory.unpack("i", frame.code + (self.layout.code_locals or 0))[0]
        return depth if 0 < depth <= len(frame.stack) else None

    def definition(self, code: int) -> Frame:
        """The file, first line and name of a code object."""
        return self._as_a_cell(self._definition(code))

    def _as_a_cell(self, place: Frame) -> Frame:
        if place.file not in self.cells:
            return place
        # Colab and some releases of IPython have their own name for a cell's top level.
        function = "<module>" if place.function.startswith("<cell line") else place.function
        return Frame(self.cells[place.file], place.line, function)

    def _definition(self, code: int) -> Frame:
        file, function = map(self.string, self.memory.unpack("qq", code + self.layout.code_file))
        (line,) = self.memory.unpack("i", code + self.layout.code_first_line)
        return Frame(file, line, function)

    def type_name(self, address: int) -> str:
        """The name of the object's type, or "" if no live object seems to be at the address."""
        if not address:
            return ""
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

    def _stack(self, state: int) -> list[LiveFrame]:
        """Reads a thread's frames, and again if they do not lead back to where they did before.

        A frame that yields or returns while we follow it loses its caller.
        """
        frames, root = self._frames(state), self._earlier_roots.get(state)
        for _ in range(_MOST_REREADS):
            if root and frames and frames[0].code != root:
                self.memory.forget()
                frames = self._frames(state)
        self._roots[state] = frames[0].code if frames else root or 0
        return frames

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
        for found in filter(None, map(self.frame, chain)):
            frames.append(found)
            if starts_a_child(found.place.file, found.place.function):
                break  # The remaining frames were inherited through fork.
        return frames[::-1]

    def frame(self, frame: int) -> LiveFrame | None:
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
            objects = self.slots(stack, slots), self.slots(variables, (stack - variables) // 8)
            (first,) = memory.unpack("i", code + layout.code_first_line)
            # The flags are next to the stack's size, and from 3.11 on ahead of the counts.
            at = 48 if layout.code_bytes else layout.code_stack_size + 4
            is_generator = bool(memory.unpack("i", code + at)[0] & _GENERATOR)
            place = self._place(frame, code)
        except OSError:
            return None
        # From 3.12 a frame of this name stands for each call from C.
        is_shim = place.file == "<shim>"
        return None if is_shim else LiveFrame(frame, code, place, first, is_generator, *objects)

    def _place(self, frame: int, code: int) -> Frame:
        memory, layout, is_3_10 = self.memory, self.layout, self.version == (3, 10)
        table = memory.word(code + layout.code_file + (24 if layout.code_bytes else 16))
        if layout.code_bytes:
            instruction = (memory.word(frame + 56) - code - layout.code_bytes) // 2
        else:
            (instruction,) = memory.unpack("i", frame + (96 if is_3_10 else 104))
        key = code, table, memory.read(code + layout.code_file, 16), instruction
        if key not in self._places:
            start = self._definition(code)
            if self.type_name(table) != "bytes":
                raise OSError("no line table")
            data = memory.read(table + 32, min(memory.word(table + 16), 1 << 22))
            if layout.code_bytes:
                down = _lines_down_from_3_11(data, instruction)
            else:
                down = _lines_down(data[: len(data) & ~1], instruction, is_3_10)
            self._places[key] = replace(start, line=start.line + down)
        return self._as_a_cell(self._places[key])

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
