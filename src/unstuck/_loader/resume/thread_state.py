"""Tells whether a loader on threads has any state but its position, which is all that is saved."""

from __future__ import annotations

import types

from unstuck._inspect import generators, kinds
from unstuck._inspect.bytecode import names_in
from unstuck._inspect.changes import Baseline, Snapshot
from unstuck._inspect.walk import ObjectWalk
from unstuck._loader import restore_messages as messages
from unstuck._loader.draws import Draws
from unstuck._loader.request import BatchRequest
from unstuck._loader.worker.lane import Lane
from unstuck._loader.worker.looks import compare, describe, look_at

_DRAWING_IN_TORCH = {
    *("rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like", "normal"),
    *("bernoulli", "binomial", "multinomial", "poisson", "distributions", "rsample", "dropout"),
    *("uniform_", "normal_", "random_", "bernoulli_", "exponential_", "geometric_", "cauchy_"),
    *("log_normal_", "dropout1d", "dropout2d", "dropout3d", "gumbel_softmax", "rrelu"),
}


def _generators_within_reach(walk: ObjectWalk) -> set[str]:
    """The global ones that its code could draw from, that of libraries' transforms included."""
    names, found = set(walk.names), generators.global_generators()
    for thing in {id(ref.value): ref.value for ref in walk.references}.values():
        bases = kinds.ancestors(thing) if issubclass(type(thing), type) else ()
        for each in [thing, *(member for b in bases for member in kinds.members(b).values())]:
            function = each.__func__ if type(each) in (staticmethod, classmethod) else each
            if type(function) is types.FunctionType and function.__name__ != "__init__":
                names.update(names_in(function.__code__))
        if type(thing) is types.ModuleType:
            names.add(thing.__name__.rpartition(".")[2])
        elif type(thing) is types.BuiltinFunctionType:
            names.add(thing.__name__)
    held = {id(ref.value) for ref in walk.references}
    named = {"random", "numpy"} if "random" in names else set()
    named |= {"torch"} if names & _DRAWING_IN_TORCH else set()
    return named | {name for name, generator in found.items() if id(generator) in held}


class ThreadState:
    """Threads read ahead and share their dataset, so no moment of it belongs to one batch."""

    def __init__(self, lanes: list[Lane], earlier: ThreadState | None) -> None:
        self._lanes = lanes
        self._doubt: str = earlier._doubt if earlier else ""
        # What worker_init_fn sets is no state, so then the first look waits for the first batch.
        self._baseline = None if lanes[0].config.worker_init_fn else Baseline(self._look())
        self._is_starting = False
        self._random: dict[str, bytes] = {}

    def _look(self) -> Snapshot:
        first, *others = self._lanes
        roots = {"dataset": first.dataset, "collate_fn": first.config.collate_fn}
        roots |= {f"worker {lane.number}'s dataset": lane.dataset for lane in others}
        return look_at(ObjectWalk(roots, 40_000, 4_000_000, True, reads_tables=True), thorough=True)

    def watch(self, draws: Draws, is_predictable: bool) -> None:
        """Note the global generators after the sampler has drawn from them."""
        record, first = draws.after_draw, draws.count + 1

        def after_draw(request: BatchRequest) -> None:
            if record:
                record(request)
            if self._is_starting and (request.number < first or not is_predictable):
                self._random = generators.get_global_state()

        draws.after_draw, self._is_starting = after_draw, True

    def after_first_batch(self) -> None:
        if self._random and self._random != generators.get_global_state():
            self._doubt = messages.ON_THREADS + messages.DRAWS
        self._baseline = self._baseline or Baseline(self._look())
        self._is_starting = False

    def doubt(self) -> str:
        if self._baseline and not self._doubt:
            look, now = self._look(), generators.get_global_state()
            _, moved, doubts = compare(self._baseline, look)
            changed = [(ref, "changes as items are read") for ref in moved]
            if doubt := describe(changed + doubts):
                self._doubt = messages.ON_THREADS + doubt
            # After the first batch, a draw of the threads cannot be told from one of training.
            drawn = {name for name, state in self._random.items() if state != now[name]}
            if drawn and not doubt and drawn & _generators_within_reach(look.walk):
                self._doubt = messages.ON_THREADS + messages.MAY_DRAW
        return self._doubt
