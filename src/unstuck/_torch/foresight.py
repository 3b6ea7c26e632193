"""Decides whether reading further ahead than stock could change results."""

from __future__ import annotations

from typing import Any

from torch.utils import data

from unstuck._child.survey import Survey

_PREDICTABLE = (data.SequentialSampler, data.DistributedSampler, range)


def is_predictable(index_sampler: Any) -> bool:
    """Whether its indices are fixed once the first has been drawn, and drawing touches nothing."""
    sampler = index_sampler.sampler if type(index_sampler) is data.BatchSampler else index_sampler
    if type(sampler) is data.RandomSampler:
        # With the user's generator it draws again as it runs out, which must not happen sooner.
        return sampler.generator is None
    return type(sampler) in _PREDICTABLE


def hears_from_outside(dataset: Any, collate_fn: Any, forked: bool) -> bool:
    """Whether the training loop can reach into running workers, as through shared memory."""
    survey = Survey({"dataset": dataset, "collate_fn": collate_fn})
    tensors = [place.value for place in survey.of_family("tensor")]
    shared = any(t.is_shared() and (forked or t.numel() <= 64) for t in tensors if not t.is_sparse)
    handles = [p for p in survey.of_family("handle") if "unstuck" not in type(p.value).__module__]
    return shared or bool(handles)
