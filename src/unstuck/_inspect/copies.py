"""Turns values into plain data and back, without running any of their code.

A copy is a scalar or a tuple that begins with its sort. Saved loader states hold these tuples.
An object that the other side has too is not copied: ("at", label) stands for it.
"""

from __future__ import annotations

import collections
import marshal
import os
import random
import sys
from collections.abc import Callable, Iterable
from typing import Any

from unstuck._inspect import generators, kinds
from unstuck._inspect.fingerprint import is_readable, is_shared
from unstuck._inspect.pids import is_guard
from unstuck._inspect.walk import ObjectWalk, family, is_readable_generator, is_scalar

_FACTORIES = {kind.__name__: kind for kind in (int, float, list, dict, set)}
_CONTAINERS: dict[str, Any] = {
    kind.__name__: kind
    for kind in (
        *kinds.CONTAINERS,
        *(collections.OrderedDict, collections.Counter, collections.defaultdict),
    )
}
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
_COST = 16  # bytes that any copy counts for
OWN_PID = object()  # Its copy is built as the pid of the process that builds it.


class NotCopied(Exception):
    """The value is too large, or of a sort that plain data cannot stand for."""


def is_immutable(value: object) -> bool:
    kind = type(value)
    return is_scalar(value) or issubclass(kind, (tuple, frozenset)) or kinds.is_numpy_scalar(kind)


class Copier:
    """`known` gives the label of each object that both sides have, by its id."""

    def __init__(self, known: dict[int, str], most_bytes: int, walk: ObjectWalk) -> None:
        self._known, self.room, self._walk = known, most_bytes, walk
        self.copied: dict[int, int] = {}  # the number of each copy, by its original's id

    def attempt(self, value: object, in_place: bool) -> Any:
        """Its copy, or that of its contents. A failure uses up nothing."""
        room, count = self.room, len(self.copied)
        try:
            return self._contents(value) if in_place else self._copy(value)
        except Exception as error:  # Another thread may be changing it, or it is nested too deep.
            while len(self.copied) > count:
                self.copied.popitem()
            self.room = room
            raise NotCopied from error

    def _spend(self, size: int) -> None:
        self.room -= size
        if self.room < 0:
            raise NotCopied

    def _copy(self, value: Any) -> Any:
        kind = type(value)
        self._spend(_COST + (len(value) if kind is str or kind is bytes else 0))
        if is_scalar(value):
            return value
        if value is OWN_PID:
            return ("pid",)
        if kinds.is_numpy_scalar(kind):
            return "number", _dtype_of(value), value.tobytes()
        if kind is tuple or kind is frozenset:
            return kind.__name__, self._contents(value)
        if id(value) in self._known:
            return "at", self._known[id(value)]
        if id(value) in self.copied:
            return "again", self.copied[id(value)]
        self.copied[id(value)] = number = len(self.copied)
        return "new", number, self._recipe(value), self._contents(value)

    def _recipe(self, value: Any) -> tuple[Any, ...]:
        """What makes an empty one."""
        kind, name = type(value), kinds.name_of(type(value))
        if kind is collections.defaultdict:
            factory = value.default_factory
            names = [name for name, each in _FACTORIES.items() if each is factory]
            return (name, names[0], None) if names else (name, None, self._copy(factory))
        if kind is _CONTAINERS.get(name) or kind is bytearray:
            return (name, value.maxlen) if kind is collections.deque else (name,)
        if is_readable_generator(value) and not generators.is_global(value):
            return _recipe_of_generator(value)
        # The copy of a view would no longer follow what it views.
        if family(kind) == "array" and name == "ndarray" and is_readable(value):
            if value.flags.c_contiguous and id(value.base) not in self._known:
                return "array", _dtype_of(value), value.shape
        elif family(kind) == "tensor" and name == "Tensor" and is_readable(value):
            if value.is_contiguous() and id(value._base) not in self._known:
                return "tensor", str(value.dtype).removeprefix("torch."), tuple(value.shape)
        elif _is_plain_class(kind) and id(kind) in self._known:
            return "object", self._known[id(kind)]
        raise NotCopied

    def _contents(self, value: Any) -> Any:
        kind = type(value)
        if is_readable_generator(value):
            return generators.get_state(value)
        if family(kind) in ("array", "tensor"):
            if not is_readable(value) or is_shared(value):
                raise NotCopied
            self._spend(value.nbytes)
            return _bytes_of(value)
        if kind is bytearray:
            self._spend(len(value))
            return bytes(value)
        base = kinds.container_base(kind)
        if base is None and not _is_plain_class(kind):
            raise NotCopied
        if base is None:
            pairs, base = kinds.attributes(value).items(), dict
            value = {k: OWN_PID if is_guard(k, v, self._walk) else v for k, v in pairs}
        if base.__len__(value) > self.room:
            raise NotCopied
        members = list(base.__iter__(value))
        if base in (dict, set, frozenset) and not all(map(_is_key, members)):
            raise NotCopied
        if base is not dict:
            return self._all(members)
        members = list(kinds.dict_base(kind).__iter__(value))
        return self._all(members), self._all([dict.__getitem__(value, key) for key in members])

    def _all(self, members: list[Any]) -> list[Any]:
        if all(map(is_scalar, members)):
            self._spend(len(marshal.dumps(members, 2)))
            return members
        return [self._copy(member) for member in members]


def _is_key(value: object) -> bool:
    """Whether hashing it runs none of the user's code."""
    if type(value) is tuple or type(value) is frozenset:
        return all(map(_is_key, value))
    return is_scalar(value) or kinds.is_numpy_scalar(type(value))


def _is_plain_class(kind: type) -> bool:
    """Whether an instance is nothing but its attributes."""
    if family(kind) or kinds.is_native(kind) or kinds.slots(kind):
        return False
    special = ("__new__", "__del__")
    has_code = any(name in kinds.members(b) for b in kinds.ancestors(kind)[:-1] for name in special)
    return not (has_code or kinds.hides_its_attributes(kind))


def _dtype_of(value: Any) -> str:
    if value.dtype.kind not in "biufcSU":
        raise NotCopied
    return str(value.dtype.str)


def _bytes_of(value: Any) -> bytes:
    if family(type(value)) == "array":
        _dtype_of(value)
        return bytes(value.tobytes())
    if value.requires_grad:
        raise NotCopied
    flat = value.resolve_conj().reshape(-1).clone()
    return bytes(flat.view(sys.modules["torch"].uint8).numpy().tobytes())


def _recipe_of_generator(generator: Any) -> tuple[Any, ...]:
    package = kinds.package_of(type(generator))
    if package != "numpy":
        return (package,)
    if not hasattr(generator, "bit_generator"):
        return "RandomState", generator.get_state(legacy=False)["bit_generator"], None
    seeds = generator.bit_generator.seed_seq
    # Its seeds decide what spawn() gives.
    entropy = sys.modules["numpy"].array(seeds.entropy, object).tolist()
    entropy = [*map(int, entropy)] if type(entropy) is list else int(entropy)
    origin = entropy, tuple(map(int, seeds.spawn_key)), seeds.n_children_spawned
    return "Generator", generator.bit_generator.state["bit_generator"], origin


class Builder:
    """Makes values from copies, in the order in which those were taken."""

    def __init__(self, find: Callable[[str], Any]) -> None:
        self._find = find
        self._made: dict[int, Any] = {}

    def build(self, copy: Any) -> Any:
        match copy:
            case ("pid",):
                return os.getpid()
            case ("number", dtype, data):
                return sys.modules["numpy"].frombuffer(data, dtype)[0]
            case ("tuple" | "frozenset" as name, members):
                return _CONTAINERS[name](self._all(members))
            case ("at", label):
                return self._find(label)
            case ("again", number):
                return self._made[number]
            case ("new", number, recipe, contents):
                self._made[number] = value = self._empty(recipe)
                self.fill(value, contents)
                return value
        return copy

    def _all(self, copies: Iterable[Any]) -> list[Any]:
        return [self.build(copy) if type(copy) is tuple else copy for copy in copies]

    def _empty(self, recipe: tuple[Any, ...]) -> Any:
        match recipe:
            case ("defaultdict", name, factory):
                return collections.defaultdict(_FACTORIES[name] if name else self.build(factory))
            case ("deque", most):
                return collections.deque(maxlen=most)
            case ("bytearray",):
                return bytearray()
            case ("array", dtype, shape):
                return sys.modules["numpy"].empty(shape, dtype)
            case ("tensor", dtype, shape):
                torch = sys.modules["torch"]
                return torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
            case ("object", label) if _is_plain_class(kind := self._find(label)):
                return object.__new__(kind)
            case ("random",):
                return random.Random(0)
            case ("torch",):
                return sys.modules["torch"].Generator()
            case ("RandomState" | "Generator" as name, bits, origin) if bits in _BIT_GENERATORS:
                module = sys.modules["numpy"].random
                entropy, key, spawned = origin or (0, (), 0)
                seeds = module.SeedSequence(entropy, spawn_key=key, n_children_spawned=spawned)
                return getattr(module, name)(getattr(module, bits)(seeds))
        return _CONTAINERS[recipe[0]]()

    def fill(self, value: Any, contents: Any) -> None:
        kind = type(value)
        if family(kind) == "generator":
            generators.set_state(value, contents)
        elif family(kind) == "array":
            flat = sys.modules["numpy"].frombuffer(contents, value.dtype)
            value[...] = flat.reshape(value.shape)
        elif family(kind) == "tensor":
            if contents:
                flat = sys.modules["torch"].frombuffer(bytearray(contents), dtype=value.dtype)
                value.copy_(flat.reshape(value.shape))
        elif kind is bytearray:
            value[:] = contents
        elif (base := kinds.container_base(kind)) in (dict, None):
            pairs = list(zip(*map(self._all, contents), strict=True))
            table = value if base else kinds.attributes(value)
            base = kinds.dict_base(kind)
            base.clear(table)
            for key, member in pairs:
                base.__setitem__(table, key, member)
        else:
            members = self._all(contents)
            base.clear(value)
            (set.update if base is set else base.extend)(value, members)
