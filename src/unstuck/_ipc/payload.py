"""What a worker is given at its start: pickled once, sent to each process.

Large arrays lie once in shared memory, which each worker maps copy-on-write. Handles (locks,
queues, proxies, shared and CUDA tensors) are pickled anew for each process, replacements too.
"""

from __future__ import annotations

import multiprocessing
import pickle
import sys
from multiprocessing.reduction import ForkingPickler
from typing import Any

from cloudpickle import cloudpickle

from unstuck._core.per_type import per_type
from unstuck._ipc import copies, storages
from unstuck._ipc.link import Link
from unstuck._ipc.packer import Packer, Peer
from unstuck._ipc.protocol import Shipment
from unstuck._ipc.spans import Span
from unstuck._os import inheritance
from unstuck._os.native import memory, processes
from unstuck._os.views import ALL_MEMORY, copy_into, view_of

_INLINE_LIMIT = 100_000
_HANDLE_TYPES = {
    "multiprocessing.synchronize.SemLock",
    "multiprocessing.connection._ConnectionBase",
    "multiprocessing.heap.Arena",
    "multiprocessing.managers.BaseProxy",
    "socket.socket",
    "torch.cuda.streams.Event",
    "unstuck._shared_list.Store",
}
_loading: list[list[Any]] = []


@per_type
def is_handle_type(kind: type) -> bool:
    return any(f"{base.__module__}.{base.__name__}" in _HANDLE_TYPES for base in kind.__mro__)


def _handle(place: int) -> Any:
    return _loading[-1][place]


class _PayloadPacker(Packer):
    def __init__(self, peer: Peer, defining: type | None) -> None:
        super().__init__(peer, copy_tensors=False)
        self.handles: list[Any] = []
        self.modules: set[str] = set()
        self._defining = defining

    def note_module(self, name: str) -> None:
        self.modules.add(name)

    def reduce_class(self, kind: type) -> Any:
        if self._defining is None:
            return super().reduce_class(kind)
        # Classes that name each other have to be in one pickle.
        if kind is not self._defining:
            super().reduce_class(kind)
        return cloudpickle._dynamic_class_reduce(kind)

    def reduce_other(self, thing: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch and type(thing) is torch.UntypedStorage and thing.device.type == "cpu":
            if not self._share(thing):
                return self._reduce_copy(thing)
        elif not (
            is_handle_type(type(thing))
            or (torch and isinstance(thing, torch.Tensor) and thing.is_cuda)
        ):
            return NotImplemented
        self.handles.append(thing)
        return _handle, (len(self.handles) - 1,)

    def _share(self, storage: Any) -> bool:
        """Move a tensor to shared memory as stock does, unless stock would fail at it."""
        is_ours = storages.owner_of(storage) is not None
        if storage.is_shared() and not is_ours:
            return True
        if len(self.handles) > min((processes.descriptor_limit() or 1 << 20) // 4, 30_000):
            return False
        if is_ours:
            return storages.locate(storage) is not None
        room = memory.named_room()
        if not storage.nbytes() or (room is not None and storage.nbytes() > room):
            return False
        storage.share_memory_()
        return True

    def _reduce_copy(self, storage: Any) -> Any:
        address, size = storage.data_ptr(), storage.nbytes()
        if not size:
            return type(storage), ()
        return storages.over, (self._attach(Span(ALL_MEMORY[address : address + size], storage)),)


def _arrange(
    stream: bytes, views: list[memoryview]
) -> tuple[list[bytes | memoryview], list[int], int]:
    """The pieces to join, each view's aligned offset in them, and their size."""
    pieces: list[bytes | memoryview] = [stream]
    offsets, size = [], len(stream)
    for view in views:
        gap = -size % copies.ALIGN
        pieces += bytes(gap), view
        offsets.append(size + gap)
        size += gap + len(view)
    return pieces, offsets, size


class Payload:
    def __init__(self, thing: object, peer: Peer, by_value: bool = False) -> None:
        """With `by_value`, `thing` is a class, and this is its definition."""
        self._block: int | None = None
        packer = _PayloadPacker(peer, thing if by_value and isinstance(thing, type) else None)
        self._descriptors: list[int] = []
        with inheritance.sending(self._descriptors, None):
            packed = packer.pack(thing)
        self._handles, self.modules = packer.handles, packer.modules
        views = [span.view for span in packed.spans]
        pieces, offsets, self.size = _arrange(packed.stream, views)
        parts = [(0, len(packed.stream)), *zip(offsets, map(len, views), strict=True)]
        inline = b""
        if self.size > _INLINE_LIMIT:
            self._block = memory.create(copies.capacity_for(self.size))
            mapping = memory.Mapping(self._block, self.size)
            copy_into(mapping.address, pieces)
        else:
            inline = b"".join(pieces)
        self._layout = parts, inline, self.size

    def post(self, link: Link, label: object = None) -> None:
        descriptors = list(self._descriptors)
        with inheritance.sending(descriptors, link.pipe):
            handles = bytes(ForkingPickler.dumps(self._handles))
        block = [] if self._block is None else [self._block]
        link.post(Shipment(label, handles, *self._layout, handles=descriptors + block))

    def __del__(self, close: Any = memory.close) -> None:
        if self._block is not None:
            close(self._block)


class Delivery:
    """A payload that has arrived."""

    def __init__(self, shipment: Shipment) -> None:
        self.label, self._handles = shipment.label, shipment.pickled_handles
        self._parts, inline, size = shipment.parts, shipment.inline, shipment.size
        self._descriptors = descriptors = shipment.handles
        if inline:
            self._data = copies.private_copy(memoryview(inline))
            return
        block, size = descriptors.pop(), copies.capacity_for(size)
        try:
            mapping = memory.Mapping(block, size, private=True)
        finally:
            memory.close(block)
        self._data = view_of(mapping.address, size, mapping)

    def load(self) -> Any:
        stream, *buffers = (self._data[start : start + length] for start, length in self._parts)
        with inheritance.receiving(self._descriptors):
            _loading.append(pickle.loads(self._handles))
            # Unpickling imports modules, and one that starts workers must not start them here.
            process: Any = multiprocessing.current_process()
            before, process._inheriting = getattr(process, "_inheriting", False), True
            try:
                return pickle.loads(stream, buffers=buffers)
            finally:
                process._inheriting = before
                _loading.pop()
