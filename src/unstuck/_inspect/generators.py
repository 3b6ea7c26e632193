"""Reads and sets the state of the random generators of Python, numpy and torch."""

from __future__ import annotations

import array
import functools
import io
import pickle
import random
import sys
from collections.abc import Callable
from typing import Any

from unstuck._ipc.names import being_imported
from unstuck._os.views import ALL_MEMORY

_MT19937_BYTES = 4 * (624 + 1)  # its words, and the position in them


def get_state(generator: Any) -> bytes:
    if isinstance(generator, random.Random):
        version, words, spare = generator.getstate()
        state: Any = version, array.array("I", words).tobytes(), spare
    elif hasattr(generator, "bit_generator"):
        state = _plain(generator.bit_generator.state)
    elif hasattr(generator, "initial_seed"):
        tensor = generator.get_state()
        state = bytes(ALL_MEMORY[tensor.data_ptr() : tensor.data_ptr() + tensor.numel()])
    else:
        state = _plain(generator.get_state(legacy=False))
    return pickle.dumps(state, 4)


def set_state(generator: Any, saved: bytes) -> None:
    state = load_plain(saved)
    if isinstance(generator, random.Random):
        generator.setstate((state[0], tuple(array.array("I", state[1])), state[2]))
    elif hasattr(generator, "bit_generator"):
        generator.bit_generator.state = _with_arrays(state)
    elif hasattr(generator, "initial_seed"):
        torch = sys.modules["torch"]
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    else:
        generator.set_state(_with_arrays(state))


def global_generators(may_import: bool = True) -> dict[str, Any]:
    """The generators behind the module-level functions of whichever libraries are imported.

    numpy imports its `random` at first use, which is now if `may_import`.
    """
    found = {"random": random.random.__self__}  # type: ignore[attr-defined]
    if torch := _imported("torch"):
        found["torch"] = torch.default_generator
    numpy = may_import and sys.modules.get("numpy")
    if numpys := numpy.random if numpy else _imported("numpy.random"):
        found["numpy"] = numpys.mtrand._rand
    return found


def _imported(name: str) -> Any:
    """None for a module that is half imported, as it stays in a worker that was forked meanwhile.

    To use numpy's would wait for ever for its import lock, and torch's generator would crash.
    """
    module = sys.modules.get(name)
    return None if being_imported(module) else module


def is_global(thing: object) -> bool:
    return any(thing is generator for generator in global_generators(may_import=False).values())


def get_global_state() -> dict[str, bytes]:
    return {name: get_state(generator) for name, generator in global_generators().items()}


def set_global_state(states: dict[str, bytes]) -> None:
    for name, generator in global_generators().items():
        if name in states:
            set_state(generator, states[name])


def hold_global_state() -> Callable[[], None]:
    """Returns what puts it back. Quicker than the two above, as nothing is made portable."""
    torch, numpy = sys.modules["torch"], sys.modules.get("numpy")
    pythons, torchs = random.getstate(), torch.get_rng_state()
    restore_numpy = _hold_numpy(numpy.random) if numpy else None

    def restore() -> None:
        random.setstate(pythons)
        torch.set_rng_state(torchs)
        if restore_numpy:
            restore_numpy()

    return restore


def _hold_numpy(module: Any) -> Callable[[], None]:
    """get_state() and set_state() take 60 µs each, which is more than a small batch does."""
    bits: Any = module.get_bit_generator() if hasattr(module, "get_bit_generator") else None
    if type(bits) is not module.MT19937:
        return functools.partial(module.set_state, module.get_state(legacy=False))
    address = bits.ctypes.state_address
    words = bytes(live := ALL_MEMORY[address : address + _MT19937_BYTES])
    normal = module.standard_normal()
    # numpy makes normal values in pairs, and keeps the second for the next call.
    was_spare = bytes(live) == words

    def restore() -> None:
        live[:] = words
        module.set_bit_generator(bits)  # This drops any value that numpy has kept.
        if was_spare:
            module.set_state(module.get_state(legacy=False) | {"has_gauss": 1, "gauss": normal})

    return restore


def _plain(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _plain(value) for key, value in state.items()}
    return (state.dtype.str, state.tobytes()) if getattr(state, "ndim", 0) else state


def _with_arrays(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _with_arrays(value) for key, value in state.items()}
    if isinstance(state, tuple):
        return sys.modules["numpy"].frombuffer(state[1], state[0]).copy()
    return state


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("builtins", "complex"):
            return complex
        raise pickle.UnpicklingError(f"plain data cannot hold {module}.{name}")


def load_plain(data: bytes) -> Any:
    """Runs no code: these bytes may come from a checkpoint loaded with weights_only=True."""
    return _PlainUnpickler(io.BytesIO(data)).load()
