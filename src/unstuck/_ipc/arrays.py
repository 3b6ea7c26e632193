"""Sends the bytes of arrays and tensors beside the pickle. Imports neither numpy nor torch."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from unstuck import _compat
from unstuck._ipc.parcel import Span
from unstuck._os.views import ALL_MEMORY

Attach = Callable[[Span], object]  # It returns the span's stand-in for the pickle.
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
    span = Span(ALL_MEMORY[address : address + array.nbytes], array, address)
    return type(array), (array.shape, dtype, attach(span), 0, None, order)


def reduce_tensor(tensor: Any, attach: Attach) -> Any:
    """Reduce an ordinary tensor quickly. Torch's reducer takes any other down to its storage."""
    if tensor.is_conj() or tensor.is_neg():  # Torch's reducer would lose the sign.
        tensor = tensor.resolve_conj().resolve_neg()
    name, width = _dtypes().get(tensor.dtype, (None, 0))
    if (
        name is None
        or not tensor.is_cpu
        or tensor.requires_grad
        or tensor.is_nested
        or tensor.layout is not sys.modules["torch"].strided
    ):
        return NotImplemented
    shape, strides, extent = tuple(tensor.shape), tensor.stride(), tensor.numel()
    if not extent:
        return _empty_tensor, (name, shape, strides)
    if not tensor.is_contiguous():
        count = extent
        extent = 1 + sum([(n - 1) * stride for n, stride in zip(shape, strides, strict=True)])
        if extent > 4 * count + (1 << 16):  # The gaps in a column, say, are not worth sending.
            return reduce_tensor(tensor.contiguous(), attach)
    address = tensor.data_ptr()
    storage = address - tensor.storage_offset() * width
    span = Span(ALL_MEMORY[address : address + extent * width], tensor, address, storage)
    return _tensor, (attach(span), name, shape, strides)


def reduce_storage(storage: Any, attach: Attach) -> Any:
    if storage.device.type != "cpu":
        return NotImplemented
    address, size = storage.data_ptr(), storage.nbytes()
    if not size:
        return type(storage), ()
    span = Span(ALL_MEMORY[address : address + size], storage, address, address)
    return storage_over, (attach(span),)


@functools.cache
def _dtypes() -> dict[Any, tuple[str, int]]:
    torch = sys.modules["torch"]
    dtypes = {name: getattr(torch, name) for name in [*_NUMPY_TYPES.split(), "bfloat16"]}
    return {dtype: (name, dtype.itemsize) for name, dtype in dtypes.items()}


@functools.cache
def _builder(name: str) -> Callable[[memoryview, Any, Any], Any]:
    import torch

    dtype = getattr(torch, name)

    def through_storage(buffer: memoryview, shape: Any, strides: Any) -> Any:
        return torch.empty(0, dtype=dtype, device="cpu").set_(
            storage_over(buffer), 0, shape, strides
        )

    try:
        import numpy

        kind = numpy.dtype(name)
        torch.from_numpy(numpy.zeros(1, kind))
    except (ImportError, TypeError, RuntimeError):
        # Numpy is missing, lacks this type, or does not match torch's build.
        return through_storage
    from_numpy, array, width = torch.from_numpy, numpy.ndarray, kind.itemsize

    @functools.lru_cache(maxsize=256)
    def in_bytes(strides: tuple[int, ...]) -> tuple[int, ...]:
        return tuple([step * width for step in strides])

    # This is four times as fast as going through a storage.
    def through_numpy(buffer: memoryview, shape: Any, strides: Any) -> Any:
        return from_numpy(array(shape, kind, buffer, 0, in_bytes(strides)))

    return through_numpy


def _tensor(buffer: memoryview, name: str, shape: Any, strides: Any) -> Any:
    return _builder(name)(buffer, shape, strides)


def _empty_tensor(name: str, shape: Any, strides: Any) -> Any:
    import torch

    return torch.empty_strided(shape, strides, dtype=getattr(torch, name), device="cpu")


def storage_over(buffer: memoryview) -> Any:
    import torch

    return torch.frombuffer(buffer, dtype=torch.uint8).untyped_storage()


def tensor_over(buffer: memoryview, dtype: Any, shape: tuple[int, ...]) -> Any:
    """A contiguous tensor of a type that has_plain_type() accepts."""
    strides, step = [], 1
    for length in reversed(shape):
        strides.append(step)
        step *= length
    return _tensor(buffer, _dtypes()[dtype][0], shape, tuple(strides[::-1]))


def has_plain_type(tensor: Any) -> bool:
    return tensor.dtype in _dtypes()


_compat.keep_old_names(__name__)
