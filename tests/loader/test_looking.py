"""Whatever a dataset holds and does, looking at it changes nothing, and never fails the job."""

import collections
import contextlib
import ctypes
import enum
import functools
import gc
import gzip
import http.client
import io
import itertools
import logging
import mmap
import pathlib
import random
import re
import socket
import tarfile
import tempfile
import threading
import warnings
import weakref

import numpy as np
import pytest
import samples
import support
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.utils import data

import unstuck
from unstuck._inspect.changes import Baseline, Snapshot
from unstuck._inspect.fingerprint import fingerprints, unknowns
from unstuck._inspect.walk import ObjectWalk
from unstuck._os import views


def touched(*_):
    """No handler could hide this, so a job that calls it cannot pass."""
    support.crash()


class Touchy:
    __getattr__ = __len__ = __iter__ = __eq__ = __bool__ = __repr__ = __reduce_ex__ = touched
    __class__ = __dict__ = property(touched)
    __hash__ = object.__hash__


class TouchyList(list):
    __len__ = __iter__ = __getitem__ = touched


class TouchyFile(io.RawIOBase):
    readable = fileno = touched


class TouchyRandom(random.Random):
    getstate = touched


class TouchyTensor(torch.Tensor):
    is_shared = data_ptr = untyped_storage = touched


class TouchyArray(np.ndarray):
    flags = dtype = nbytes = property(touched)


def freed():
    tensor = torch.ones(1 << 20)[8:]
    tensor.untyped_storage().resize_(0)
    return tensor


def at_wild_address():
    views.array_type(72)  # ctypes names an array type after the first module to ask for it.
    return np.frombuffer((ctypes.c_char * 72).from_address(8), np.uint8)


def over_closed_mapping():
    mapping = mmap.mmap(-1, 1 << 16)
    array = np.ndarray(1 << 16, np.uint8, mapping)
    with contextlib.suppress(BufferError):
        mapping.close()
    return array


def over_truncated_file(mode):
    with tempfile.TemporaryFile() as file:
        file.truncate(1 << 16)
        array = np.memmap(file, np.uint8, mode)
        file.truncate(0)
    return array


def used_response():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok")
        response = http.client.HTTPResponse(ours)
        response.begin()
        assert response.read() == b"ok"
    return response


def tar_member():
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("index"))
    return tarfile.TarFile(fileobj=io.BytesIO(stream.getvalue())).extractfile("index")


def ring():
    rows = [[] for _ in range(100)]
    for row in rows:
        row += [rows, row]
    return rows


HELD = {
    "sparse": lambda: torch.eye(4).to_sparse(),
    "csr": lambda: torch.eye(4).to_sparse_csr(),
    "mkldnn": lambda: torch.eye(4).to_mkldnn(),
    "quantized": lambda: torch.quantize_per_tensor(torch.eye(4), 0.1, 0, torch.qint8),
    "nested": lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]),
    "meta": lambda: torch.empty(1 << 40, device="meta"),
    "expanded": lambda: torch.ones(1).expand(1 << 40),
    "conjugate": lambda: torch.ones(2, dtype=torch.cfloat).conj(),
    "non-leaf": lambda: torch.ones(2, requires_grad=True) * 2,
    "lazy": lambda: torch.nn.LazyLinear(2),
    "freed": freed,
    "wild array": at_wild_address,
    "object array": lambda: np.array([Touchy, None], object),
    "closed mapping": over_closed_mapping,
    "truncated file": lambda: over_truncated_file("r+"),
    "truncated private file": lambda: over_truncated_file("c"),
    "response": used_response,
    "tar member": tar_member,
    "gzip": lambda: gzip.GzipFile(fileobj=io.BytesIO(gzip.compress(b"text"))),
    "dead proxy": lambda: weakref.proxy(samples.Noisy()),
    "ring": ring,
    "deep": lambda: functools.reduce(lambda inner, _: [inner], range(5000), []),
    "touchy": Touchy,
    "touchy key": lambda: {Touchy(): {Touchy()}},
    "touchy list": lambda: TouchyList(range(100)),
    "touchy file": TouchyFile,
    "touchy random": TouchyRandom,
    "touchy tensor": lambda: torch.ones(2).as_subclass(TouchyTensor),
    "touchy array": lambda: np.ones(2).view(TouchyArray),
}
WRAPPERS = [lambda x: x, lambda x: [x] * 100, lambda x: {"a": (x,)}, lambda x: lambda: x]


def count(self, index):
    self.calls += 1
    return self.calls


def remember(self, index):
    self.seen.append(index)
    return sum(self.seen)


def forget(self, index):
    return int(vars(self).pop("once", None) is None)


def fail(self, index):
    return 1 // (index - 13)


DEEDS = [
    count,
    remember,
    forget,
    fail,
    lambda self, _: self.rng.random(),
    lambda *_: random.random(),
]


class Subject(data.Dataset):
    def __init__(self, held, deeds):
        self.held, self.deeds = held, deeds
        self.calls, self.seen, self.once, self.rng = 0, [], 1, random.Random(0)

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return [index, *(deed(self, index) for deed in self.deeds)]


def outcome(loader):
    samples.seed_all()
    seen, batches = [], iter(loader)
    for _ in range(len(loader)):
        try:
            seen.append(samples.bits(next(batches)))
        except ZeroDivisionError:
            seen.append("raised")
    assert next(batches, None) is None
    if hasattr(loader, "state_dict"):
        loader.state_dict()
    return seen, samples.bits(samples.noise())


@support.needs_fork
@pytest.mark.filterwarnings("ignore")
@settings(max_examples=12, derandomize=True)
@given(
    st.lists(st.tuples(st.sampled_from(sorted(HELD)), st.sampled_from(WRAPPERS)), max_size=6),
    st.lists(st.sampled_from(DEEDS), max_size=3),
    st.sampled_from([unstuck.DataLoader, unstuck.StatefulDataLoader]),
    st.sampled_from([0, 2]),
)
@example([(name, WRAPPERS[0]) for name in HELD], DEEDS, unstuck.DataLoader, 2)
@example([(name, WRAPPERS[0]) for name in HELD], DEEDS, unstuck.StatefulDataLoader, 2)
def test_the_batches_are_stocks_whatever_the_dataset_holds_and_does(held, deeds, kind, workers):
    def make():
        return Subject([wrap(HELD[name]()) for name, wrap in held], deeds)

    options = {"shuffle": True, "num_workers": workers}
    options |= {"multiprocessing_context": "fork"} if workers else {}
    expected = outcome(data.DataLoader(make(), 2, **options))
    assert outcome(kind(make(), 2, quiet=True, retries=0, **options)) == expected


def first_unknown(thing):
    walk = ObjectWalk({"thing": thing})
    return next(unknowns(walk, fingerprints(walk)), None)


@pytest.mark.parametrize(
    "make",
    [
        *(HELD[name] for name in ("csr", "freed", "lazy", "response", "deep", "touchy random")),
        lambda: np.random.PCG64(0),
        lambda: itertools.cycle([1]),
        lambda: (n for n in range(3)),
        threading.local,
        lambda: functools.cache(len),
        lambda: [samples.Noisy() for _ in range(5000)],
        lambda: np.zeros(1 << 20),
        lambda: {samples.Noisy()},
        lambda: lambda: pytest.approx,
        lambda: lambda: ctypes.CDLL(None).rand(),
    ],
)
def test_what_cannot_be_seen_is_unknown(make):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert first_unknown(make())


class Slotted:
    __slots__ = ("__weakref__", "value")


Split = enum.Enum("Split", "TRAIN TEST")
Pair = collections.namedtuple("Pair", "first second")


@pytest.mark.parametrize(
    "thing",
    [
        samples.OwnGenerator(),
        data.Subset(data.TensorDataset(torch.ones(9, 2)[:, 0]), range(3)),
        data.ConcatDataset([samples.Noisy() for _ in range(100)]),
        [(f"{n}.jpg", n) for n in range(1000)],
        np.array(["a.jpg", None], object),
        [pathlib.Path("a"), re.compile("b"), threading.Lock(), logging.getLogger(), {"c"}],
        [Slotted(), Split.TRAIN, Pair(1, 2), collections.defaultdict(list), np.float32(1)],
        [torch.nn.Linear(2, 2), functools.partial(np.add, 1), data.default_collate],
    ],
)
def test_ordinary_datasets_are_seen_whole(thing):
    assert first_unknown(thing) is None


def test_a_walk_and_a_baseline_keep_no_object_or_class_alive():
    class Rows:
        __slots__ = ("__dict__", "__weakref__", "first")

        def __getitem__(self, index):
            return self.first

    rows = Rows()
    rows.first = rows.second = Slotted()
    watched = [weakref.ref(thing) for thing in (rows, rows.first, Rows)]
    baseline = Baseline(Snapshot(ObjectWalk({"rows": rows}), 1000))
    del rows, Rows
    assert [ref() for ref in watched[:2]] == [None, None]
    gc.collect()
    assert watched[2]() is None
    assert "rows.first" in baseline.prints


handle = threading.local()


@pytest.mark.parametrize(
    ("read", "is_seen"),
    [
        (lambda self: self.handle, True),
        (lambda self: handle, False),
        (lambda self: getattr(self, "rng", None) or samples.noise(), True),
        (lambda self: getattr(support, self.name), False),
        (lambda module=support: getattr(module, "ctypes", None), False),
        (lambda name, module=support: getattr(module, "c" + name), False),
    ],
)
def test_code_reaches_only_the_globals_that_it_can_name(read, is_seen):
    assert (first_unknown(read) is None) == is_seen
