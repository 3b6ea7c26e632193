"""`unstuck.StatefulDataLoader`."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any, TypeVar

from unstuck._loader import draws as foresight
from unstuck._loader import private
from unstuck._loader.loader import DataLoader
from unstuck._loader.options import Options
from unstuck._loader.resume import stored_form
from unstuck._loader.resume.iterator import LoaderPosition, ResumableIterator
from unstuck._loader.resume.sampling import Sampling
from unstuck.errors import OptionError

_Item = TypeVar("_Item", covariant=True)
_iterators: weakref.WeakKeyDictionary[Any, weakref.WeakSet[ResumableIterator]]
_iterators = weakref.WeakKeyDictionary()


class StatefulDataLoader(DataLoader[_Item]):
    """A DataLoader that can be saved at any batch, and goes on with the very same batches.

    It is a class of its own because Lightning and accelerate act, unasked, on any loader that has
    state_dict(). See docs/resume.md.
    """

    def _options(self) -> Options:
        options = super()._options()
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
        loader_position, sampling = self._loader_position, Sampling(self)
        if loader_position.loaded:
            return stored_form.encode(loader_position.loaded)
        if loader_position.position:
            loader_position.position.skips = self._history.skips_this_epoch
        in_epoch = loader_position.position and not loader_position.position.finished
        return stored_form.encode(
            {
                "config": self._config(),
                "random": sampling.random_state(),
                "samplers": {} if in_epoch else sampling.own_state(),
                "epoch": loader_position.position and loader_position.position.to_data(),
            }
        )

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The next iter() goes on from there. `{}` starts afresh.

        The global generators of torch, random and numpy go back to where they were, too.
        """
        is_empty = isinstance(state, Mapping) and not state
        content = None if is_empty else stored_form.decode(state, self._config())
        for iterator in list(_iterators.pop(self, ())):
            iterator.supersede()
        self.forget_iterator()
        self._loader_position.loaded, self._loader_position.position = content, None
        if content and (not content["epoch"] or content["epoch"]["finished"]):
            sampling = Sampling(self)
            sampling.set_random_state(content["random"])
            sampling.load_samplers(content["samplers"])
