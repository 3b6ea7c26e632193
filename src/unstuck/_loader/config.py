"""What the parent tells a lane: once, and with each batch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from unstuck._report.trace import Trace

# Where an error arose, if not in the item at an offset of 0 or more
IN_BATCH, IN_COLLATE, IN_PICKLING, IN_SETUP = range(-1, -5, -1)


@dataclass
class LaneConfig:
    dataset: Any
    collate_fn: Callable[[Any], Any]
    worker_init_fn: Callable[[int], None] | None
    iterable: bool
    batched: bool
    drop_last: bool
    lanes: int
    base_seed: int
    shared_seed: int | None
    skip: bool = False
    retries: int = 0
    retry_on: tuple[type[BaseException], ...] = ()
    seed_per_item: bool = False
    max_memory: int | None = None
    stateful: bool = False
    may_go_inline: bool = False  # whether "auto" may move into the main process
    examines: bool = False  # whether its workers look for wrong data
    replays: bool = False  # whether batches may be read again, and so need digests and checkpoints
    persistent: bool = False
    profile: bool = False
    trace: Trace | None = None

    @property
    def detailed(self) -> bool:
        return self.skip or self.seed_per_item


class Order(NamedTuple):
    indices: Any
    seed: int = 0  # the epoch's seed
    first: int = 0  # the place of its first item in the epoch
    spare: tuple[Any, ...] = ()  # stand-ins, for a batch with no good item
    dropped: frozenset[int] = frozenset()  # offsets that kill or stall their worker
    singly: bool = False  # whether to read items one by one, to find such an offset


def index_at(order: Order, batched: bool, offset: int) -> Any:
    return [*(order.indices if batched else [order.indices]), *order.spare][offset]


def users_parts(holder: Any) -> dict[str, Any]:
    """What of the user's a loader, or its `LaneConfig`, gives to workers."""
    return {name: getattr(holder, name) for name in ("dataset", "collate_fn", "worker_init_fn")}
