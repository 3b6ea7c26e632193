"""Watches the random generators that a worker's code can reach."""

from __future__ import annotations

import ctypes
import random
import sys
import time
import weakref
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from unstuck._core.frames import Frame
from unstuck._inspect import generators
from unstuck._inspect.walk import ObjectWalk, Reference
from unstuck._wrong_data.code import WorkerCode
from unstuck._wrong_data.evidence import Drew

_MOST_STATES = 12
_MOST_WATCHED = 8
_LONGEST_REPLAY = 1 << 19  # words, which take about 3 ms
_WORDS_PER_SECOND = 1 << 20  # A long item may be replayed for longer, at under 1% of its time.
_DRAWING = {
    *("rand", "randn", "randint", "randperm", "randrange", "random", "random_sample", "rvs"),
    *("rand_like", "randn_like", "sample", "resample", "shuffle", "permutation", "choice"),
    *("choices", "integers", "uniform", "uniform_", "normal", "normal_", "gauss", "lognormal"),
    *("standard_normal", "standard_t", "multivariate_normal", "binomial", "multinomial", "beta"),
    *("bernoulli", "poisson", "exponential", "gamma", "dirichlet", "laplace", "geometric"),
    *("triangular", "chisquare", "weibull", "pareto", "zipf", "gumbel", "logistic", "rayleigh"),
}
_OWN_GENERATORS = {"default_rng", "RandomState", "Random", "Generator", "random_state"}
_GLOBAL_NAMES = {"numpy": ("np", "numpy"), "torch": ("torch",), "random": ("random",)}


def _is_seeding(name: str) -> bool:
    return "seed" in name.lower() or name in ("set_state", "setstate", "set_rng_state")


def checksum(generator: Any) -> int:
    return zlib.crc32(generators.get_state(generator))


def own_generators(walk: ObjectWalk, code: WorkerCode, moves: int) -> Iterator[GeneratorWatch]:
    seeds = any(map(_is_seeding, code.names))
    for ref in walk.generators()[:_MOST_WATCHED]:
        # numpy's Generator has no way to be seeded but through its bit generator.
        is_new_style = hasattr(ref.value, "bit_generator")
        may_be_seeded = "bit_generator" in code.names if is_new_style else seeds
        if not may_be_seeded and not generators.is_global(ref.value):
            yield GeneratorWatch(ref, code, moves)


def global_generators(code: WorkerCode, moves: int, names: list[str]) -> Iterator[GeneratorWatch]:
    if names and any(map(_is_seeding, code.names)):
        # To seed Python's generator or torch's, and then draw from numpy's, is a common slip.
        seeded = {use.names[0] for use in code.uses(_is_seeding)}
        is_slip = seeded <= {"random", "torch"} and not code.names.isdisjoint(("np", "numpy"))
        names = [name for name in names if name == "numpy" and is_slip]
    for name, generator in generators.global_generators(may_import=False).items():
        if name in names:
            yield GeneratorWatch(Reference(name, generator, role="root"), code, moves)


def libraries_drawn_from(code: WorkerCode) -> list[str]:
    """Those whose global generator this code may mean to draw from.

    Many a library takes a seed from it and makes no use of that, which harms nobody.
    """
    return [] if _DRAWING.isdisjoint(code.names) else list(_GLOBAL_NAMES)


class GeneratorWatch:
    """It is done after `moves` moves, if the first is proven to have gone on from the start."""

    def __init__(self, ref: Reference, code: WorkerCode, moves: int) -> None:
        self._ref, self._code, self._moves = Reference(ref.path, None, role=ref.role), code, moves
        self._generator = _weakly(ref.value)
        self._start, self._began = generators.get_state(ref.value), time.process_time()
        self._states = [zlib.crc32(self._start)]
        self._first: tuple[Frame | None, bool, bool] | None = None
        self.is_done = False

    def look(self) -> Drew | None:
        ref, states, generator = self._ref, self._states, self._generator()
        self.is_done = generator is None
        if self.is_done or (state := checksum(generator)) == states[-1]:
            return None
        states.append(state)
        if self._first is None:
            self._first = self._line(), *self._how_it_moved(generator)
        where, went_on, may_be_seeded = self._first
        self.is_done = len(states) > (self._moves if went_on else _MOST_STATES)
        kind = "" if ref.role == "root" else type(generator).__name__
        return Drew(ref.path, kind, where, states[0], tuple(states[1:]), went_on, may_be_seeded)

    def _how_it_moved(self, generator: Any) -> tuple[bool, bool]:
        now = time.process_time()
        most = max(_LONGEST_REPLAY, (now - self._began) * _WORDS_PER_SECOND)
        went_on = _went_on(generator, self._start, most)
        # Code that ran for less time than the replay cannot have drawn beyond the replay's end.
        has_jumped = not went_on and now - self._began < time.process_time() - now
        words = self._code.words()
        return went_on, has_jumped or "random_state" in words or any(map(_is_seeding, words))

    def _line(self) -> Frame | None:
        code, ref = self._code, self._ref
        draws = [use for use in code.uses(_DRAWING.__contains__) if use.names[-1] in _DRAWING]
        if ref.role == "root":
            found = [use for use in draws if use.names[0] in _GLOBAL_NAMES[ref.path]]
            if not found and _OWN_GENERATORS.isdisjoint(code.words()):
                # A draw from another library's generator does not explain this one's move.
                others = set(_GLOBAL_NAMES) - {ref.path}
                found = [use for use in draws if code.modules.get(use.names[0]) not in others]
        else:
            name = code.name_of(ref.path) or ""
            found = [use for use in draws if name in use.names] or list(code.uses(name.__eq__))
            found = found or draws  # A partial's argument goes by another name.
        return found[0].where if found else None


def _weakly(generator: Any) -> Callable[[], Any]:
    try:
        return weakref.ref(generator)
    except TypeError:  # It is a native one, which holds nothing but its state.
        return lambda: generator


def _went_on(generator: Any, start: bytes, most: float) -> bool:
    """Whether what it would give next lies within `most` words of the stream from `start`."""
    wanted = _stream(generator, generators.get_state(generator))(4)
    more, done, tail = _stream(generator, start), 0, b""
    while done < most:
        count = min(max(256, done), 1 << 16)
        if wanted in (chunk := tail + more(count)):
            return True
        done, tail = done + count, chunk[-len(wanted) :]
    return False


def _stream(like: Any, state: bytes) -> Callable[[int], bytes]:
    """The raw words of a new generator of the same sort, from this state on."""
    if isinstance(like, random.Random):
        generators.set_state(twin := random.Random(0), state)
        return lambda count: twin.randbytes(4 * count)
    if hasattr(like, "initial_seed"):
        torch = sys.modules["torch"]
        generators.set_state(source := torch.Generator(), state)

        def more(count: int) -> bytes:
            words = torch.empty(count, dtype=torch.int32, device="cpu").random_(generator=source)
            return ctypes.string_at(words.data_ptr(), 4 * count)

        return more
    is_legacy = not hasattr(like, "bit_generator")
    bits = type(like._bit_generator if is_legacy else like.bit_generator)(0)
    generators.set_state(type(like)(bits), state)
    return lambda count: bytes(bits.random_raw(count))
