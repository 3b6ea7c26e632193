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
        """Return the next lane, or None if each has ended or holds its share."""
        count, lane = len(self._out), self._next
        if self._limit is None and self.active[lane]:
            self._next = (lane + 1) % count
            return lane
        for _ in range(count):
            lane, self._next = self._next, (self._next + 1) % count
            if self.active[lane] and (
                self._limit is None or self._out[lane] < self._limit // sum(self.active)
            ):
                self._out[lane] += 1
                return lane
        return None

    def delivered(self, lane: int) -> None:
        """Call it if there is a limit."""
        self._out[lane] -= 1

    def end(self, lane: int) -> bool:
        """Take out a lane whose stream has ended. Return False if that was known."""
        was_active, self.active[lane] = self.active[lane], False
        return was_active


class ReadAhead:
    """How many batches to keep on order: stock's number, and more once the consumer must wait."""

    BUDGET = 64 << 20  # bytes
    _MOST_PER_WORKER = 32

    def __init__(self, prefetch: int) -> None:
        self._prefetch = prefetch
        self._largest = 1
        self._window = 0

    def wanted(self, on_order: int, workers: int, size: int, waited: bool) -> int:
        """How many more to order, now that a batch of `size` bytes has been delivered."""
        stock = self._prefetch * workers
        self._largest = max(size, self._largest)
        fits = min(self._MOST_PER_WORKER * workers, self.BUDGET // self._largest)
        self._window = window = max(stock, min(fits, max(stock, self._window) * (1 + waited)))
        # Orders that go out in groups cost fewer system calls.
        return window - on_order if window - on_order > (window - stock) // 4 else 0
