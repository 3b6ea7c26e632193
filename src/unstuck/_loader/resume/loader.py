"""`unstuck.StatefulDataLoader`."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Mapping
from typing import Any, TypeVar

from torch.utils.data import Dataset

from unstuck._core.per_object import PerObject
from unstuck._ipc import slot
from unstuck._loader import draws as foresight
from unstuck._loader import private
from unstuck._loader import restore_messages as messages
from unstuck._loader.config import LaneConfig
from unstuck._loader.loader import DataLoader
from unstuck._loader.options import Options
from unstuck._loader.resume import doubts, stored_form
from unstuck._loader.resume.epoch_position import LanePosition
from unstuck._loader.resume.iterator import LoaderPosition, ResumableIterator, length_of
from unstuck._loader.resume.sampling import Sampling
from unstuck._loader.worker.lane import Lane
from unstuck.errors import OptionError

_Item = TypeVar("_Item", covariant=True)
_iterators = PerObject[weakref.WeakSet[ResumableIterator]]()


def _with_exact(signature: inspect.Signature) -> inspect.Signature:
    exact = inspect.Parameter("exact", inspect.Parameter.KEYWORD_ONLY, default=True)
    return signature.replace(parameters=[*signature.parameters.values(), exact])


class StatefulDataLoader(DataLoader[_Item]):
    """A DataLoader that can be saved at any batch, and goes on with the very same batches.

    It is a class of its own because Lightning and accelerate act, unasked, on any loader that has
    state_dict(). See docs/resume.md.

    A state that cannot be restored exactly is refused, unless `exact` is False.
    """

    exact = True  # A loader that an earlier release pickled has no such attribute.

    def __init__(
        self, dataset: Dataset[_Item], *arguments: Any, exact: bool = True, **options: Any
    ) -> None:
        self.exact = exact
        super().__init__(dataset, *arguments, **options)

    # Frameworks rebuild a loader from the arguments that its signature names.
    __init__.__signature__ = _with_exact(inspect.signature(DataLoader.__init__))  # type: ignore[attr-defined]

    def _options(self) -> Options:
        options = super()._options()
        if not isinstance(self.exact, bool):
            raise OptionError(f"exact must be True or False, not {self.exact!r}")
        if options.threads and private.is_iterable_kind(self):
            raise OptionError("a stream cannot be resumed on threads: they share their state")
        return options

    @property
    def _loader_position(self) -> LoaderPosition:
        return vars(self).setdefault("_kept_place", LoaderPosition())  # type: ignore[no-any-return]

    def make_iterator(self) -> Any:
        iterator = ResumableIterator(self, self._options(), self._history, self._loader_position)
        _iterators.setdefault(self, weakref.WeakSet()).add(iterator)
        return iterator

    def _config(self) -> dict[str, Any]:
        options, iterable = self._options(), private.is_iterable_kind(self)
        dataset: Any = self.dataset
        sampler = private.index_sampler(self)
        is_independent = iterable or options.seed_per_item or foresight.is_predictable(sampler)
        return {
            "iterable": iterable,
            "length": len(dataset) if not iterable and hasattr(dataset, "__len__") else None,
            "batch_size": self.batch_size,
            "drop_last": self.drop_last,
            "sampler": type(getattr(sampler, "sampler", sampler)).__name__,
            "seed_per_item": options.seed_per_item,
            "workers": None if options.seed_per_item else self.num_workers,
            "threads": options.threads,
            "persistent": self.persistent_workers,
            "skip": options.skip,
            # It decides how far a sampler has drawn from its generator.
            "prefetch": None if is_independent else options.prefetch,
        }

    def state_dict(self) -> dict[str, Any]:
        """Where the loader stands: just after the last batch that it delivered."""
        kept, sampling = self._loader_position, Sampling(self)
        if kept.loaded:
            return stored_form.encode(kept.loaded)
        position, samplers = kept.position, kept.sampler_state(self)
        in_epoch = position is not None and not position.finished
        content: dict[str, Any] = {
            "config": self._config(),
            "random": sampling.random_state(),
            "samplers": {} if in_epoch else sampling.own_state(),
            "sampler_changes": None if in_epoch else samplers.save(),
            "epoch": None,
            "doubt": "" if in_epoch else samplers.doubt,
        }
        if position:
            position.skips = self._history.skips_this_epoch
            content["epoch"] = epoch = position.to_data()
            if in_epoch and epoch["start"]["changes"] and samplers.has_changed_in_epoch():
                epoch["start"] = epoch["start"] | {"changes": None}
            if kept.inline:
                is_over = position.finished or position.count == length_of(self)
                epoch["inline"] = kept.inline.to_data(is_over)
                content["doubt"] = epoch["inline"].pop("doubt") or content["doubt"]
            elif kept.threads:
                content["doubt"] = kept.threads.doubt() or content["doubt"]
        if self.exact and not kept.has_warned and (doubt := content["doubt"] or self._outlook()):
            kept.has_warned, lines = True, messages.will_be_refused(doubt)
            self._options().reporter.warn_once("not_resumable", lines, unchecked=doubt)
        return stored_form.encode(content)

    def _outlook(self) -> str:
        """What would keep a later state from being loaded, as far as that shows so soon."""
        kept, length = self._loader_position, length_of(self)
        found = [kept.inline.outlook(length)] if kept.inline else []
        for lane in kept.position.lanes if kept.position and self.persistent_workers else ():
            for latest in list(lane.checkpoints.recent)[-1:]:
                read = latest.position * self.num_workers
                found.append(doubts.between_epochs(latest, min(1, read / length) if length else 1))
        return next(filter(None, found), "") or kept.sampler_state(self).outlook()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The next iter() goes on from there. `{}` starts afresh.

        The global generators of torch, random and numpy go back to where they were, too.
        """
        is_empty = isinstance(state, Mapping) and not state
        content = None if is_empty else stored_form.decode(state, self._config())
        judge = doubts.Judge(self.exact, self._options().reporter)
        epoch = content and content["epoch"]
        if content:
            judge.accept(content["doubt"])
        for lane in epoch["lanes"] if epoch and self.exact else ():
            judge.accept(LanePosition.from_data(lane).doubt())
        kept = self._loader_position
        while iterators := _iterators.get(self):
            iterators.pop().supersede()
        self.forget_iterator()
        kept.loaded = kept.position = None
        # What lies between epochs comes back at once, so that set_epoch() and its like then count.
        if epoch and epoch["inline"] and "end" in epoch["inline"]:
            self._restore_dataset(epoch["inline"]["end"], judge)
        if content and (not epoch or epoch["finished"]):
            sampling = Sampling(self)
            if not (epoch and self.persistent_workers):  # Those draw their last epoch again first.
                kept.sampler_state(self).restore(content["sampler_changes"])
            sampling.set_random_state(content["random"])
            sampling.load_samplers(content["samplers"])
        kept.loaded = content

    def _restore_dataset(self, end: dict[str, Any], judge: doubts.Judge) -> None:
        iterable, batched = private.is_iterable_kind(self), self.batch_sampler is not None
        config = LaneConfig(
            self.dataset, self.collate_fn, None, iterable, batched, False, 1, 0, None, stateful=True
        )
        lane = Lane(0, config, slot.Fields())
        self._loader_position.inline_state(lane, judge).restore_checked(end)
