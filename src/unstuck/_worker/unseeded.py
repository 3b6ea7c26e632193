"""Finds the random generators that imports made without a seed, to reseed them in each fork."""

from __future__ import annotations

import contextlib
import functools
import pickle
import random
import sys
from collections.abc import Iterator
from typing import Any

_GLOBAL: random.Random = random.random.__self__  # type: ignore[attr-defined]


class Unseeded:
    def __init__(self) -> None:
        self._pythons: dict[int, random.Random] = {id(_GLOBAL): _GLOBAL}
        self._numpys: list[Any] = []
        self._entropy: set[int] = set()  # what the system gave, which numpy keeps as the seed
        self._global_state = _GLOBAL.getstate()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        module: Any = random
        kind = module.Random
        seed, setstate, urandom = kind.seed, kind.setstate, module._urandom
        global_seed = module.seed

        @functools.wraps(seed)
        def noting_seed(generator: Any, a: Any = None, version: int = 2) -> None:
            self._pythons.pop(id(generator), None)
            if a is None:
                self._pythons[id(generator)] = generator
            seed(generator, a, version)

        @functools.wraps(setstate)
        def noting_state(generator: Any, state: Any) -> None:
            # A copy of an unseeded generator is unseeded too.
            if all(o is generator or o.getstate() != state for o in self._pythons.values()):
                self._pythons.pop(id(generator), None)
            setstate(generator, state)

        def noting_entropy(size: int) -> bytes:
            data: bytes = urandom(size)
            self._entropy.add(int.from_bytes(data, "big"))
            return data

        kind.seed, kind.setstate, module._urandom = noting_seed, noting_state, noting_entropy
        module.seed = _GLOBAL.seed
        try:
            yield
        finally:
            kind.seed, kind.setstate, module._urandom = seed, setstate, urandom
            module.seed = global_seed
            self._global_state = _GLOBAL.getstate()

    def find_numpys(self, new_objects: list[Any]) -> bool:
        """False if one has been drawn from or set since, as those two cannot be told apart."""
        module = sys.modules.get("numpy.random")
        if module is None:
            return True
        for bits in [o for o in new_objects if issubclass(type(o), module.BitGenerator)]:
            self._numpys.append(bits)
            if self._lacks_seed(bits) and bits is not module.mtrand._rand._bit_generator:
                untouched = type(bits)(bits._seed_seq)
                if pickle.dumps(untouched.state) != pickle.dumps(bits.state):
                    return False
        return True

    def _lacks_seed(self, bits: Any) -> bool:
        entropy = getattr(bits._seed_seq, "entropy", None)
        return isinstance(entropy, int) and entropy in self._entropy

    def reseed(self) -> None:
        _GLOBAL.setstate(self._global_state)  # a fork reseeds it, even if an import seeded it
        for generator in list(self._pythons.values()):
            random.Random.seed(generator)
        for bits in filter(self._lacks_seed, self._numpys):
            bits.__init__()
        torch = sys.modules.get("torch")
        # torch seeds itself with 64 bits from the system. Seeds in code fit in 32, for numpy.
        if torch and torch.initial_seed() >> 32:
            torch.default_generator.seed()
