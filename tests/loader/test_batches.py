"""Any batch travels, and stays the user's own."""

import collections
import dataclasses
import gc
import os
import shutil
import subprocess
import threading
from multiprocessing.reduction import ForkingPickler

import numpy as np
import psutil
import pytest
import support
import torch
from samples import bits
from torch.utils import data

import unstuck

Pair = collections.namedtuple("Pair", "left right")
DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.uint16),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.float8_e4m3fn),
    *(torch.complex64, torch.complex128),
]


class Tagged(torch.Tensor):
    pass


@dataclasses.dataclass
class Record:
    pixels: torch.Tensor


class Registered:
    def __reduce__(self):
        raise TypeError("only through its reducer")


ForkingPickler.register(Registered, lambda _: (str, ("reduced",)))


def grid(side):
    return torch.arange(side * side, dtype=torch.float32).reshape(side, side)


def assortment(side):
    array = grid(side).numpy()
    return {
        "dtypes": [(grid(side) % 7).to(dtype) for dtype in DTYPES],
        "empty": [torch.empty(0, 3), torch.tensor(5), np.empty((0, 2))],
        "strided": [grid(side).T, grid(side)[::2, 1:], torch.ones(3).expand(side, 3)],
        "beyond_numpy": [torch.ones([1] * 70), torch.empty_strided((1, 3), (2**62, 1)).zero_()],
        "channels_last": torch.ones(2, 3, side, 2).to(memory_format=torch.channels_last),
        "arrays": [array, array.T, array[::2], array.astype("U3"), array.astype("M8[s]")],
        "records": np.ones(side * side, [("a", "i1"), ("b", "f8")]),
        "nested": Pair(collections.OrderedDict(a=(grid(side), None)), b"x" * side * side),
        "parameter": torch.nn.Parameter(grid(side)),
    }


def one(make, *arguments):
    class Once(data.Dataset):
        def __getitem__(self, _):
            return make(*arguments)

    options = {"batch_size": None, "sampler": [0], "num_workers": 1}
    (batch,) = unstuck.DataLoader(Once(), collate_fn=lambda item: item, **options)
    return batch


@pytest.mark.parametrize("side", [4, 300])
def test_every_kind_of_array_arrives_the_same_and_writable(side):
    batch, expected = one(assortment, side), assortment(side)
    assert bits(batch) == bits(expected)
    assert batch["parameter"].requires_grad
    assert all(array.flags.writeable for array in batch["arrays"])
    assert all(tensor.data_ptr() % 64 == 0 for tensor in batch["dtypes"])


def test_a_big_endian_array_arrives_as_torch_can_take_it():
    array = one(lambda: np.arange(10_000, dtype=">f4"))
    assert torch.equal(torch.from_numpy(array), torch.arange(10_000.0))


def special(side):
    tagged = grid(side).as_subclass(Tagged)
    tagged.tag = "kept"
    conjugate = torch.complex(grid(side), grid(side)).conj()
    return grid(side).to_sparse(), grid(side).to_sparse_csr(), tagged, conjugate, Record(grid(side))


@pytest.mark.parametrize("side", [4, 300])
def test_sparse_subclassed_and_wrapped_tensors_arrive(side):
    coo, csr, tagged, conjugate, record = one(special, side)
    assert (coo.layout, csr.layout) == (torch.sparse_coo, torch.sparse_csr)
    assert (type(tagged), tagged.tag, type(record)) == (Tagged, "kept", Record)
    for tensor in (coo.to_dense(), csr.to_dense(), tagged, -conjugate.imag, record.pixels):
        assert torch.equal(tensor, grid(side))


def test_a_registered_reducer_is_used():
    assert one(Registered) == "reduced"


@pytest.mark.parametrize("side", [4, 300])
def test_views_of_one_tensor_stay_views_of_one(side):
    def shifted():
        tokens = grid(side)
        return tokens[:, :-1], tokens[:, 1:], tokens.numpy()

    inputs, targets, array = one(shifted)
    inputs[0, 1] = -1
    assert (targets[0, 0], array[0, 1]) == (-1, 1)


def test_a_local_class_keeps_its_identity():
    class Local:
        pass

    assert type(one(Local)) is Local


def test_a_batch_that_will_not_pickle_names_its_part():
    with pytest.raises(TypeError, match=r"batch\[<key 1>\] cannot be pickled.*_thread.lock"):
        one(lambda: {"id": 1, "guard": threading.Lock()})


class Planes(data.Dataset):
    def __init__(self, length=40, side=128):
        self.length, self.side = length, side

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return torch.full((self.side, self.side), float(index))


def values(batch):
    return [plane.unique().item() for plane in batch]


def test_kept_batches_outlive_the_loader():
    kept = list(unstuck.DataLoader(Planes(300), num_workers=2))
    gc.collect()
    kept[7].add_(1000)
    assert [values(batch)[0] for batch in kept] == [n + 1000 * (n == 7) for n in range(300)]


def test_a_slice_keeps_its_block_while_others_are_reused():
    rows, addresses = [], set()
    for step, batch in enumerate(unstuck.DataLoader(Planes(200), num_workers=1, prefetch_factor=2)):
        addresses.add(batch.data_ptr())
        if step % 50 == 0:
            rows.append(batch[0, 3].numpy())
    assert [row[0] for row in rows] == [0, 50, 100, 150]
    assert len(addresses) < 20


def test_past_the_limit_on_mappings_batches_are_copied_out(monkeypatch):
    from unstuck._ipc import arena

    monkeypatch.setattr(arena, "MOST_LEASES", arena.Lease.count + 10)
    kept = list(unstuck.DataLoader(Planes(60), num_workers=2))
    assert [values(batch)[0] for batch in kept] == list(range(60))
    assert arena.Lease.count <= arena.MOST_LEASES


@support.needs_fork
def test_a_forked_child_keeps_seeing_its_batch():
    iterator = iter(unstuck.DataLoader(Planes(100), num_workers=1, prefetch_factor=2))
    batch = next(iterator)
    reader, writer = os.pipe()
    if (pid := os.fork()) == 0:
        os.read(reader, 1)
        os._exit(int(batch.numpy().max() != 0))
    del batch
    assert sum(1 for _ in iterator) == 99
    os.write(writer, b".")
    assert os.waitpid(pid, 0)[1] == 0
    os.close(reader), os.close(writer)


@support.linux_only
def test_a_tiny_dev_shm_changes_nothing(tmp_path):
    mount = [
        "unshare",
        "-rm",
        "sh",
        "-c",
        'mount -t tmpfs -o size=1m none /dev/shm && exec "$@"',
        "-",
    ]
    if (
        not shutil.which("unshare")
        or subprocess.run([*mount, "true"], capture_output=True).returncode
    ):
        pytest.skip("needs the right to mount a private /dev/shm")
    source = """
        import shutil, torch, unstuck
        from torch.utils.data import TensorDataset, default_collate

        if __name__ == "__main__":
            images = torch.arange(16.0).view(-1, 1).repeat(1, 1 << 18)
            assert shutil.disk_usage("/dev/shm").total < images[:2].nbytes
            for method in ("fork", "spawn"):
                loader = unstuck.DataLoader(
                    TensorDataset(images), 4, num_workers=2, multiprocessing_context=method,
                    collate_fn=lambda items: default_collate(items),
                )
                print(torch.equal(torch.cat([batch for batch, in loader]), images))
    """
    assert support.run_script(tmp_path, source, prefix=mount).stdout.split() == ["True", "True"]


@support.linux_only
def test_many_batches_leave_memory_and_mappings_flat():
    me, sizes = psutil.Process(), []
    loader = unstuck.DataLoader(Planes(12_100, side=90), num_workers=2)
    for step, _ in enumerate(loader):
        if step in (2000, 12_000):
            # psutil's list of mappings takes megabytes, which would count as growth.
            with open("/proc/self/maps", "rb") as mappings:
                sizes.append((sum(1 for _ in mappings), me.num_fds(), me.memory_info().rss))
    (maps, descriptors, rss), later = sizes
    assert later[0] < maps + 40
    assert later[1] <= descriptors + 2
    assert later[2] < rss + 3e6
