"""Makes torch's collation build its tensors in the arena, which sends them without a copy."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch

from unstuck._torch import private
from unstuck._wire import arrays
from unstuck._wire.arena import Outbox
from unstuck._wire.parcel import INLINE_LIMIT


@contextlib.contextmanager
def collating_into(outbox: Outbox) -> Iterator[None]:
    """For a worker process. It reaches any collate function that calls torch's."""

    owner = threading.get_ident()  # the outbox is not for a dataset's own threads

    def allocate(size: int) -> Any:
        buffer = outbox.scratch(size) if size > INLINE_LIMIT else None
        on_heap: Any = torch.UntypedStorage
        return on_heap(size) if buffer is None else arrays.storage_over(buffer)

    def stack(batch: Any, *, collate_fn_map: Any = None) -> Any:
        first = batch[0]
        if not _is_ordinary(first) or threading.get_ident() != owner:
            return private.stock_stack(batch, collate_fn_map=collate_fn_map)
        # As in torch's workers, the result is contiguous and has the first sample's type.
        shape, size = (len(batch), *first.shape), len(batch) * first.nbytes
        buffer = outbox.scratch(size) if size > INLINE_LIMIT else None
        if buffer is None:
            return torch.stack(batch, 0, out=first.new_empty(shape))
        return torch.stack(batch, 0, out=arrays.tensor_over(buffer, first.dtype, shape))

    functions = private.collate_functions
    before = functions[torch.Tensor]
    private.allocate_batches_with(allocate)
    if before is private.stock_stack:
        functions[torch.Tensor] = stack
    try:
        yield
    finally:
        functions[torch.Tensor] = before
        private.allocate_batches_with(None)


def _is_ordinary(tensor: Any) -> bool:
    return (
        type(tensor) is torch.Tensor
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not tensor.is_nested
        and arrays.has_plain_type(tensor)
    )
