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
from collections.abc import Sequence

from unstuck._core.frames import Stack
from unstuck._diagnose.probes.cpython import (
    LAYOUTS,
    Dump,
    Heap,
    Interpreter,
    system_thread_id,
)
from unstuck._diagnose.probes.remote_memory import Memory
from unstuck._os import cgroups
from unstuck._os.stacks import own_frames

_VERSION = sys.version_info[:2]
_RUNTIME_WORDS = 512  # The pointer to the main interpreter lies within these.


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
                own_frames(map(heap.place, reversed(live.frames))),
                name=f"{live.ident:#x}" if index else "MainThread",
                ident=live.ident,
                thread=system_thread_id(pid, live.ident, threads, main=not index),
                main=not index,
            )
            for index, live in enumerate(oldest_first)
        )
        stacks = tuple(stack for stack in stacks if not stack.is_sampler())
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
