"""The digests of a batch that released states hold."""

from __future__ import annotations

import sys
from typing import Any

from unstuck._ipc.packer import Packer, Peer


class _ReleasedPacker(Packer):
    """Those releases pickled a narrow column as a contiguous copy."""

    def reducer_override(self, thing: Any) -> Any:
        kind = type(thing)
        if kind is sys.modules["torch"].Tensor and kind in self._own and thing.numel():
            is_strided = thing.layout is sys.modules["torch"].strided and not thing.is_nested
            if is_strided and not thing.requires_grad:
                thing = thing.resolve_conj().resolve_neg()
                steps = zip(thing.shape, thing.stride(), strict=True)
                if 1 + sum((n - 1) * step for n, step in steps) > 4 * thing.numel() + (1 << 16):
                    thing = thing.contiguous()
        return super().reducer_override(thing)


def released_digests(batch: object) -> list[int]:
    return _ReleasedPacker(Peer(), copy_tensors=True).pack(batch).digests(sampled=True)
