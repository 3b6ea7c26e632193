"""Tells whether drawing from a sampler sooner could change its indices."""

from __future__ import annotations

from typing import Any

from torch.utils import data

_PREDICTABLE = (data.SequentialSampler, data.DistributedSampler, range)


def is_predictable(index_sampler: Any) -> bool:
    """Whether its indices are fixed once the first has been drawn, and drawing touches nothing."""
    sampler = index_sampler.sampler if type(index_sampler) is data.BatchSampler else index_sampler
    if type(sampler) is data.RandomSampler:
        # With the user's generator it draws again as it runs out, which must not happen sooner.
        return sampler.generator is None
    return type(sampler) in _PREDICTABLE
