"""Finds the interpreter of a process that runs the same Python as this one, without py-spy.

Yama, Ubuntu's default ptrace policy, lets a process read only its descendants. We may therefore
read our workers, but py-spy, which is their sibling, may not.
"""

from __future__ import annotations

import contextlib
import ctypes
import operator
import sys
import sysconfig

from unstuck._diagnose.collect.cpython import LAYOUTS, Interpreter
from unstuck._diagnose.collect.native import regions
from unstuck._diagnose.collect.remote_memory import Memory

_VERSION = sys.version_info[:2]
_RUNTIME_WORDS = 512  # The pointer to the main interpreter lies within these.


def find(pid: int) -> Interpreter | None:
    """None if it runs another interpreter, or cannot be read."""
    free_threaded = sysconfig.get_config_var("Py_GIL_DISABLED")  # Windows has no sys.abiflags.
    plain_cpython = sys.implementation.name == "cpython" and not free_threaded
    if not plain_cpython or _VERSION not in LAYOUTS or sys.maxsize < 2**32:
        return None
    with contextlib.suppress(OSError, ValueError, AttributeError), Memory(pid) as memory:
        return Interpreter(_VERSION, _find_interpreter(pid, memory))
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
    ours, theirs = regions("self"), regions(pid)
    file = next((each.file for each in ours if each.start <= id(type) < each.end), None)
    here, there = (min(each.start for each in maps if each.file == file) for maps in (ours, theirs))
    return there - here
