"""Lets several lanes share one process, and still behave as if each had its own.

Each gets a copy of the dataset and of the user's globals, closures and class attributes that the
dataset's code can reach. Those and the random streams are swapped when another lane takes its turn.
Large containers and arrays are copied only if the code could write to them, or is seen to.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import io
import mmap
import os
import re
import sys
import threading
import types
from collections.abc import Collection
from typing import Any, NoReturn

import torch

from unstuck._inspect import generators, kinds
from unstuck._inspect.fingerprint import is_readable, is_shared, size_of
from unstuck._inspect.walk import TOO_LARGE, ObjectWalk, Reference, family, is_scalar, is_users
from unstuck._ipc.packer import CACHED_FUNCTION
from unstuck._loader import messages, private
from unstuck._loader.config import LaneConfig, users_parts
from unstuck._loader.worker.shared_data import ARGUMENT, SharedData, written_names
from unstuck._os import devices
from unstuck._os.stacks import origin
from unstuck._report.output import paragraph
from unstuck.errors import NotRepeatable

_REFERENCES = 10_000
_COPIED_AT_ONCE = 2 << 20  # bytes of arrays, for each lane
_LARGEST_COPIED = 64 << 20
_CODE = (types.FunctionType, types.ModuleType, type, staticmethod, classmethod, property)
_IMMUTABLE_PACKAGES = ("pyarrow", "polars")
_ABSENT = object()
_MODE_SETTERS: tuple[Any, ...] = (os.chdir, torch.set_grad_enabled, torch.set_default_dtype)


class LaneSwitcher:
    """`written` holds the paths of the large parts that lanes have been seen to write to."""

    def __init__(self, config: LaneConfig, lanes: list[int], written: Collection[str]) -> None:
        self._walk = walk = ObjectWalk(users_parts(config), _REFERENCES, rows=_REFERENCES)
        for ref in walk.references:
            if reason := _why_inseparable(ref):
                _refuse(f"{ref.path} {reason}")
        shared = [ref for ref in walk.references if ref.role == "shared"]
        own = [ref for ref in shared if _is_data(ref.value)]
        self._references = [Reference(ref.path, None, ref.holder, ref.key) for ref in own]
        holders = {
            id(p.holder): p.holder for p in shared if issubclass(type(p.holder), (dict, type))
        }
        self._holders = [(holder, set(_names(holder))) for holder in holders.values()]
        large = self._large_parts()
        for ref in large:
            if ref.path in written and size_of(ref.value) > _LARGEST_COPIED:
                _refuse(f"they write to {ref.path}, which is too large to copy for each")
        # These may be pinned or lie on a device, so they are never copied.
        unread = [ref for ref in walk.of_family("tensor") if _may_be_a_devices(ref.value)]
        names = written_names(walk) if large or unread else set()
        for ref in unread:
            if not names.isdisjoint(re.findall(r"\w+", ref.path)[-1:]):
                _refuse(f"they write to {ref.path}, a tensor that may be pinned or on a GPU")

        def is_copied(ref: Reference) -> bool:
            is_named = not names.isdisjoint(re.findall(r"\w+", ref.path))
            is_suspect = is_named or (ARGUMENT in names and _is_modest(ref.value))
            is_wanted = is_suspect or ref.path in written
            return is_wanted and size_of(ref.value) <= _LARGEST_COPIED * (4 if is_named else 1)

        self._uncopied = [ref for ref in large if not is_copied(ref)]
        self.configs = {lanes[0]: config}
        self._values = {lanes[0]: [ref.value for ref in own]}
        for lane in lanes[1:]:
            own_parts, self._values[lane] = self._copy(
                (users_parts(config), self._values[lanes[0]])
            )
            self.configs[lane] = dataclasses.replace(config, **own_parts)
        self.shared_data = SharedData(self._uncopied)
        del self._walk, self._uncopied  # What a lane drops must be free to go.
        self._random: dict[int, dict[str, bytes]] = {}
        self._modes = dict.fromkeys(lanes, _modes())
        self._current = lanes[0]
        self._environments = {lane: dict(os.environ) for lane in lanes}
        self._own_variables: set[str] = set()  # those that some lane has set

    def _large_parts(self) -> list[Reference]:
        walk, room = self._walk, _COPIED_AT_ONCE
        generator_paths = [ref.path for ref in walk.generators()]
        large = [
            ref
            for ref in walk.sampled
            if not any(path.startswith(f"{ref.path}[") for path in generator_paths)
        ]
        insides = tuple(f"{ref.path}[" for ref in large)
        beyond = {id(ref.value) for ref, reason in walk.unseen if reason == TOO_LARGE}
        beyond -= {id(ref.value) for ref in walk.sampled}
        for ref in {id(p.value): p for p in reversed(walk.references)}.values():
            if is_scalar(ref.value) or ref.path.startswith(insides):
                continue
            if (
                (size := size_of(ref.value)) > room
                or _is_a_librarys_data(ref)
                or id(ref.value) in beyond
            ):
                large.append(ref)
            else:
                room -= size
        return large

    def _copy(self, things: Any) -> Any:
        """As a fork would: what cannot be copied stays shared, and __getstate__ has no say."""
        kept = [*generators.global_generators().values(), *(p.value for p in self._uncopied)]
        memo: dict[int, Any] = {id(thing): thing for thing in kept}
        shells = []
        # From Python 3.14, deepcopy returns a native method as it is, before it looks in the memo.
        atomic: Any = vars(copy).get("_atomic_types", set())
        vars(copy)["_atomic_types"] = atomic - {types.BuiltinMethodType}
        try:
            for ref in self._walk.references:
                thing = ref.value
                if is_scalar(thing) or id(thing) in memo:
                    continue
                if _is_plain_instance(thing):
                    memo[id(thing)] = object.__new__(type(thing))
                    shells.append(thing)
                elif not _can_copy(thing):
                    memo[id(thing)] = thing
            for ref in self._walk.references:
                _keep_link(ref.value, memo)
            for thing in shells:
                own = copy.deepcopy(kinds.attributes(thing), memo)
                kinds.attributes(memo[id(thing)]).update(own)
            return copy.deepcopy(things, memo)
        except Exception as error:
            _refuse(f"the dataset cannot be copied ({type(error).__name__})")
        finally:
            vars(copy)["_atomic_types"] = atomic

    def switch_to(self, lane: int, info: Any) -> None:
        if lane == self._current:
            return
        self._adopt_new_names()
        self._values[self._current] = [_get(ref) for ref in self._references]
        self._random[self._current] = generators.get_global_state()
        for ref, value, before in zip(
            self._references, self._values[lane], self._values[self._current], strict=True
        ):
            if value is not before:
                _put(ref, value)
        for name in self._own_variables:
            os.environ.pop(name, None)
            if name in self._environments[lane]:
                os.environ[name] = self._environments[lane][name]
        self._modes[self._current] = _modes()
        if self._modes[lane] != self._modes[self._current]:
            for set_mode, mode in zip(_MODE_SETTERS, self._modes[lane], strict=True):
                set_mode(mode)
        generators.set_global_state(self._random.get(lane, {}))
        private.set_worker_info(info)
        self._current = lane

    def _adopt_new_names(self) -> None:
        for holder, known in self._holders:
            if len(_names(holder)) != len(known):
                for name in _names(holder).keys() - known:
                    known.add(name)
                    self._references.append(Reference(name, None, holder, name, "shared"))
                    for values in self._values.values():
                        values.append(_ABSENT)

    def check_opened(self) -> None:
        """After a lane's set-up and first batch, where it opens things and sets variables."""
        changed = os.environ.items() ^ self._environments[self._current].items()
        self._own_variables |= {name for name, _ in changed}
        self._environments[self._current] = dict(os.environ)
        for ref in ObjectWalk(users_parts(self.configs[self._current])).references:
            if _is_lmdb(ref.value):
                _refuse(f"{ref.path} {_why_inseparable(ref)}")


def _modes() -> tuple[object, ...]:
    """A stream may leave these changed while it is suspended."""
    return os.getcwd(), torch.is_grad_enabled(), torch.get_default_dtype()


def _is_modest(thing: Any) -> bool:
    base = kinds.container_base(type(thing))
    return bool(base.__len__(thing) <= 50_000 if base else 0 < size_of(thing) <= 1 << 23)


def _keep_link(thing: Any, memo: dict[int, Any]) -> None:
    """deepcopy leaves a native method with its first owner, and parts a view from its array."""
    if id(thing) in memo and type(thing) is not types.BuiltinMethodType:
        return
    if type(thing) is types.BuiltinMethodType:
        if not issubclass(type(thing.__self__), (*_CODE, type(None))):
            memo[id(thing)] = getattr(copy.deepcopy(thing.__self__, memo), thing.__name__)
    elif family(type(thing)) == "array" and _is_plain_view(thing):
        offset, own = thing.ctypes.data - thing.base.ctypes.data, copy.deepcopy(thing.base, memo)
        memo[id(thing)] = type(thing)(thing.shape, thing.dtype, own, offset, thing.strides)
        memo[id(thing)].flags.writeable = thing.flags.writeable


def _is_plain_view(array: Any) -> bool:
    base = array.base
    is_exact = type(base) is type(array) is sys.modules["numpy"].ndarray
    is_plain = is_exact and base.flags.c_contiguous and not base.dtype.hasobject
    return bool(is_plain and base.nbytes <= min(_LARGEST_COPIED, 8 * array.nbytes + (1 << 16)))


def _refuse(reason: str) -> NoReturn:
    raise NotRepeatable(paragraph(messages.cannot_share(reason)))


def _is_lmdb(thing: object) -> bool:
    return kinds.name_of(type(thing)) == "Environment" and "begin" in kinds.members(type(thing))


def _may_be_a_devices(tensor: Any) -> bool:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return False
    return not tensor.is_cpu or (devices.was_started_before_fork() and not tensor.is_shared())


def _is_device_generator(thing: Any) -> bool:
    return type(thing) is torch.Generator and thing.device.type != "cpu"


def _why_inseparable(ref: Reference) -> str | None:
    thing, kind = ref.value, type(ref.value)
    if issubclass(kind, threading.Barrier) and family(kind):
        return "is a barrier"
    # After a fork no lane can draw from it, so it may stay shared.
    if _is_device_generator(thing) and not devices.was_started_before_fork():
        return "is a GPU's generator, which they would all share"
    if _is_lmdb(thing):
        return "is an open LMDB, of which a process can have only one"
    if kind is CACHED_FUNCTION:
        code = getattr(thing.__wrapped__, "__code__", None)
        is_own = code is not None and origin(code.co_filename) == "user"
        return "has an lru_cache, which they would all share" if is_own else None
    if ref.in_library or not _is_native_object(thing) or kind is mmap.mmap:
        return None
    if issubclass(kind, threading.local):
        return "is a threading.local, which they would all share"
    return None if _can_copy(thing) else f"is a {kinds.name_of(kind)}, which cannot be copied"


def _is_native_object(thing: object) -> bool:
    is_known = is_scalar(thing) or family(type(thing)) or issubclass(type(thing), _CODE)
    return not is_known and kinds.is_native(type(thing))


def _is_a_librarys_data(ref: Reference) -> bool:
    """Such as a DataFrame's columns or a tokenizer's model, whose size cannot be told."""
    package = kinds.package_of(type(ref.value))
    is_pythons = package in ("numpy", "torch") or package in sys.stdlib_module_names
    is_inside = ref.in_library or package in _IMMUTABLE_PACKAGES
    return is_inside and not is_pythons and _is_native_object(ref.value)


def _names(holder: Any) -> Any:
    return holder if type(holder) is dict else kinds.members(holder)


def _is_data(value: object) -> bool:
    kind = type(value)
    is_descriptor = any("__get__" in kinds.members(base) for base in kinds.ancestors(kind))
    return not issubclass(kind, _CODE) and not is_descriptor


def _is_plain_instance(thing: object) -> bool:
    """A library's object with no attributes may be a marker that the library knows by identity."""
    kind: Any = type(thing)
    is_plain = kind.__new__ is object.__new__ and not (family(kind) or kinds.slots(kind))
    is_visible = not (kinds.is_native(kind) or kinds.hides_its_attributes(kind))
    has_state = bool(kinds.attributes(thing)) or (is_users(kind) and kind.__dictoffset__ != 0)
    return is_plain and is_visible and has_state


def _can_copy(thing: Any) -> bool:
    kind, sort = type(thing), family(type(thing))
    if kind is io.BytesIO or kind is io.StringIO:
        return not thing.closed
    if _is_device_generator(thing):
        return False
    if sort in ("array", "tensor"):
        return is_readable(thing) and not is_shared(thing) and getattr(thing, "is_leaf", True)
    if sort or kinds.container_base(kind) or issubclass(kind, (types.MethodType, *_CODE)):
        return sort not in ("handle", "opaque") and not issubclass(kind, _CODE)
    if not (kinds.is_native(kind) or kinds.slots(kind) or kinds.attributes(thing)):
        return False
    with contextlib.suppress(Exception):
        return bool(hasattr(kind, "__deepcopy__") or thing.__reduce_ex__(4))
    return False


def _get(ref: Reference) -> Any:
    if not issubclass(type(ref.holder), (dict, type)):
        return getattr(ref.holder, ref.key)
    return _names(ref.holder).get(ref.key, _ABSENT)


def _put(ref: Reference, value: object) -> None:
    if value is not _ABSENT:
        ref.set(value)
    elif type(ref.holder) is dict:
        del ref.holder[ref.key]
    else:
        delattr(ref.holder, ref.key)
