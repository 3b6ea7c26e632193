"""Finds where a dataset has noted its pid, to tell when it is in a new worker.

A restored worker must not pass for a new one. So a variable that holds the pid, and that the code
compares with the pid, gets the new one. If the code asks for the pid and it is found anywhere else,
the state cannot be saved: in a container, where pids are small, it may as well be a count.
"""

from __future__ import annotations

import dis
import functools
import multiprocessing
import os
import re
from collections.abc import Iterable, Iterator
from types import CodeType

from unstuck._inspect.bytecode import names_in, with_inner
from unstuck._inspect.walk import SMALL_CONTAINER, ObjectWalk, Reference

_SOURCES = frozenset({"getpid", "current_process", "Process"})
_ENDS = ("STORE_", "POP_", "JUMP_", "RETURN_", "COMPARE_OP", "CONTAINS_OP", "IS_OP")


def is_guard(name: object, value: object, walk: ObjectWalk) -> bool:
    """Whether the variable or attribute of this name holds the pid, to be compared with it."""
    return _is_pid(value) and name in _compared(tuple(walk.codes), _sources(walk))


def holds_guard(ref: Reference, walk: ObjectWalk) -> bool:
    return is_guard(ref.path.rpartition(".")[2], ref.value, walk)


def stray_pids(references: Iterable[Reference], walk: ObjectWalk) -> list[Reference]:
    """The places that may hold the pid in a way that a restore would not renew."""
    if not _sources(walk):
        return []
    return [r for r in references if any(map(_shows_pid, _parts(r))) and not holds_guard(r, walk)]


def _parts(ref: Reference) -> Iterator[object]:
    """Its value, and what has no place of its own in a walk."""
    yield ref.value
    if ref.role == "element" and type(ref.holder) is not list and ref.holder is not None:
        yield ref.key
    if type(ref.value) in (set, frozenset) and len(ref.value) <= SMALL_CONTAINER:
        yield from list(ref.value)


def _shows_pid(value: object) -> bool:
    if type(value) is str:
        # A worker's name stands for it as its pid does.
        is_name = value == multiprocessing.current_process().name != "MainProcess"
        return is_name or str(os.getpid()) in re.findall(r"\d+", value)
    return _is_pid(value)


def _is_pid(value: object) -> bool:
    return type(value) is int and value == os.getpid()


def _sources(walk: ObjectWalk) -> frozenset[str]:
    """The names by which its code asks for the pid."""
    functions = id(os.getpid), id(multiprocessing.current_process)
    aliases = {ref.key for ref in walk.references if id(ref.value) in functions}
    return (_SOURCES | aliases) & walk.names


@functools.lru_cache(maxsize=16)
def _compared(codes: tuple[CodeType, ...], sources: frozenset[str]) -> frozenset[str]:
    """The names and strings in each test for equality with a source, or with what one gave."""
    sources |= {code.co_name for code in codes if sources.intersection(names_in(code))}
    found = set[str]()
    for code in with_inner(*codes):
        carriers = set(sources)
        for names, end in _expressions(code):
            if end.opname == "STORE_FAST" and names & carriers:
                carriers.add(end.argval)
            elif end.opname == "COMPARE_OP" and end.argval in ("==", "!=") and names & carriers:
                found |= names
    return frozenset(found)


def _expressions(code: CodeType) -> Iterator[tuple[set[str], dis.Instruction]]:
    """The names and strings that each one loads, and the step that uses its value."""
    names = set[str]()
    for step in dis.get_instructions(code):
        if step.opname.startswith(_ENDS):
            yield names, step
            names = set()
        elif step.opname.startswith("LOAD_"):  # Since Python 3.13, one step may load two.
            values = step.argval if type(step.argval) is tuple else (step.argval,)
            names.update(value for value in values if type(value) is str)
