"""Carries a pool's tasks to its workers, and their outcomes back."""

from __future__ import annotations

import math
import pickle
from collections.abc import Callable
from typing import Any

from unstuck._core import dispatch
from unstuck._report import pool as words
from unstuck._runtime.crew import Crew
from unstuck._runtime.seat import Seat
from unstuck._runtime.task import Task
from unstuck._wire import frames, parcel, slot
from unstuck._wire.link import Message
from unstuck._wire.packer import Packer

_LARGEST_SENT_AHEAD = 8 << 20  # bytes; a second such task would only wait in a block of its own


class Courier:
    def __init__(self, crew: Crew, shares: dispatch.Dispatch[Task]) -> None:
        self._crew, self._dispatch, self._fence = crew, shares, slot.Fence()
        self._packer = Packer(crew.launcher.definitions, copy_tensors=False)
        self.ended: list[tuple[Callable[..., None], Any, Any]] = []  # for tell_front_ends()

    def send(self, seat: Any, count: int, now: float) -> None:
        link, queue = seat.worker.link, self._dispatch.queue
        pack, definitions = self._packer.pack, self._crew.launcher.definitions
        # Most tasks call the same function as the last, so it is named only once.
        current, name = object(), None
        for _ in range(count):
            try:
                task = queue.popleft()
            except IndexError:
                break
            if task.is_cancelled():
                continue
            try:
                request = task.request
                if task.kind == frames.CALL:
                    if request[0] is not current:
                        name, current = self._packer.by_name(request[0]), request[0]
                        link.post(frames.FUNCTION, body=name or b"")
                    if name:
                        request = request[1:]
                packed = pack(request)
                if definitions.wanted or definitions.count != seat.worker.definitions:
                    definitions.settle()
                    self._crew.define(seat.worker)
            except BaseException as error:
                self.ended.append((task.fail, task.unsendable(error), None))
                continue
            self._dispatch.give(seat, task, now)
            task.seat = seat
            link.post_packed(task.kind, task.serial, task.number, packed)
            if packed.spans or len(packed.stream) > parcel.INLINE_LIMIT:
                task.size = packed.size()
                seat.occupied |= task.size > _LARGEST_SENT_AHEAD
                break  # the other workers should not wait while more are copied for this one
        link.flush()

    def take_back(self, seat: Any) -> None:
        fields = seat.worker.fields
        if seat.held and seat.held[-1].serial > fields[slot.TASK]:
            fields[slot.REVOKED] = seat.sent
            self._fence()
            for task in self._dispatch.take_back(seat, fields[slot.TASK]):
                task.seat = None

    def hear(self, seat: Seat, messages: list[Message], now: float) -> int:
        """Returns how many tasks they answer."""
        held, ended = seat.held, self.ended
        count = nanoseconds = 0
        for kind, serial, took, body in messages:
            if kind >= frames.RESULT:
                task = held.popleft()
                count, nanoseconds = count + 1, nanoseconds + took
                try:
                    if kind == frames.ERROR:
                        ended.append((task.fail, task.error_for(*pickle.loads(body)), None))
                    elif type(body) is bytes:
                        ended.append((task.succeed, pickle.loads(body), took / 1e9))
                    else:
                        task.size += body.size
                        ended.append((task.succeed, body.load(), took / 1e9))
                except BaseException as error:
                    ended.append((task.fail, task.unreadable(error), None))
            elif kind == frames.READY:
                seat.open = not seat.leaving
            elif kind == frames.NOTE:
                lines = words.recycled(seat.worker.name, serial)
                self._crew.reporter.say("recycle", lines, shown=False, memory=serial)
                seat.quota = -math.inf
            elif held and held[0].serial == serial:  # declined, though it seemed to have begun
                held[0].seat = None
                seat.quota += 1
                self._dispatch.queue.appendleft(held.popleft())
        if count:
            self._dispatch.measured(seat, count, nanoseconds / 1e9, now)
        return count

    def tell_front_ends(self) -> None:
        """With no lock held, since they run the user's callbacks."""
        ended, self.ended = self.ended, []
        ended.reverse()
        while ended:  # each result is let go of as soon as it has been handed over
            tell, outcome, detail = ended.pop()
            tell(outcome, detail)
