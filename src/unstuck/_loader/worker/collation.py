"""Makes torch's collation build its tensors in the arena, which sends them without a copy."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch

from unstuck._ipc import arrays, storages
from unstuck._ipc.arena import Outbox
from unstuck._ipc.parcel import INLINE_LIMIT
from unstuck._loader import private


@contextlib.contextmanager
def collating_into(outbox: Outbox) -> Iterator[None]:
    """Use in a worker process. It reaches any collate function that calls or copies torch's."""

    def allocate(size: int) -> Any:
        buffer = outbox.scratch(size) if size > INLINE_LIMIT else None
        on_heap: Any = torch.UntypedStorage
        return on_heap(size) if buffer is None else storages.adopt(storages.over(buffer), buffer)

    private.allocate_batches_with(allocate)
    try:
        with stacking_into(outbox):
            yield
    finally:
        private.allocate_batches_with(None)


@contextlib.contextmanager
def stacking_into(outbox: Outbox | None) -> Iterator[None]:
    """In this thread, stack as torch's workers do: contiguously, in the first sample's type."""
    owner, plain = threading.get_ident(), arrays.plain_types()

    def stack(batch: Any, *, collate_fn_map: Any = None) -> Any:
        first = batch[0]
        is_dense = type(first) is torch.Tensor and first.layout is torch.strided
        is_ordinary = is_dense and first.is_cpu and first.dtype in plain and not first.is_nested
        if not is_ordinary or threading.get_ident() != owner:
            return private.stock_stack(batch, collate_fn_map=collate_fn_map)
        size = len(batch) * first.nbytes
        # This takes half the time. With more dimensions, torch may choose another memory format.
        if size <= INLINE_LIMIT and first.ndim < 3:
            stacked = torch.stack(batch)
            if stacked.dtype is first.dtype and not stacked.requires_grad:
                return stacked
        shape = len(batch), *first.shape
        buffer = outbox.scratch(size) if outbox is not None and size > INLINE_LIMIT else None
        if buffer is None:
            return torch.stack(batch, 0, out=first.new_empty(shape))
        return torch.stack(batch, 0, out=arrays.tensor_over(buffer, first.dtype, shape))

    functions = private.collate_functions
    if functions[torch.Tensor] is private.stock_stack:
        functions[torch.Tensor] = stack
    try:
        yield
    finally:
        if functions[torch.Tensor] is stack:
            functions[torch.Tensor] = private.stock_stack
