"""Sends the bytes of arrays and tensors beside the pickle. Imports neither numpy nor torch."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable
from typing import Any

from unstuck import _compat
from unstuck._ipc import storages
from unstuck._ipc.parcel import Source
from unstuck._ipc.spans import Span, StorageSpan
from unstuck._os.views import ALL_MEMORY

Attach = Callable[[Span | StorageSpan], object]  # It returns the span's stand-in for the pickle.
# What a tensor's stand-in loads as: shared memory that it fills alone, or else a source and the
# tensor's offset there in bytes.
Part = memoryview | tuple[Source, int]
_SMALL_ARRAY = 2048
_NUMPY_TYPES = "bool uint8 int8 int16 int32 int64 float16 float32 float64 complex64 complex128"


def reduce_array(array: Any, attach: Attach) -> Any:
    dtype = array.dtype
    is_plain = dtype.kind in "biufcmMSUV" and dtype.isnative and not dtype.hasobject
    if not is_plain or array.nbytes < _SMALL_ARRAY:
        return array.__reduce__()  # Unlike protocol 5, this gives a writable, native array.
    order = "F" if array.flags.f_contiguous and not array.flags.c_contiguous else "C"
    if not (array.flags.c_contiguous or order == "F"):
        array = array.copy()
    address = array.__array_interface__["data"][0]
    span = Span(ALL_MEMORY[address : address + array.nbytes], array)
    return type(array), (array.shape, dtype, attach(span), 0, None, order)


def reduce_array_beside_moves(array: Any, attach: Attach) -> Any:
    """For a pickle in which torch moves tensors, which frees the memory of an array over one."""
    base, torch = array.base, sys.modules.get("torch")
    while isinstance(base, type(array)):
        base = base.base
    if torch and isinstance(base, torch.Tensor) and not base.is_shared():
        array = array.copy("A")
    return reduce_array(array, attach)


def reduce_tensor(tensor: Any, attach: Attach) -> Any:
    """Reduce an ordinary tensor quickly. Torch's reducer takes any other down to its storage."""
    if tensor.is_conj() or tensor.is_neg():  # Torch's reducer would lose the sign.
        tensor = tensor.resolve_conj().resolve_neg()
    name, width = plain_types().get(tensor.dtype, (None, 0))
    if (
        name is None
        or not tensor.is_cpu
        or tensor.requires_grad
        or tensor.is_nested
        or tensor.layout is not sys.modules["torch"].strided
    ):
        return NotImplemented
    shape, strides, length = tuple(tensor.shape), tensor.stride(), tensor.nbytes
    if not length:
        return _empty_tensor, (name, shape, strides)
    strided = None
    if not tensor.is_contiguous():
        extent = 1 + sum([(n - 1) * stride for n, stride in zip(shape, strides, strict=True)])
        strided = (width, shape, strides) if extent * width > length else None
        length = extent * width
    offset = tensor.storage_offset() * width
    span = StorageSpan(tensor.untyped_storage(), offset, length, strided)
    return _tensor, (attach(span), name, shape, strides)


def reduce_storage(storage: Any, attach: Attach) -> Any:
    if storage.device.type != "cpu":
        return NotImplemented
    if not storage.nbytes():
        return type(storage), ()
    return storage_over, (attach(StorageSpan(storage, 0, storage.nbytes())),)


@functools.cache
def plain_types() -> dict[Any, tuple[str, int]]:
    """The types of tensor that are sent the quick way, each with its name and its width."""
    torch = sys.modules["torch"]
    dtypes = {name: getattr(torch, name) for name in [*_NUMPY_TYPES.split(), "bfloat16"]}
    return {dtype: (name, dtype.itemsize) for name, dtype in dtypes.items()}


@functools.cache
def _numpy_type(name: str) -> Any:
    """None if numpy is missing, lacks this type, or does not match torch's build."""
    import torch

    try:
        import numpy

        torch.from_numpy(numpy.zeros(1, name))
    except (ImportError, TypeError, RuntimeError):
        return None
    return numpy.dtype(name)


@functools.lru_cache(maxsize=1024)
def _way_through_numpy(name: str, strides: tuple[int, ...]) -> Any:
    """Making a tensor from an array is four times as fast as making it over a storage."""
    is_too_odd = len(strides) > 32 or max(strides, default=0) >= 1 << 56  # for an array
    if is_too_odd or (kind := _numpy_type(name)) is None:
        return None
    steps = tuple([step * kind.itemsize for step in strides])
    return sys.modules["torch"].from_numpy, sys.modules["numpy"].ndarray, kind, steps


def _tensor(part: Part, name: str, shape: Any, strides: Any) -> Any:
    if type(part) is memoryview and (way := _way_through_numpy(name, strides)):
        from_numpy, array, kind, steps = way
        tensor = from_numpy(array(shape, kind, part, 0, steps))
        storages.adopt(tensor.untyped_storage(), part)
        return tensor
    import torch

    empty = torch.empty(0, dtype=getattr(torch, name), device="cpu")
    offset = part[1] // empty.itemsize if isinstance(part, tuple) else 0
    return empty.set_(storage_over(part), offset, shape, strides)


def _empty_tensor(name: str, shape: Any, strides: Any) -> Any:
    import torch

    return torch.empty_strided(shape, strides, dtype=getattr(torch, name), device="cpu")


def storage_over(part: Part) -> Any:
    source = Source(part, True) if isinstance(part, memoryview) else part[0]
    if source.storage is None:
        source.storage = storages.over(source.view)
        if source.is_shared:
            storages.adopt(source.storage, source.view)
    return source.storage


def tensor_over(buffer: memoryview, dtype: Any, shape: tuple[int, ...]) -> Any:
    """A contiguous tensor in the arena, of one of the plain_types()."""
    return _tensor(buffer, plain_types()[dtype][0], shape, _contiguous_strides(shape))


@functools.lru_cache(maxsize=256)
def _contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple([math.prod(shape[after:]) for after in range(1, len(shape) + 1)])


_compat.keep_old_names(__name__)
