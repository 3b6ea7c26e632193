"""Which lane gets the next batch. The order is torch's, because it fixes the results."""

from __future__ import annotations


class Rotation:
    """`limit` bounds the batches out at once, where they may be delivered in any order."""

    def __init__(self, lanes: int, limit: int | None = None, first: int = 0) -> None:
        self._limit = limit
        self._next = first
        self._out = [0] * lanes
        self.active = [True] * lanes

    def choose(self) -> int | None:
        """None if every lane has ended, or holds its share."""
        count = len(self._out)
        for _ in range(count):
            lane, self._next = self._next, (self._next + 1) % count
            if self.active[lane] and (
                self._limit is None or self._out[lane] < self._limit // sum(self.active)
            ):
                self._out[lane] += 1
                return lane
        return None

    def delivered(self, lane: int) -> None:
        self._out[lane] -= 1

    def end(self, lane: int) -> bool:
        """Its stream is exhausted. False if that was known."""
        was_active, self.active[lane] = self.active[lane], False
        return was_active


class ReadAhead:
    """How many batches to keep on order: stock's number, and more while the consumer has to wait."""

    BUDGET = 64 << 20  # bytes
    _MOST_PER_LANE = 16

    def __init__(self, stock: int, lanes: int) -> None:
        self._stock, self._most = stock, max(stock, self._MOST_PER_LANE * lanes)
        self._largest = 1
        self.window = stock
        self.refill_at = stock - 1

    def see(self, size: int, waited: bool) -> None:
        if size > self._largest or (waited and self.window < self._most):
            self._largest = max(size, self._largest)
            fits = min(self._most, self.BUDGET // self._largest, self.window + 2 * waited)
            self.window = max(self._stock, fits)
            # Orders that go out in groups cost fewer system calls.
            self.refill_at = self.window - 1 - (self.window - self._stock) // 4
