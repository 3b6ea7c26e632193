"""Digests a streamed dataset's first batches in a rank, to find ranks that train on the same."""

from __future__ import annotations

import gc
import hashlib
import operator
import sys
from collections.abc import Callable
from typing import Any

from unstuck._core.frames import Frame
from unstuck._diagnose import known
from unstuck._diagnose.collectives import runs
from unstuck._os.stacks import source_line, users_running_frame
from unstuck._report.text import place

BATCHES = 4
_MOST_PASSES = 8
_MOST_BYTES = 1 << 27  # of one tensor


class Streams:
    """`made` counts the rank's collectives. `tell` gets the facts of the stream it trains on."""

    def __init__(self, made: Callable[[], int], tell: Callable[[dict[str, Any]], None]) -> None:
        self._made, self._tell = made, tell
        self._passes: dict[int, tuple[list[int], list[list[int]]]] = {}  # by the dataset's id
        self._passes_left = _MOST_PASSES

    def see(self, dataset: object, taken: int, batch: object) -> None:
        if taken == 1 and self._passes_left:
            self._passes_left -= 1
            self._passes[id(dataset)] = self._counts(), []
        if id(dataset) not in self._passes:
            return
        before, digests = self._passes[id(dataset)]
        if taken == len(digests) + 1 <= BATCHES:
            from unstuck._watch.worker.batches import part_digests

            digests.append(part_digests(batch, _MOST_BYTES))
        # With accumulation, the first collective comes late.
        elif taken > BATCHES and taken.bit_count() <= 2 and self._has_trained(before):
            del self._passes[id(dataset)]
            # Constant data looks the same however it is split.
            if len(digests) == BATCHES and digests.count(digests[0]) < BATCHES:
                self._end_pass(type(dataset), digests)

    def _counts(self) -> list[int]:
        """Of collectives, and of the nodes that autograd has made in this thread."""
        return [self._made(), sys.modules["torch"].autograd._get_sequence_nr()]

    def _has_trained(self, before: list[int]) -> bool:
        return all(map(operator.gt, self._counts(), before))

    def _end_pass(self, kind: type, digests: list[list[int]]) -> None:
        from unstuck._loader.epochs import is_evaluating

        if is_evaluating(sys._getframe()) or not (found := _averaging()):
            return
        self._passes, self._passes_left = {}, 0
        loop, row = (
            users_running_frame(sys._getframe()),
            known.find(map(_at, kind.__mro__), "stream"),
        )
        self._tell(
            {
                "digest": hashlib.sha256(repr(digests).encode()).hexdigest()[:16],
                "wrapper": found[0],
                "members": runs(found[1]),
                "dataset": kind.__name__[:100],
                "loop": place(loop, source_line(loop))[:400] if loop else "",
                "fix": row.fix if row else "",
            }
        )


def _at(kind: type) -> Frame:
    return Frame(
        getattr(sys.modules.get(kind.__module__), "__file__", None) or "", 0, kind.__name__
    )


def _averaging() -> tuple[str, list[int]] | None:
    """What averages the gradients of a model in training mode, and over which ranks."""
    rows = {}
    for row in (row for row in known.TABLE if row.role == "averages"):
        module = sys.modules.get(row.file.removesuffix(".py").replace("/", "."))
        kinds = [getattr(module, row.functions)] if module else []
        for kind in kinds:
            kinds += kind.__subclasses__()
            rows[kind] = row
    # Wrapping their constructors would misplace their warnings.
    for wrapper in gc.get_referrers(*rows):
        if found := rows.get(type(wrapper)):
            group, model = operator.attrgetter(*found.reads.replace("self.", "").split())(wrapper)
            if all(each.training for each in (model if type(model) in (list, tuple) else [model])):
                members = sys.modules["torch.distributed"].get_process_group_ranks(group)
                return found.words, sorted(members)
    return None
