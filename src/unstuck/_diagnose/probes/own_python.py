"""Reads the stacks of a process that runs the same interpreter as this one, without py-spy.

Yama, Ubuntu's default ptrace policy, lets a process read only its descendants. We may therefore
read our workers, but py-spy, which is their sibling, may not.
"""

from __future__ import annotations

import contextlib
import ctypes
import operator
import sys
import sysconfig
import types
from collections.abc import Sequence

from unstuck._core.frames import Frame, Stack
from unstuck._diagnose.probes.cpython import (
    LAYOUTS,
    Dump,
    Heap,
    Interpreter,
    LiveFrame,
    system_thread_id,
)
from unstuck._diagnose.probes.remote_memory import Memory
from unstuck._os import cgroups
from unstuck._os.stacks import own_frames

_VERSION = sys.version_info[:2]
_RUNTIME_WORDS = 512  # The pointer to the main interpreter lies within these.
_BYTES_DATA = 32
# The first two offsets are in a code object, and the third is in a frame.
_FIRST_LINE = {(3, 10): 40, (3, 11): 72}.get(_VERSION, 68)
_LINE_TABLE = 120 if _VERSION == (3, 10) else 136
_INSTRUCTION = 96 if _VERSION == (3, 10) else 56


def dump(pid: int, threads: Sequence[int]) -> Dump | None:
    """None if it runs another interpreter, or cannot be read."""
    free_threaded = sysconfig.get_config_var("Py_GIL_DISABLED")  # Windows has no sys.abiflags.
    plain_cpython = sys.implementation.name == "cpython" and not free_threaded
    if not plain_cpython or _VERSION not in LAYOUTS or sys.maxsize < 2**32:
        return None
    with contextlib.suppress(OSError, ValueError, AttributeError), Memory(pid) as memory:
        heap = Heap(memory, _VERSION)
        interpreter = Interpreter(_VERSION, _find_interpreter(pid, memory))
        oldest_first = list(heap.threads(interpreter.address))[::-1]
        stacks = tuple(
            Stack(
                own_frames(_placed(heap, frame) for frame in reversed(frames)),
                name=f"{ident:#x}" if index else "MainThread",
                ident=ident,
                thread=system_thread_id(pid, ident, threads, main=not index),
                main=not index,
            )
            for index, (ident, frames) in enumerate(oldest_first)
        )
        return Dump(stacks, interpreter) if stacks else None
    return None


def _find_interpreter(pid: int, memory: Memory) -> int:
    """Find the interpreter through `_PyRuntime`, which is at our address plus the load offset."""
    version, main = (
        ctypes.PYFUNCTYPE(ctypes.c_void_p)((name, ctypes.pythonapi))()
        for name in ("Py_GetVersion", "PyInterpreterState_Main")
    )
    runtime = (ctypes.c_uint64 * _RUNTIME_WORDS).in_dll(ctypes.pythonapi, "_PyRuntime")
    # Windows loads a DLL at the same address in every process.
    shift = _load_shift(pid) if sys.platform == "linux" else 0
    build = ctypes.string_at(version)
    if memory.read(version + shift, len(build)) != build:
        raise ValueError("another build of Python")
    # Stop at the first match, since the words after the structure may not be mapped.
    return memory.word(ctypes.addressof(runtime) + shift + 8 * operator.indexOf(runtime, main))


def _load_shift(pid: int) -> int:
    ours, theirs = _mappings("self"), _mappings(pid)
    inside_python = id(type)
    file = next((file for start, end, file in ours if start <= inside_python < end), None)
    here, there = (min(start for start, _, f in maps if f == file) for maps in (ours, theirs))
    return there - here


def _mappings(pid: int | str) -> list[tuple[int, int, str]]:
    found = []
    for line in cgroups.read(cgroups.PROC / str(pid) / "maps").splitlines():
        span, *_, file = line.split(maxsplit=5)
        start, end = span.split("-")
        found.append((int(start, 16), int(end, 16), file))
    return found


def _placed(heap: Heap, frame: LiveFrame) -> Frame:
    try:
        return Frame(frame.file, _line(heap, frame), frame.function)
    except (OSError, ValueError):  # The call has returned in the meantime.
        return Frame(frame.file, 0, frame.function)


def _line(heap: Heap, frame: LiveFrame) -> int:
    memory = heap.memory
    if _VERSION == (3, 10):
        offset = 2 * memory.unpack("i", frame.address + _INSTRUCTION)[0]
    else:
        offset = memory.word(frame.address + _INSTRUCTION) - frame.code
        offset -= types.CodeType.__basicsize__
    (first,) = memory.unpack("i", frame.code + _FIRST_LINE)
    table = memory.word(frame.code + _LINE_TABLE)
    if memory.c_string(memory.word(memory.word(table + 8) + 24), 8) != "bytes":
        raise ValueError("no line table")
    data = memory.read(table + _BYTES_DATA, min(memory.word(table + 16), 1 << 22))
    # The table's format changes with each version, but this interpreter is the same version and can
    # decode it.
    spans = _line.__code__.replace(co_firstlineno=first, co_linetable=data).co_lines()
    return next((line for start, end, line in spans if start <= offset < end and line), first)
