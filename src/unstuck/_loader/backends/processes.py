"""Runs lanes on worker processes, and brings back those that die."""

from __future__ import annotations

import itertools
import pickle
from collections import deque
from typing import Any

from unstuck import _settings as settings
from unstuck._core import sizing
from unstuck._core.events import Death
from unstuck._inspect import generators
from unstuck._ipc import blame, frames, parcel
from unstuck._ipc.link import Message
from unstuck._ipc.packer import Packer
from unstuck._loader import messages as words
from unstuck._loader import raising
from unstuck._loader.backends import replays
from unstuck._loader.backends.lane_state import Step, Track
from unstuck._loader.backends.loader_process import Host, failed_start
from unstuck._loader.backends.start import Start, launcher_for_loader
from unstuck._loader.config import (
    DETAILED,
    FLAT,
    IN_SHARED_DATA,
    IN_SHARING,
    TRACE,
    Recipe,
)
from unstuck._loader.meter import Meter
from unstuck._loader.options import Options
from unstuck._loader.request import Ticket
from unstuck._loader.worker.program import LoaderProgram
from unstuck._loader.wrong_data import Judge
from unstuck._os import limits
from unstuck._supervisor import messages as worker_words
from unstuck._supervisor.group import GRACE, Crew
from unstuck._supervisor.launchers import new_identity
from unstuck._supervisor.start_errors import memory_cause
from unstuck._supervisor.watcher import examine_now
from unstuck._supervisor.worker import Worker
from unstuck.errors import NotRepeatable


class ProcessLanes:
    def __init__(
        self,
        recipe: Recipe,
        options: Options,
        context: Any,
        meter: Meter,
    ) -> None:
        self._recipe, self._options, self._context, self._meter = recipe, options, context, meter
        self._reporter = options.reporter
        self.tracks = [Track(number) for number in range(recipe.lanes)]
        self.is_waiting = self.fits_inline = False
        self._judge = Judge(self._reporter, recipe.dataset, recipe.lanes)
        self._identities: dict[int, Any] = {}
        self._hosts: list[Host] = []
        self._host_of: dict[Worker, Host] = {}
        self._home: dict[int, Host] = {}
        self._backlog: deque[Ticket] = deque()  # for whichever process is free first
        self._memory_kills = self._ticks = 0
        self._may_recycle = True
        self._written: set[str] = set()  # large data that lanes in one process need copies of
        program = LoaderProgram(**vars(recipe), forked=context.get_start_method() == "fork")
        if program.forked:
            generators.global_generators()  # or each worker would import numpy.random
        self._crew = Crew(
            lambda: launcher_for_loader(context, program, options),
            self._reporter,
            options.notice_after,
            self._doing,
        )
        self._packer = Packer(self._crew.launcher.definitions, copy_tensors=True)

    @property
    def width(self) -> int:
        return len(self._hosts) if self._options.auto else len(self.tracks)

    def has_warmed_up(self) -> bool:
        return all(host.delivered for host in self._hosts)

    def start(self, count: int | None = None) -> None:
        start = Start(self._crew, self._hire, self._options, self._meter)
        workers = start.run(settings.worker_count(count or len(self.tracks)))
        if start.cause:
            self._say_fewer(len(workers), start.cause)
        elif len(workers) < len(self.tracks) and not self._recipe.seed_per_item:
            lines = words.lanes_share(len(self.tracks), len(workers))
            self._reporter.warn_once("shared_process", lines, processes=len(workers))
        shares = sizing.share_out(len(self.tracks), len(workers))
        for worker, lanes in zip(workers, shares, strict=True):
            self._open(self._new_host(lanes[:1] if self._recipe.seed_per_item else lanes), worker)
        self.flush()

    def add_process(self) -> bool:
        """Only where any process can take any batch."""
        if self._memory_kills or len(self._hosts) >= settings.worker_count(len(self.tracks)):
            return False
        self._new_host([min(set(range(len(self.tracks))) - set(self._home))])
        return True

    def _new_host(self, lanes: list[int]) -> Host:
        host = Host([self.tracks[lane] for lane in lanes], self._recipe)
        self._hosts.append(host)
        self._home |= dict.fromkeys(lanes, host)
        return host

    def _hire(self, number: int) -> Worker:
        if number not in self._identities:  # a replacement goes by its predecessor's name
            self._identities[number] = new_identity(self._context, daemon=True)
        return self._crew.hire(f"worker {number}", self._identities[number])

    def _open(self, host: Host, worker: Worker | None = None) -> None:
        host.worker = worker = worker or self._hire(host.number)
        worker.name = words.host_name([track.number for track in host.tracks])
        self._host_of[worker] = host
        host.expected, host.answered, host.delivered, host.notes = deque([None]), 0, 0, None
        seconds, batches = self._meter.work()
        starts = {
            track.number: replays.start_of(
                track, self._recipe, self._reporter, seconds / max(1, batches)
            )
            for track in host.tracks
        }
        total = sum(track.steps_to_repeat() for track in host.tracks)
        plans = [plan for track in host.tracks for plan in track.plans[1:]]
        why = next((plan.unchecked for plan in plans if plan.unchecked), "")
        host.progress = replays.ReplayProgress(worker.name, total, why, self._reporter)
        packed = self._packer.pack((starts, self._may_recycle, self._written))
        self._crew.launcher.definitions.settle()
        self._crew.define(worker)
        worker.link.post(frames.OPEN, body=parcel.lay_out(packed, None)[0])
        host.replay = itertools.chain.from_iterable([track.steps() for track in host.tracks])
        self._replay(host)

    def _replay(self, host: Host) -> None:
        if replays.post_steps(host):
            waiting = [ticket for track in host.tracks for ticket in track.waiting]
            for ticket in sorted(waiting, key=lambda ticket: ticket.number):
                self._send(host, ticket)

    def submit(self, ticket: Ticket) -> None:
        if ticket.kind == frames.NEW_EPOCH:
            if self._recipe.seed_per_item:
                ticket.outcome = frames.RESULT
                return
            self.tracks[ticket.lane].ended = False
        self.pack(ticket)
        if self._recipe.seed_per_item:
            self._backlog.append(ticket)
        elif self.tracks[ticket.lane].ended:
            ticket.outcome = frames.END
        else:
            self._assign(ticket)

    def pack(self, ticket: Ticket) -> None:
        detailed = self._recipe.detailed and ticket.kind == frames.FETCH
        request = tuple(ticket.order) if detailed else ticket.order.indices
        try:
            packed = self._packer.pack(request)
        except blame.REFUSALS as error:
            raise blame.refusal(error, ticket.order.indices, "the sampler's index") from error
        self._crew.launcher.definitions.settle()
        ticket.flags = DETAILED * detailed | FLAT * bool(packed.spans)
        ticket.body = parcel.lay_out(packed, None)[0] if packed.spans else packed.stream

    def _assign(self, ticket: Ticket) -> None:
        self.tracks[ticket.lane].waiting.append(ticket)
        host = self._home[ticket.lane]
        if host.worker is None:
            self._open(host)
        elif host.replay is None:
            self._send(host, ticket)

    def _send(self, host: Host, ticket: Ticket) -> None:
        assert host.worker
        self._crew.define(host.worker)
        host.worker.link.post(ticket.kind, ticket.lane, ticket.flags, ticket.body)
        host.expected.append(ticket)

    def flush(self) -> None:
        depth = self._depth() if self._backlog else 0
        while self._backlog:
            host = min(self._hosts, key=lambda host: len(host.tracks[0].waiting))
            if len(host.tracks[0].waiting) >= depth:
                break
            self._backlog[0].lane = host.tracks[0].number
            self._assign(self._backlog.popleft())
        for worker in self._host_of:
            worker.link.flush()

    def _depth(self) -> int:
        """Enough to keep a process busy between two turns of ours, and no more."""
        seconds, batches = self._meter.work()
        return max(self._options.prefetch, 8 * (0 < seconds < 0.002 * batches))

    def wait(self, wanted: Ticket | None, timeout: float) -> None:
        crew = self._crew
        self.is_waiting = True
        ready = crew.wait(min(timeout, crew.tick))
        self.is_waiting = False
        for worker, news in crew.collect(ready):
            host = self._host_of.get(worker)
            if host and isinstance(news, Death):
                self._mourn(host, worker, news)
            elif host and not isinstance(news, Death):
                self._hear(host, worker, news)
        if self._options.item_timeout and crew.ticks != self._ticks:
            self._ticks = crew.ticks
            for worker, host in self._host_of.items():
                host.end_if_overdue(worker, self._options.item_timeout)
        self.flush()

    def _hear(self, host: Host, worker: Worker, messages: list[Message]) -> None:
        for kind, place, digest, body in messages:
            if host.worker is not worker or worker.doomed:  # what it held is another's to do now
                return
            if kind == frames.NOTE:
                host.notes = parcel.Parcel(body).load()
            elif kind == frames.ERROR and place == IN_SHARING:
                raise NotRepeatable(pickle.loads(body).message)
            elif kind == frames.ERROR and place == IN_SHARED_DATA:
                self._written.add(pickle.loads(body).message)
                self._let_go(host, kill=False)
                self._open(host)
            elif kind != frames.READY:
                host.answered += 1
                request = host.expected.popleft()
                if isinstance(request, Ticket):
                    request.outcome, request.place, request.digest = kind, place, digest
                    request.answer = body
                    request.size = len(body) if isinstance(body, bytes) else body.size
                    self._accept(host, request)
                elif request:
                    self._check_step(host, request, (place, digest), body)
        if host.replay and host.worker is worker:
            self._replay(host)

    def _check_step(self, host: Host, step: Step, digests: tuple[int, int], failure: bytes) -> None:
        if not replays.holds(self.tracks[step.lane], step, digests, failure, self._reporter):
            self._let_go(host, kill=True)  # the attempt has moved its state
            self._open(host)
        elif host.progress and step.kind != frames.CHECK:
            host.progress.done += 1
            host.progress.look()

    def _accept(self, host: Host, ticket: Ticket) -> None:
        track = self.tracks[ticket.lane]
        track.waiting.popleft()
        if track.plans:
            who, unchecked = f"worker {track.number}", track.plans[0].unchecked
            replays.say_unchecked(who, unchecked, self._reporter, once=track.lenient)
            track.plans, track.lenient = [], False
        track.ended = ticket.outcome == frames.END
        host.delivered += 1
        host.strikes.forgive()
        notes, host.notes = host.notes, None
        ticket.flags &= ~TRACE
        if not self._recipe.seed_per_item:
            track.record(ticket, notes.get("mark") if notes else None)
        if notes:
            ticket.notes = (ticket.notes or {}) | notes
            self._judge.hear(ticket.lane, notes)
            self.fits_inline = notes.get("fits_inline", self.fits_inline)
            if "outgrown" in notes:
                self._recycle(host, notes["outgrown"])

    def _let_go(self, host: Host, kill: bool) -> None:
        worker, host.worker = host.worker, None
        if worker:
            del self._host_of[worker]
            self._meter.retire(worker.fields)
            if kill:
                worker.kill()
            elif worker in self._crew.workers:
                self._crew.dismiss(worker)
        for track in host.tracks:
            while track.ended and track.waiting and track.waiting[0].kind == frames.FETCH:
                track.waiting.popleft().outcome = frames.END

    def _reopen(self, host: Host) -> None:
        """One with nothing left to do is not replayed, unless it is asked for more."""
        if any(track.waiting for track in host.tracks):
            self._open(host)

    def _recycle(self, host: Host, memory: int) -> None:
        assert host.worker and self._recipe.max_memory
        name, limit = host.worker.name, self._recipe.max_memory
        if host.delivered == 1 and host.answered > 2:  # the replay alone took it over the limit
            self._may_recycle = False
            self._reporter.say("recycle", words.cannot_recycle(name, memory, limit), memory=memory)
        else:
            lines = words.recycled(name, memory, limit)
            self._reporter.say("recycle", lines, shown=False, memory=memory)
        self._let_go(host, kill=False)
        for track in host.tracks:
            track.lenient = True
        self._reopen(host)

    def _mourn(self, host: Host, worker: Worker, death: Death) -> None:
        cause = None if worker.ready else memory_cause(worker, death)
        if worker.verdict or (worker.failure and not (cause and len(self._hosts) > 1)):
            raise failed_start(worker, death)
        loss = host.loss(worker, death)
        self._let_go(host, kill=False)
        self._memory_kills += death.out_of_memory
        if self._memory_kills > 1 and death.out_of_memory:
            cause = "workers keep being killed for lack of memory"
        if cause and len(self._hosts) > 1 and self._options.retries:
            self._merge(host, cause)
            return
        times = host.strikes.strike(loss.spot)
        if not (loss.overdue or host.strikes.is_out(loss.spot)):
            facts = worker_words.death_facts(death)
            self._reporter.say(
                "death", words.replaced(worker.name, death, loss.doing), worker=worker.name, **facts
            )
            if loss.ticket and times == self._options.retries and not death.where:
                loss.ticket.flags |= TRACE
        elif loss.ticket and self._recipe.skip and loss.leave_item_out(self._options.item_timeout):
            self.pack(loss.ticket)
            host.strikes.forgive()
        else:
            raise loss.error(self._recipe, times)
        self._reopen(host)

    def _merge(self, host: Host, cause: str) -> None:
        """Move its lanes to the process that has fewest."""
        self._hosts.remove(host)
        heir = min(self._hosts, key=lambda other: len(other.tracks))
        self._say_fewer(len(self._hosts), cause)
        if self._recipe.seed_per_item:
            self._backlog.extendleft(reversed(host.tracks[0].waiting))
            host.tracks[0].waiting.clear()
            return
        self._let_go(heir, kill=True)
        heir.tracks += host.tracks
        self._home |= {track.number: heir for track in host.tracks}
        self._reopen(heir)

    def _say_fewer(self, count: int, cause: str) -> None:
        lines = worker_words.fewer_processes(len(self.tracks), count, cause, limits.memory_room())
        self._reporter.warn_once(
            "fewer_processes", lines, processes=count, workers=len(self.tracks)
        )

    def _doing(self, worker: Worker) -> str | None:
        host = self._host_of.get(worker)
        return host.describe(worker) if host and host.expected else None

    def batch_of(self, ticket: Ticket) -> Any:
        answer, ticket.answer = ticket.answer, None
        if ticket.outcome == frames.RESULT:
            return parcel.load(answer)
        raise raising.rebuilt(pickle.loads(answer), self._recipe, ticket, self._reporter)

    def explain_wait(self, ticket: Ticket, limit: float) -> list[str]:
        host = self._home.get(ticket.lane)
        worker = host.worker if host else None
        finding = examine_now(worker) if worker else None
        lines = worker_words.timed_out("DataLoader", limit, "timeout", finding)
        return [*lines, f"{worker.name} is {self._crew.describe(worker)}"] if worker else lines

    def workers(self) -> list[Worker]:
        while any(not worker.pid for worker in self._host_of):  # the keeper is about to fork it
            self.wait(None, 0.001)
        return [host.worker for host in self._hosts if host.worker]

    def report(self, done: int, total: int | None) -> None:
        self._crew.publish(done, total)
        self._meter.running |= {
            worker.name: (worker.pid, worker.fields) for worker in self._host_of
        }

    def close(self, at_once: bool, patient: bool) -> None:
        for worker in self._host_of:
            self._meter.retire(worker.fields)
        self._backlog.clear()
        self._crew.close(0.0 if at_once else GRACE, patient)
        self._host_of.clear()
        self._hosts, self._home = [], {}
        for track in self.tracks:
            track.history.close()
            track.waiting.clear()
