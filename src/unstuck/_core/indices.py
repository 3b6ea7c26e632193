"""Says which of a sampler's indices may be shown. Others may be signed URLs or people's names."""

from __future__ import annotations

import operator
from typing import Any

_LONGEST = 64  # members of an index that is itself a sequence


def numeric(index: Any) -> Any:
    """Return the index as plain numbers, or None if it holds anything else."""
    kind = type(index)
    if kind.__module__ in ("numpy", "torch") and hasattr(index, "tolist"):
        index = (index[:_LONGEST] if index.ndim else index).tolist()
    if type(index) in (int, float, bool):
        return index
    if isinstance(index, int):
        return operator.index(index)
    if isinstance(index, (tuple, list)):
        members = [numeric(member) for member in index[:_LONGEST]]
        return None if None in members else members if isinstance(index, list) else tuple(members)
    return None
