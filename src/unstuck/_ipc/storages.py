"""Makes torch treat a storage over our shared memory as it treats one over its own.

Torch moves a storage to /dev/shm when it is sent or shared, unless it lies there already, as
whatever comes from a worker does. A move frees the old memory under any view or kernel that uses
it. So an adopted storage never moves. It is sent as a handle on the memory where it lies, and that
memory is never given out again.
"""

from __future__ import annotations

import ctypes
import functools
import os
import sys
import weakref
from collections.abc import Callable
from multiprocessing import AuthenticationError, context
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

from unstuck._ipc import regions
from unstuck._ipc.copies import capacity_for
from unstuck._ipc.regions import Key, Region, shares_by_name
from unstuck._os import inheritance
from unstuck._os.native import memory
from unstuck._os.views import view_of

# For each adopted storage, the array of `view_of` under it. That array's `owner` has a share(),
# which ends the reuse of the memory and returns its region, or None if that cannot be sent.
_adopted: dict[int, weakref.ref[Any]] = {}


class Location(NamedTuple):
    """Where a storage lies. The handle is open for as long as the storage lives."""

    handle: int
    size: int
    key: Key
    offset: int


def adopt(storage: Any, view: memoryview) -> Any:
    """Returns `storage`, which must lie over `view`."""
    _patch_torch()
    identity = storage._cdata
    # A callback in Python could swallow a Ctrl-C.
    _adopted[identity] = weakref.ref(view.obj, functools.partial(_adopted.pop, identity))
    return storage


def over(view: memoryview) -> Any:
    import torch

    return torch.frombuffer(view, dtype=torch.uint8).untyped_storage()


def _array_under(storage: Any) -> Any:
    reference = _adopted.get(storage._cdata)
    array = reference() if reference else None
    # An array may outlive its storage, whose identity another then takes.
    if array is not None and 0 <= storage.data_ptr() - ctypes.addressof(array) < len(array):
        return array
    return None


def owner_of(storage: Any) -> Any:
    """What holds the memory of an adopted storage; None for any other."""
    array = _array_under(storage)
    return None if array is None else array.owner


def is_kept(storage: Any) -> bool:
    """Whether any tensor, or an array made from one, uses it."""
    return bool(sys.modules["torch"]._C._storage_Use_Count(storage._cdata) > 1)


def address_if_alone(storage: Any) -> int:
    """Its address; 0 if a tensor uses it, or another process may."""
    native, identity = sys.modules["torch"]._C, storage._cdata
    is_used = native._storage_Use_Count(identity) > 1 or identity in _adopted
    return 0 if is_used or native.StorageBase.is_shared(storage) else storage.data_ptr()


def _new_shared(size: int) -> Any:
    kind = sys.modules["torch"].UntypedStorage
    return (kind._new_using_filename_cpu if shares_by_name() else kind._new_using_fd_cpu)(size)


def move_to_shared(storage: Any) -> bool:
    """Do what torch does to a storage that it sends. Returns False where that is not safe."""
    room = memory.named_room()
    if (room is not None and storage.nbytes() > room // 2) or not regions.has_spare_descriptor():
        return False
    try:
        if storage.resizable():
            storage.share_memory_()
        elif hasattr(storage, "_swap_data_ptr_"):  # An array may use the old memory, so it stays.
            other = _new_shared(storage.nbytes()).copy_(storage)
            storage._swap_data_ptr_(other)
            storage._memory_before_move = other
    except RuntimeError:  # Another process has taken the room.
        return False
    return bool(storage.is_shared())


def _cache_key(key: Key, offset: int) -> tuple[int, ...]:
    return (*key, offset) if offset else key


def _remember(storage: Any, key: Key, offset: int) -> None:
    """As in torch, what comes to a process that has it already is the same storage."""
    reductions = sys.modules["torch"].multiprocessing.reductions
    reductions.shared_cache[_cache_key(key, offset)] = reductions.StorageWeakRef(storage)


def _share(storage: Any, owner: Any) -> tuple[Region | None, int]:
    """The region of an adopted storage, if it can be sent, and the offset in that."""
    region = owner.share()
    if region is None:
        return None, 0
    offset = storage.data_ptr() - region.address
    _remember(storage, region.key, offset)
    return region, offset


def location_in(region: Region | None, offset: int) -> Location | None:
    if region is None or region.handle is None or region.key is None:
        return None
    return Location(region.handle, region.size, region.key, offset)


def locate(storage: Any) -> Location | bytes | None:
    """Where a shared storage lies, or torch's pickle of its name. None if it has to be copied."""
    if (owner := owner_of(storage)) is not None:
        return location_in(*_share(storage, owner))
    if shares_by_name():
        return bytes(ForkingPickler.dumps(storage))
    handle, size = storage._share_fd_cpu_()
    if handle < 0:  # Torch keeps no descriptor of a file that it has mapped.
        return None
    status = os.fstat(handle)
    key = status.st_ino, status.st_dev  # Torch has the same key for it.
    _remember(storage, key, 0)
    return Location(handle, size, key, 0)


def in_region(region: Region, offset: int, length: int) -> Any:
    import torch

    assert region.key
    cached = torch.multiprocessing.reductions.storage_from_cache
    storage = cached(torch.UntypedStorage, _cache_key(region.key, offset))  # type: ignore[no-untyped-call]
    if storage is None:
        view = view_of(region.address + offset, capacity_for(length), region)[:length]
        storage = adopt(over(view), view)
        _remember(storage, region.key, offset)
    return storage


def _reduce_storage(stock: Callable[[Any], Any], storage: Any) -> Any:
    array = _array_under(storage)
    if array is None:
        return stock(storage)
    region, offset = _share(storage, array.owner)
    # A name stays good after its sender has exited, and a handle does not. So a copy goes along.
    copy = None
    if region is None or shares_by_name():
        copy = _new_shared(storage.nbytes()).copy_(storage)
        if context.get_spawning_popen() is not None:  # It takes the descriptor only at the start.
            array.copy = copy
    return _rebuild_storage, (region, offset, storage.nbytes(), copy)


def _rebuild_storage(region: Region | None, offset: int, length: int, copy: Any) -> Any:
    return copy if region is None else in_region(region, offset, length)


def _reduce_region(region: Region) -> Any:
    assert region.handle is not None
    has_copies = shares_by_name()
    if has_copies and not regions.has_spare_descriptor():
        return type(None), ()
    ticket = inheritance.portable(region.handle)
    return _rebuild_region, (ticket, region.size, region.key, has_copies)


def _rebuild_region(ticket: Any, size: int, key: Key, has_copies: bool) -> Region | None:
    try:
        handle = ticket.detach()
    except (OSError, EOFError, AuthenticationError):
        if has_copies:
            return None
        raise
    return regions.receive(handle, size, key)


@functools.cache
def _patch_torch() -> None:
    """Every other storage behaves as before."""
    import torch

    def patch(name: str, ours: Callable[[Any], Any]) -> None:
        stock = getattr(torch.UntypedStorage, name)

        @functools.wraps(stock)
        def method(storage: Any, *arguments: Any, **options: Any) -> Any:
            if storage._cdata in _adopted and _array_under(storage) is not None:
                return ours(storage)
            return stock(storage, *arguments, **options)

        setattr(torch.UntypedStorage, name, method)

    def on_copy(name: str, storage: Any) -> Any:
        """Other reducers want a whole file of torch's own."""
        _array_under(storage).copy = copy = storage.clone()
        return getattr(copy, name)()

    patch("is_shared", lambda _: True)
    patch("share_memory_", lambda storage: storage)
    for name in ("_share_fd_cpu_", "_share_filename_cpu_"):
        patch(name, functools.partial(on_copy, name))
    stock = ForkingPickler._extra_reducers[torch.UntypedStorage]  # type: ignore[attr-defined]
    ForkingPickler.register(torch.UntypedStorage, functools.partial(_reduce_storage, stock))
    kinds: list[type] = [Region, *Region.__subclasses__()]
    for kind in kinds:
        ForkingPickler.register(kind, _reduce_region)
