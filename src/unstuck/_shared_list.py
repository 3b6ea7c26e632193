"""A read-only list in shared memory, which workers can read without copying it."""

from __future__ import annotations

import array
import operator
import pickle
from collections.abc import Iterable, Iterator, Sequence
from multiprocessing import reduction
from typing import Any, TypeVar, overload

from unstuck._ipc import blame, copies
from unstuck._os import inheritance
from unstuck._os.native import memory
from unstuck._os.views import view_of

_Row = TypeVar("_Row", covariant=True)
_STAGE = 4 << 20


class Store:
    """Bytes in shared memory, which is freed when the last process closes it."""

    _handle: int | None = None

    def __init__(self, handle: int, size: int) -> None:
        self._handle, self.size = handle, size
        mapping = memory.Mapping(handle, copies.capacity_for(size))
        self.data = view_of(mapping.address, mapping.size, mapping)[:size]

    @classmethod
    def holding(cls, parts: list[bytes | bytearray]) -> Store:
        """Empties `parts` as it goes, so that the data is never held twice."""
        size = sum(map(len, parts))
        store = cls(memory.create(copies.capacity_for(size)), size)
        while parts:
            part = parts.pop()
            store.data[size - len(part) : size] = part
            size -= len(part)
        return store

    def __reduce__(self) -> Any:
        """An ordinary pickle holds a copy of the bytes, since it may outlive this process."""
        return _copied, (bytes(self.data),)

    def __deepcopy__(self, memo: object) -> Store:
        return self

    def __del__(self, close: Any = memory.close) -> None:
        if self._handle is not None:
            close(self._handle)


def _copied(data: bytes) -> Store:
    return Store.holding([data])


def _attached(handle: Any, size: int) -> Store:
    return Store(handle.detach(), size)


def _by_handle(store: Store) -> Any:
    assert store._handle is not None
    return _attached, (inheritance.portable(store._handle), store.size)


reduction.register(Store, _by_handle)


class SharedList(Sequence[_Row]):
    """A read-only list whose rows are stored once, however many workers read them.

    Reading a Python object writes to its reference count, so forked workers slowly copy an ordinary
    list. Here the rows lie pickled in shared memory, and each lookup gives a fresh copy of one.
    """

    def __init__(self, rows: Iterable[_Row] = ()) -> None:
        ends, size = array.array("q", [0]), 0
        parts: list[bytes | bytearray] = [stage := bytearray()]
        for row in rows:
            try:
                data = pickle.dumps(row, 4)
            except blame.REFUSALS as error:
                raise blame.refusal(error, row, f"row {len(ends) - 1}") from error
            stage += data
            size += len(data)
            ends.append(size)
            if len(stage) > _STAGE:
                parts.append(stage := bytearray())
        parts.insert(0, ends.tobytes())
        self.__setstate__((Store.holding(parts), len(ends) - 1))

    def __getstate__(self) -> tuple[Store, int]:
        return self._store, self._length

    def __setstate__(self, state: tuple[Store, int]) -> None:
        self._store, self._length = store, length = state
        self._ends = store.data[: 8 * (length + 1)].cast("q")
        self._rows = store.data[8 * (length + 1) :]

    def __len__(self) -> int:
        return self._length

    @overload
    def __getitem__(self, index: int) -> _Row: ...

    @overload
    def __getitem__(self, index: slice) -> list[_Row]: ...

    def __getitem__(self, index: int | slice) -> Any:
        if type(index) is not int:
            if isinstance(index, slice):
                return [self[place] for place in range(self._length)[index]]
            index = operator.index(index)
        place = index + self._length if index < 0 else index
        if not 0 <= place < self._length:
            raise IndexError(f"index {index} is outside this SharedList of {self._length} rows")
        return pickle.loads(self._rows[self._ends[place] : self._ends[place + 1]])

    def __iter__(self) -> Iterator[_Row]:
        return map(self.__getitem__, range(self._length))

    def __repr__(self) -> str:
        return f"<SharedList of {self._length:,} rows in {self._store.size:,} bytes>"
