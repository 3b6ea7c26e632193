"""Tells whether state has moved: a number for each place of a walk, or that it is unknown.

Saved loader states hold checksums of the low 32 bits of these numbers, so those must stay as they
are. The higher bits tell identities, orders and large contents apart, in one process only.
"""

from __future__ import annotations

import array
import contextlib
import gc
import io
import itertools
import marshal
import mmap
import operator
import sys
import types
import zlib
from collections.abc import Iterator
from typing import Any

from unstuck._inspect import generators, kinds, tables
from unstuck._inspect.walk import (
    FILE,
    TOO_LARGE,
    ObjectWalk,
    Reference,
    family,
    in_chunks,
    is_readable_generator,
    is_scalar,
    is_users,
)
from unstuck._ipc.packer import CACHED_FUNCTION
from unstuck._os import devices

LOW_BITS = 0xFFFFFFFF
_LONGEST_NUMBER_LIST = 4096
_CHUNK = 1 << 22
_SEQUENCE_ITERATORS = [type(iter([0])), type(iter((0,))), type(iter(range(1)))]
# Their functions keep no state that could reach a batch, beyond the global random generators.
_STATELESS_PACKAGES = {
    *(sys.stdlib_module_names - {"ctypes", "_ctypes", "importlib"}),
    *("numpy", "torch", "torchvision", "torchaudio", "PIL", "typing_extensions", "unstuck"),
}


def fingerprints(walk: ObjectWalk, most_bytes: int = 1 << 22) -> dict[str, int | None]:
    """By path. None stands for what could not be read, or not within `most_bytes` in all."""
    found: dict[str, int | None] = {}
    left_out = {id(ref.value) for ref, _ in walk.unseen}
    for ref in walk.references:
        number = None
        with contextlib.suppress(Exception):
            if id(ref.value) in walk.tables:
                number = walk.tables[id(ref.value)] << 32
            elif (size := size_of(ref.value)) <= max(most_bytes, 1024):
                most_bytes -= size
                number = _fingerprint(
                    ref.value, id(ref.value) in walk.plain, id(ref.value) in left_out
                )
        before = found.get(ref.path, 0)
        if before is None or number is None:
            found[ref.path] = None
        else:
            low = before * 31 + number & LOW_BITS
            found[ref.path] = low | ((before >> 32) * 31 + (number >> 32) & LOW_BITS) << 32
    return found


def unknowns(walk: ObjectWalk, prints: dict[str, int | None]) -> Iterator[tuple[Reference, str]]:
    """Each place whose state might change unseen, and why. What is merely large comes last."""
    known = _STATELESS_PACKAGES | tables.PACKAGES if walk.reads_tables else _STATELESS_PACKAGES
    for ref in walk.references:
        is_read = is_scalar(ref.value) or id(ref.value) in walk.tables
        if not is_read and (reason := _hidden_state(ref.value, known)):
            yield ref, reason
    yield from walk.unseen
    for ref in walk.references:
        if prints[ref.path] is None:
            yield ref, TOO_LARGE if size_of(ref.value) else "could not be read"


def _hidden_state(value: Any, stateless_packages: set[str]) -> str | None:
    kind, sort = type(value), family(type(value))
    if kind is types.FunctionType or issubclass(kind, (type, types.ModuleType)):
        package = kinds.package_of(value) if issubclass(kind, type) else _home_of(value)
        is_known = package in stateless_packages or is_users(value)
        return None if is_known else f"comes from {package}, which may keep state of its own"
    if issubclass(kind, FILE):
        raw = raw_file(value)
        return None if raw and (raw.closed or not raw.readable()) else "is an open file"
    if sort:
        return None if sort != "generator" or is_readable_generator(value) else "cannot be read"
    if kinds.is_native(kind) or kinds.hides_its_attributes(kind):
        is_read = kind is array.array or kind is itertools.count
        return None if is_read else f"is a {kinds.name_of(kind)}, whose state cannot be read"
    return None


def _home_of(code: Any) -> str:
    namespace = code.__globals__ if type(code) is types.FunctionType else kinds.attributes(code)
    name = namespace.get("__name__")
    return name.partition(".")[0] if type(name) is str else "a library"


def beneath(file: object, kind: type) -> Any:
    """The raw file or the socket that lies beneath a file's wrappers, or None."""
    level = [file]
    for _ in range(6):
        for thing in level:
            if issubclass(type(thing), kind):
                return thing
        wrappers = [thing for thing in level if issubclass(type(thing), (FILE, dict))]
        level = gc.get_referents(*wrappers)[:200]
    return None


def raw_file(file: object) -> io.FileIO | None:
    """None for a subclass too, whose methods may be the user's."""
    found = beneath(file, io.FileIO)
    return found if type(found) is io.FileIO else None


def size_of(value: Any) -> int:
    """The bytes that taking its fingerprint would read."""
    kind = type(value)
    if kind is str or kind is bytes or kind is bytearray:
        return len(value)
    if kind is array.array:
        return int(len(value) * value.itemsize)
    with contextlib.suppress(Exception):
        if family(kind) in ("array", "tensor") and is_readable(value) and not is_shared(value):
            return int(value.nbytes)
    return 0


def _fingerprint(value: Any, is_plain: bool, is_left_out: bool) -> int | None:
    kind = type(value)
    if is_scalar(value):
        return zlib.crc32(marshal.dumps(value, 2))
    if is_readable_generator(value):
        seeds = getattr(getattr(value, "bit_generator", None), "seed_seq", None)
        # numpy leaves the count of spawned generators out of the state.
        spawned = getattr(seeds, "n_children_spawned", 0)
        return zlib.crc32(generators.get_state(value)) | spawned << 32
    if family(kind) in ("array", "tensor"):
        return _of_array(value) if is_readable(value) else None
    if not family(kind) and (base := kinds.container_base(kind)):
        # Touching the members of what the walk left out would copy their pages after a fork.
        return int(base.__len__(value)) if is_left_out else _of_container(value, is_plain)
    if issubclass(kind, bytearray) or kind is array.array:
        return zlib.crc32(value)
    if kind is itertools.count or kinds.is_numpy_scalar(kind):
        return zlib.crc32(repr(value).encode())
    if kind is CACHED_FUNCTION:
        return int(value.cache_info().currsize)
    if kind is types.FunctionType:
        return zlib.crc32(value.__code__.co_code) | (id(value) & LOW_BITS) << 32
    if any(kind is iterator for iterator in _SEQUENCE_ITERATORS):
        return operator.length_hint(value)
    # An immutable object that we cannot read may still have been replaced by another.
    is_value = not (family(kind) or kinds.attributes(value) or kinds.slots(kind) or callable(value))
    identity = id(value) & LOW_BITS if is_value and not kinds.is_native(kind) else 0
    return zlib.crc32(kinds.name_of(kind).rpartition(".")[2].encode()) | identity << 32


def _of_container(value: Any, is_plain: bool) -> int:
    base = kinds.container_base(type(value))
    low: int = base.__len__(value)
    if 0 < low <= _LONGEST_NUMBER_LIST and base not in (set, frozenset):
        members = kinds.held_by(value)
        if all(map(is_scalar, members)) and type(members[0]) in (int, float, bool):
            # A table of counters keeps its length as it changes.
            low = zlib.crc32(marshal.dumps(members, 2))
    high = 0
    # Iterating an OrderedDict hashes its keys, which must not run the user's code.
    if base is dict and dict.__len__(value) > 1 and all(map(is_scalar, list(dict.keys(value)))):
        high = zlib.crc32(marshal.dumps([*kinds.dict_base(type(value)).__iter__(value)], 2))
    for chunk in in_chunks(value) if is_plain else ():
        high = zlib.crc32(marshal.dumps(chunk, 2), high)
    return low | high << 32


def is_readable(value: Any) -> bool:
    """Whether an array or a tensor has plain memory, so that reading it cannot fault."""
    kind = type(value)
    if kinds.package_of(kind) not in ("numpy", "torch"):
        return False
    if family(kind) == "array":
        owner = _owner_of(value)
        if family(type(owner)) == "tensor":
            return is_readable(owner) and owner.untyped_storage().nbytes() >= value.nbytes
        is_ours = kinds.package_of(type(owner)) == "unstuck" or type(owner) in (bytes, bytearray)
        # A private mapping would have to be read, and that faults if its file has shrunk.
        is_mapped = type(owner) is mmap.mmap and "ACCESS_COPY" not in repr(owner)
        is_sound = owner is None or is_ours or is_mapped
        return is_sound and kinds.name_of(kind) in ("ndarray", "memmap")
    torch = sys.modules["torch"]
    # A fork does not inherit pinned pages, and asking whether these are would start the device.
    if kind not in (torch.Tensor, torch.nn.Parameter) or devices.was_started_before_fork():
        return False
    if not value.is_cpu or value.layout != torch.strided or value.is_quantized or value.is_nested:
        return False
    try:
        has_memory = bool(value.untyped_storage().data_ptr()) and not is_freed(value)
    except RuntimeError:  # The tensors that torch.func wraps have no storage.
        return False
    return has_memory or not value.numel()


def is_freed(tensor: Any) -> bool:
    """Whether a strided tensor reaches beyond its storage, so that reading it would crash."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    end = tensor.storage_offset() + 1 + sum((length - 1) * step for length, step in steps)
    return bool(tensor.numel() and end * tensor.element_size() > tensor.untyped_storage().nbytes())


def _owner_of(array: Any) -> Any:
    """What keeps a numpy array's memory alive; None if an array does."""
    base = sys.modules["numpy"].ndarray.base.__get__
    while family(type(array)) == "array" or type(array) is memoryview:
        array = array.obj if type(array) is memoryview else base(array)
    return array


def is_shared(value: Any) -> bool:
    """Whether a readable array or tensor lies in a file or in memory that all workers share."""
    if family(type(value)) == "tensor":
        return bool(value.untyped_storage().is_shared())
    owner = _owner_of(value)
    if family(type(owner)) == "tensor":
        return is_shared(owner)
    return type(owner) is mmap.mmap


def _of_array(value: Any) -> int | None:
    is_tensor = family(type(value)) == "tensor"
    if is_shared(value):  # What other processes can write is not this worker's state.
        return 0 if is_tensor else int(value.size)
    if is_tensor and value.is_leaf and value.grad is not None:
        return None
    if not is_tensor and value.dtype.hasobject:
        members = value.ravel("K").tolist()
        return zlib.crc32(marshal.dumps(members, 2)) << 32 if all(map(is_scalar, members)) else None
    flat = value.detach().reshape(-1) if is_tensor else value.ravel("K")
    checksum, step = 0, max(1, _CHUNK // max(1, flat.itemsize))
    for start in range(0, len(flat), step):
        part = flat[start : start + step]
        if is_tensor:  # It is copied, since numpy() forbids its tensor to be resized from then on.
            part = part.clone().view(sys.modules["torch"].uint8).numpy()
        checksum = zlib.crc32(part.tobytes(), checksum)
    layout = tuple(value.shape), tuple(value.stride() if is_tensor else value.strides)
    return checksum | zlib.crc32(marshal.dumps(layout, 2)) << 32
