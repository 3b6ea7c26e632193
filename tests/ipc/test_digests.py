"""What the digest of a batch covers."""

import numpy as np
import pytest
import torch

from unstuck._ipc.packer import Packer, Peer


def digests(batch):
    return Packer(Peer(), copy_tensors=True).pack(batch).digests(sampled=False)


@pytest.mark.parametrize("make", [np.zeros, torch.zeros, bytearray])
def test_a_change_of_any_one_value_changes_the_digest(make):
    batch = make(100_000)
    seen = {tuple(digests(batch))}
    for place in (1, 7, 50_001, 99_999):
        batch[place] = 1
        seen.add(tuple(digests(batch)))
    assert len(seen) == 5


def test_a_columns_digest_covers_its_values_and_not_its_gaps():
    table = torch.zeros(100, 50)
    before = digests(table[:, 3])
    table[:, 4] = 1
    assert digests(table[:, 3]) == before
    table[77, 3] = 1
    assert digests(table[:, 3]) != before
