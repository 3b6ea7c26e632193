"""Wrong data that shows only from one epoch to the next, and the loop that reads a loader."""

from __future__ import annotations

import contextlib
import dis
import sys
import traceback
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import FrameType, FunctionType
from typing import Any

import torch
from torch.utils.data import DistributedSampler

from unstuck._core.frames import Frame
from unstuck._core.per_object import PerObject
from unstuck._inspect.bytecode import names_in
from unstuck._inspect.kinds import attributes
from unstuck._inspect.walk import is_scalar, users_modules
from unstuck._loader.config import LaneConfig
from unstuck._os.stacks import origin, users_running_frame
from unstuck._report.output import Reporter
from unstuck._wrong_data import messages
from unstuck._wrong_data.evidence import Drew, where_fact

Draws = dict[str, dict[int, Drew]]  # by the generator's path, and the lane
_EXAMINED_EPOCHS = 4
_WITHOUT_GRADIENTS = {"no_grad", "inference_mode"}
_LOOP_WITHIN = 32  # instructions
_TRAINS = {"backward", "step", "train"}


@dataclass
class Epoch:
    """One pass of fresh workers over a dataset."""

    loader: weakref.ref[Any]
    loop: Frame | None
    base_seed: int
    draws: Draws
    before: Draws = field(default_factory=dict)  # those of the last epoch
    batches: int = 0


_counts = PerObject[int]()  # by loader
_last = PerObject[Epoch]()  # by dataset, since a loader may be made for each epoch


def begin(loader: object, config: LaneConfig, draws: Draws) -> Epoch | None:
    """None once enough of this loader's epochs have been examined."""
    count = _counts[loader] = (_counts.get(loader) or 0) + 1
    if count > _EXAMINED_EPOCHS:
        return None
    epoch = Epoch(
        weakref.ref(loader), users_running_frame(sys._getframe()), config.base_seed, draws
    )
    # A list takes no weak reference, and its collate_fn may have a generator.
    owner = config.dataset if type(config.dataset).__weakrefoffset__ else loader
    last = _last.get(owner)
    # A look at one batch is no epoch, and whoever repeats torch's seed wants the same data again.
    if last and last.base_seed != epoch.base_seed:
        is_same_loop = last.loop == epoch.loop or (last.batches > 1 and last.loader() is loader)
        epoch.before = last.draws if is_same_loop else {}
    _last[owner] = epoch
    return epoch


def has_drawn(dataset: object) -> bool:
    return bool((last := _last.get(dataset)) and last.draws)


def _frames(innermost: FrameType) -> Iterator[FrameType]:
    stack = (frame for frame, _ in traceback.walk_stack(innermost))
    return (frame for frame in stack if origin(frame.f_code.co_filename) in ("user", "library"))


def is_evaluating(innermost: FrameType) -> bool:
    """Whether the loop that reads the loader works without gradients, now or in its body."""
    if not torch.is_grad_enabled():
        return True
    frame = next((f for f in _frames(innermost) if origin(f.f_code.co_filename) == "user"), None)
    if frame is None:
        return False
    steps = list(dis.get_instructions(frame.f_code))
    # The loop may be some instructions ahead, as after `bar = tqdm(enumerate(loader))`.
    ahead = [step for step in steps if step.offset >= frame.f_lasti][:_LOOP_WITHIN]
    loop = next((step for step in ahead if step.opname == "FOR_ITER"), None)
    body = [step for step in steps if loop and loop.offset < step.offset < loop.argval]
    names = {step.argval for step in body if step.opcode in dis.hasname}
    if "set_grad_enabled" in names:  # One loop serves both phases.
        return True
    if _TRAINS.intersection(_methods(body)) or "train" in names:
        return False
    before = _methods(step for step in steps if step.offset < frame.f_lasti)
    modes, around = [name for name in before if name in ("eval", "train")], set(_methods(steps))
    only_evaluates = "eval" in around and not around & _TRAINS
    return bool(names & _WITHOUT_GRADIENTS) or modes[-1:] == ["eval"] or only_evaluates


def _methods(steps: Iterable[dis.Instruction]) -> list[str]:
    return [step.argval for step in steps if step.opname in ("LOAD_ATTR", "LOAD_METHOD")]


@dataclass
class _Passes:
    """A sampler's passes, all of which had the same epoch and seed."""

    setting: dict[str, object]
    loops: list[Frame | None] = field(default_factory=list)
    is_settled: bool = False
    warning: list[str] | None = None


_passes = PerObject[_Passes]()  # by sampler
_PASSES_OF_ONE_EPOCH = 4  # as many as a program that does call set_epoch may make between calls
_first_passes = PerObject[_Passes]()  # of samplers, by their dataset
_DETERMINISTIC = {
    *("super", "__iter__", "iter", "list", "range", "len", "int", "min", "max", "math", "ceil"),
    *("torch", "Generator", "manual_seed", "randperm", "arange", "repeat_interleave", "tolist"),
    *("dataset", "append", "extend", "AssertionError"),
}
_STORES, _NO_CLOSURE = ("STORE_ATTR", "STORE_GLOBAL"), ((), ("__class__",))


def shuffling_sampler(loader: Any) -> Any:
    """The loader's DistributedSampler, if only its epoch and seed decide its order."""
    level = [attributes(loader).get(name) for name in ("batch_sampler", "sampler")]
    level = [level[0] if level[0] is not None else level[1]]
    for _ in range(4):
        for sampler in level:
            if issubclass(type(sampler), DistributedSampler) and _goes_by_its_epoch(sampler):
                return sampler if attributes(sampler).get("shuffle") else None
        # Any other wrapper may shuffle by itself.
        wrappers = [s for s in level if type(s).__name__ in ("BatchSampler", "BatchSamplerShard")]
        level = [attributes(s).get(n) for s in wrappers for n in ("batch_sampler", "sampler")]
    return None


def _goes_by_its_epoch(sampler: Any) -> bool:
    """Whether a subclass's __iter__ uses nothing that could give another order in one epoch."""
    plain = {name for name, value in attributes(sampler).items() if is_scalar(value)}
    for base in type(sampler).__mro__:
        method = vars(base).get("__iter__")
        if method is DistributedSampler.__iter__:
            return True
        if method is not None:
            if type(method) is not FunctionType or method.__code__.co_freevars not in _NO_CLOSURE:
                return False
            names = set(names_in(method.__code__))
            steps = list(dis.get_instructions(method))
            if names - plain - _DETERMINISTIC or any(s.opname in _STORES for s in steps):
                return False
            draws = sum(step.argval == "randperm" for step in steps)
            if "__iter__" not in names or draws:
                keywords = [c for c in method.__code__.co_consts if type(c) is tuple]
                is_seeded = {"Generator", "manual_seed", "epoch"} <= names
                return draws == 1 and is_seeded and any("generator" in c for c in keywords)
    return False


def check_sampler(loader: Any, reporter: Reporter) -> None:
    """Call as each epoch begins."""
    with contextlib.suppress(Exception):  # Looking must not fail the job.
        if (sampler := shuffling_sampler(loader)) is not None:
            setting = {k: v for k, v in attributes(sampler).items() if is_scalar(v)}
            if _passes.get(sampler):  # Then its dataset gets no new sampler for each epoch.
                if first := _first_passes.get(attributes(sampler).get("dataset")):
                    first.is_settled = True
            elif torch.is_grad_enabled():
                with contextlib.suppress(TypeError):  # A list or a range cannot be followed.
                    _count_new_sampler(sampler, setting, reporter)
            passes = _passes.setdefault(sampler, _Passes(setting))
            passes.is_settled |= bool(passes.setting != setting)
            if not passes.is_settled and torch.is_grad_enabled():
                _count_pass(passes, type(sampler).__name__, reporter)


def _count_new_sampler(sampler: Any, setting: dict[str, object], reporter: Reporter) -> None:
    """A sampler may be made for each epoch. So it may for each trial, which is no fault."""
    frame, dataset = sys._getframe(1), attributes(sampler).get("dataset")
    passes = _first_passes.setdefault(dataset, _Passes(setting))
    if passes.is_settled:
        return
    passes.loops.append(loop := users_running_frame(frame))
    codes = [each.f_code for each in _frames(frame) if origin(each.f_code.co_filename) == "user"]
    names = {name for c in codes for name in (*c.co_names, *c.co_varnames, *c.co_cellvars)}
    passes.is_settled = passes.setting != setting or len(passes.loops) > 16
    if not passes.is_settled and passes.loops.count(loop) > 2:
        passes.is_settled = True
        if "epoch" in names and "set_epoch" not in names and not is_evaluating(frame):
            lines = messages.same_order(type(sampler).__name__, loop)
            reporter.warn_once("same_order", lines, where=where_fact(loop))


def _count_pass(passes: _Passes, name: str, reporter: Reporter) -> None:
    frame = sys._getframe(1)  # A frame that held itself would keep the iterator alive.
    loop = users_running_frame(frame)
    passes.loops.append(loop)
    if any("set_epoch" in each.f_code.co_names for each in _frames(frame)):
        is_repeated = len(passes.loops) > _PASSES_OF_ONE_EPOCH
    else:  # A pass from another line may be a look at the data.
        is_repeated = passes.loops.count(loop) > 1 or len(passes.loops) > 2
    if is_repeated:
        passes.is_settled = True
        if not is_evaluating(frame):
            passes.warning = messages.same_order(name, loop)
            reporter.warn_once("same_order", passes.warning, where=where_fact(loop))


def sampler_warning(loader: Any) -> list[str] | None:
    """What the epochs so far have shown, or else that no code is in sight to tell the sampler."""
    if (sampler := shuffling_sampler(loader)) is None:
        return None
    if (passes := _passes.get(sampler)) and passes.is_settled:
        return passes.warning
    frame = sys._getframe(1)
    if attributes(sampler).get("epoch") or is_evaluating(frame) or _may_set_epoch():
        return None
    return messages.same_order(type(sampler).__name__, None)


_TRAINERS = (
    *("lightning", "pytorch_lightning", "lightning_fabric", "accelerate", "transformers"),
    *("ignite", "mmengine", "composer", "deepspeed", "ray.train", "catalyst", "monai"),
)


def _may_set_epoch() -> bool:
    if any(name in sys.modules for name in _TRAINERS):
        return True
    for module in users_modules().values():
        try:
            with open(vars(module)["__file__"], "rb") as file:
                if b".set_epoch" in file.read():
                    return True
        except (KeyError, OSError):  # A notebook's later cells cannot be read.
            return True
    return False
