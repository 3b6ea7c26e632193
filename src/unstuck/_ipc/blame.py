"""Finds which part of an object will not pickle."""

from __future__ import annotations

import contextlib
import functools
import pickle
import types
from collections.abc import Iterator
from typing import Any

from unstuck._ipc.packer import Packer, Peer
from unstuck._ipc.payload import is_handle_type
from unstuck._os import inheritance
from unstuck.errors import TransferError

# What pickle raises of its own. Any other error is the user's, and keeps its type.
REFUSALS = (pickle.PicklingError, TypeError, AttributeError)
_DEEPEST = 12


class Probe(Packer):
    """Passes over handles, which pickling would hand out for real."""

    def reduce_other(self, thing: Any) -> Any:
        return (int, ()) if is_handle_type(type(thing)) else NotImplemented


def _pickles(thing: object) -> bool:
    try:
        with inheritance.sending([], None):
            Probe(Peer(), copy_tensors=True).pack(thing)
    except Exception:
        return False
    return True


def _members(thing: Any) -> Iterator[tuple[str, object]]:
    """A key is the user's data, so its place stands for it."""
    if isinstance(thing, dict):
        yield from ((f"[<key {place}>]", value) for place, value in enumerate(thing.values()))
    elif isinstance(thing, (list, tuple)):
        yield from ((f"[{place}]", value) for place, value in enumerate(thing))
    elif isinstance(thing, types.MethodType):
        yield ".__self__", thing.__self__
    elif isinstance(thing, functools.partial):
        yield from ((f".{name}", getattr(thing, name)) for name in ("func", "args", "keywords"))
    elif isinstance(thing, types.FunctionType):
        for name, cell in zip(thing.__code__.co_freevars, thing.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):
                yield f" -> {name}", cell.cell_contents
    for place, (name, value) in enumerate(list(getattr(thing, "__dict__", {}).items())):
        if not (isinstance(name, str) and name.isidentifier()):
            yield f".<attribute {place}>", value
        elif not name.startswith("__"):
            yield f".{name}", value


def culprit(thing: object, name: str) -> str:
    """The path from `name` to the innermost part that pickle refuses."""
    seen = {id(thing)}
    for _ in range(_DEEPEST):
        members = ((step, part) for step, part in _members(thing) if id(part) not in seen)
        step, thing = next((pair for pair in members if not _pickles(pair[1])), ("", None))
        if not step:
            break
        name += step
        seen.add(id(thing))
    return name.lstrip(".")


def refusal(error: BaseException, thing: object, name: str) -> TransferError:
    path = culprit(thing, name) or "the work"
    return TransferError(
        f"{path} cannot be pickled to reach another process: {error}\n"
        "  help: keep plain data there. Make locks, files and connections in the process that "
        "uses them, or leave them out in __getstate__"
    )


@contextlib.contextmanager
def explaining(thing: object, name: str) -> Iterator[None]:
    try:
        yield
    except TransferError:
        raise
    except REFUSALS as error:
        raise refusal(error, thing, name) from error
