"""Finds where a dataset has noted its pid, to tell when it is in a new worker.

A restored worker must not pass for a new one, so such a place gets the new pid. The value alone is
no evidence, since a container's pids are as small as counters. The code must show it too.
"""

from __future__ import annotations

import dis
import functools
import os
from collections import defaultdict
from types import CodeType

from unstuck._inspect.bytecode import names_in, with_inner
from unstuck._inspect.walk import ObjectWalk, Reference

_SOURCES = frozenset({"getpid", "current_process"})


def is_noted_pid(name: object, value: object, walk: ObjectWalk) -> bool:
    """Whether the variable or attribute of this name holds this process's pid."""
    return type(value) is int and value == os.getpid() and name in _pid_names(tuple(walk.codes))


def holds_pid(ref: Reference, walk: ObjectWalk) -> bool:
    return is_noted_pid(ref.path.rpartition(".")[2], ref.value, walk)


def is_pid_in_container(ref: Reference, walk: ObjectWalk) -> bool:
    """Whether it is a key or a member that is the pid, which a restore does not renew."""
    if ref.role != "element" or ref.owner is None:
        return False
    key = ref.key if type(ref.holder) is not list else None
    return any(holds_pid(ref.owner._replace(value=each), walk) for each in (key, ref.value))


@functools.lru_cache(maxsize=16)
def _pid_names(codes: tuple[CodeType, ...]) -> frozenset[str]:
    """The names that the pid may reach: directly, out of a function, or into one."""
    helpers = {code.co_name for code in codes if _SOURCES.intersection(names_in(code))}
    direct = {name for code in codes for name in _names_beside(_SOURCES, code)}
    returned = (_names_beside(_SOURCES | helpers, code) for code in codes)
    passed = (names_in(code) for code in codes if code.co_name in direct)
    return frozenset().union(*returned, *passed)


def _names_beside(sources: frozenset[str], code: CodeType) -> set[str]:
    """The names and strings on each line that has a source, or a variable set on such a line."""
    if sources.isdisjoint(names_in(code)):
        return set()
    words, variables = defaultdict[object, set[str]](set), defaultdict[object, set[str]](set)
    for inner in with_inner(code):
        lines = {at: line for start, end, line in inner.co_lines() for at in range(start, end)}
        for step in dis.get_instructions(inner):
            values = step.argval if type(step.argval) is tuple else (step.argval,)
            names, line = [value for value in values if type(value) is str], lines.get(step.offset)
            words[line].update(names)
            if step.opname.startswith(("STORE_FAST", "STORE_DEREF")):
                # Python 3.13 joins two steps in one, and the second may be a load.
                variables[line].update(names[:1] if "LOAD" in step.opname else names)
    carriers = sources.union(*(variables[line] for line in words if words[line] & sources))
    return {name for names in words.values() if names & carriers for name in names}
