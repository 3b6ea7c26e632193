"""Loaders warn of shared descriptors, of epochs that repeat, and of persistent workers."""

import functools
import gc
import http.client
import http.server
import itertools
import multiprocessing
import random
import socket
import threading
import types
import weakref

import numpy as np
import pytest
import support

torch = pytest.importorskip("torch")
data = torch.utils.data

import unstuck  # noqa: E402

pytestmark = support.needs_fork


class Heard(list):
    def loader(self, dataset, workers=1, **options):
        options |= {"multiprocessing_context": "fork"} if workers else {}
        return unstuck.DataLoader(dataset, 4, num_workers=workers, on_event=self.append, **options)

    @property
    def kinds(self):
        return [event["kind"] for event in self]


@pytest.fixture
def heard():
    return Heard()


def epochs(loader, count=2, before=lambda epoch: None):
    return [(before(epoch), torch.cat(list(loader)).tolist())[1] for epoch in range(count)]


def findings(loader):
    return [f.kind for f in unstuck.check(loader).findings if f.kind not in ("spawn", "threads")]


class Rows(data.Dataset):
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def __len__(self):
        return 16


class Augmented(Rows):
    def __getitem__(self, index):
        return self.rng.random()

    def set_epoch(self, epoch):
        self.rng = np.random.default_rng(epoch)


class Noisy(Rows):
    def __getitem__(self, index):
        return np.random.random()


@pytest.mark.parametrize("make", [np.random.default_rng, random.Random])
def test_one_worker_repeats_each_epoch(heard, make):
    first, second = epochs(heard.loader(Augmented(rng=make(0))))
    assert first == second
    assert heard.kinds == ["repeated_epoch"]
    assert "return self.rng.random()" in heard[0]["message"]


def test_a_collate_fn_over_a_list_repeats_each_epoch(heard):
    rng = random.Random(0)
    loader = heard.loader([0] * 16, collate_fn=lambda _: torch.tensor([rng.random()]))
    first, second = epochs(loader)
    assert first == second
    assert heard.kinds == ["repeated_epoch"]


def test_a_loader_for_each_epoch_repeats_too(heard):
    dataset = Augmented(rng=np.random.default_rng(0))
    for _ in range(2):
        list(heard.loader(dataset))
    assert heard.kinds == ["repeated_epoch"]


@pytest.mark.parametrize(
    ("init", "expected"),
    [
        (np.random.seed, ["repeated_epoch"]),
        (lambda _: np.random.seed(7), ["repeated_generator"]),
        (lambda _: np.random.seed(data.get_worker_info().seed % 2**32), []),
    ],
)
def test_worker_init_fn_seeds_a_global_generator(heard, init, expected):
    first, second = epochs(heard.loader(Noisy(), 2, worker_init_fn=init))
    assert (first == second) == bool(expected)
    assert heard.kinds == expected


def test_evaluation_may_repeat_its_epochs_but_not_its_workers(heard):
    with torch.no_grad():
        epochs(heard.loader(Augmented(rng=np.random.default_rng(0))))
        epochs(heard.loader(Noisy(), 2, worker_init_fn=lambda _: np.random.seed(7)))
        assert heard == []
        first, _ = epochs(heard.loader(Augmented(rng=np.random.default_rng(0)), 2))
    assert first[:4] == first[4:8]
    assert heard.kinds == ["repeated_generator"]


def test_evaluation_that_turns_gradients_off_inside_its_loop(heard):
    loader = heard.loader(Augmented(rng=np.random.default_rng(0)))
    for _ in range(2):
        for _, batch in enumerate(loader):
            with torch.no_grad():
                batch.sum()
    assert heard == []
    for _ in range(2):
        for batch in loader:
            with torch.no_grad():
                batch.sum()
            batch.requires_grad_().sum().backward()
    assert heard.kinds == ["repeated_epoch"]


def test_sound_epochs(heard):
    dataset = Augmented(rng=np.random.default_rng(0))
    epochs(heard.loader(dataset, persistent_workers=True))
    dataset = Augmented()
    epochs(heard.loader(dataset), before=dataset.set_epoch)
    epochs(heard.loader(Augmented(rng=np.random.default_rng(0))), before=lambda _: seed_torch())
    next(iter(loader := heard.loader(Augmented(rng=np.random.default_rng(0)))))
    list(loader)
    assert heard == []


def seed_torch():
    torch.manual_seed(0)


def distributed(**options):
    return data.DistributedSampler(range(16), num_replicas=2, rank=0, **options)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("persistent", [False, True])
def test_a_sampler_that_is_never_told_the_epoch(heard, workers, persistent):
    options = {"sampler": distributed(), "persistent_workers": persistent and bool(workers)}
    first, second, _ = epochs(heard.loader(range(16), workers, **options), 3)
    assert first == second
    assert heard.kinds == ["same_order"]
    assert "torch.cat(list(loader))" in heard[0]["message"]


def test_looking_at_the_loop_keeps_no_iterator_alive(heard):
    loader = heard.loader(range(16), sampler=distributed())
    gc.disable()
    try:
        assert [weakref.ref(iter(loader))() for _ in range(2)] == [None, None]
    finally:
        gc.enable()
    assert heard.kinds == ["same_order"]


class CountsByItself(data.DistributedSampler):
    def __iter__(self):
        self.epoch += 1
        return super().__iter__()


def test_sound_samplers(heard):
    told = distributed()
    loader = heard.loader(range(16), 0, sampler=told)
    next(iter(loader))
    for epoch in range(3):
        told.set_epoch(epoch)
        for _ in range(3):
            list(loader)
    for sampler in (distributed(shuffle=False), CountsByItself(range(16), 2, 0)):
        epochs(heard.loader(range(16), 0, sampler=sampler), 6)
    with torch.inference_mode():
        epochs(heard.loader(range(16), 0, sampler=distributed()), 6)
    assert heard == []


class Twice(data.DistributedSampler):
    def __iter__(self):
        generator = torch.Generator()
        generator.manual_seed(self.epoch)
        order = torch.randperm(len(self.dataset), generator=generator).tolist()
        return iter([index for index in order for _ in range(2)][self.rank :: self.num_replicas])


class Backwards(data.DistributedSampler):
    def __iter__(self):
        return iter(list(super().__iter__())[::-1])


class Reshuffles(data.DistributedSampler):
    def __iter__(self):
        return iter(np.random.permutation(list(super().__iter__())).tolist())


class DrawsGlobally(data.DistributedSampler):
    def __iter__(self):
        return iter(torch.randperm(len(self.dataset)).tolist())


@pytest.mark.parametrize("kind", [Twice, Backwards, Reshuffles, DrawsGlobally])
def test_a_sampler_with_an_iter_of_its_own(heard, kind):
    first, second = epochs(heard.loader(range(32), 0, sampler=kind(range(32), 2, 0)))
    assert (first == second) == (kind in (Twice, Backwards))
    assert heard.kinds == ["same_order"] * (first == second)


def test_a_sampler_that_is_made_for_each_epoch(heard):
    def read(rows, rank=0, seed=0):
        return list(
            heard.loader(rows, 0, sampler=data.DistributedSampler(rows, 4, rank, seed=seed))
        )

    def train(rows, options):
        for epoch in range(4):
            read(rows, **options(epoch))

    train(torch.arange(16), lambda n: {"seed": n})
    train(torch.arange(16), lambda n: {"rank": n})

    def tell(loader, epoch):
        loader.sampler.set_epoch(epoch)
        return loader

    def trial(rows):
        loader = heard.loader(rows, 0, sampler=data.DistributedSampler(rows, 4, 0))
        for epoch in range(2):
            list(tell(loader, epoch))

    for run in (read, trial):
        rows = torch.arange(16)
        for _ in range(4):
            run(rows)
    assert heard == []
    train(torch.arange(16), lambda _: {})
    assert heard.kinds == ["same_order"]


class Scheduled(Rows):
    epoch = 0

    def __getitem__(self, index):
        item = {}
        item["epoch"] = self.epoch
        return item["epoch"]

    def set_epoch(self, epoch):
        self.epoch = epoch


class Scale:
    factor = 1

    def __call__(self, value):
        return value * self.factor


class Transformed(Rows):
    def __getitem__(self, index):
        return self.transforms[0](int(self.order[index]))


def transformed(order=range):
    return Transformed(transforms=[Scale()], order=order(16))


@pytest.mark.parametrize(
    ("make", "change", "path"),
    [
        (Scheduled, Scheduled.set_epoch, "dataset.epoch"),
        (
            lambda: data.Subset(Scheduled(), range(8)),
            lambda subset, epoch: subset.dataset.set_epoch(epoch),
            "dataset.dataset.epoch",
        ),
        (
            transformed,
            lambda dataset, epoch: setattr(dataset.transforms[0], "factor", 1 + epoch),
            "dataset.transforms[0].factor",
        ),
        (
            lambda: transformed(lambda n: list(range(n))),
            lambda dataset, _: dataset.order.reverse(),
            "dataset.order",
        ),
        (
            lambda: transformed(lambda _: np.arange(100_000)),
            lambda dataset, _: np.random.shuffle(dataset.order),
            "dataset.order",
        ),
        (
            lambda: Transformed(transforms=[Softly()], order=range(16)),
            lambda dataset, epoch: setattr(dataset.transforms[0].inner, "lambd", float(epoch)),
            "dataset.transforms[0].inner.lambd",
        ),
    ],
)
def test_a_change_that_persistent_workers_never_see(heard, make, change, path):
    dataset = make()
    loader = heard.loader(dataset, persistent_workers=True)
    first, second, _ = epochs(loader, 3, lambda epoch: change(dataset, epoch))
    assert first == second
    assert [(event["kind"], event["path"]) for event in heard] == [("stale_attribute", path)]


class Softly:
    """The attribute is a library's, and so is the code that reads it."""

    def __init__(self):
        self.inner = torch.nn.Softshrink()

    def __call__(self, value):
        return self.inner(torch.tensor(float(value)))


class SharesItsEpoch(Rows):
    def __getitem__(self, index):
        return int(self.counter.value + self.tensor)

    def set_epoch(self, epoch):
        self.epoch = self.counter.value = epoch
        self.tensor.fill_(epoch)

    def describe(self):
        return self.epoch


class KeepsState(Rows):
    def __getitem__(self, index):
        self.reads += 1
        self.cache[index] = self.recent[index % 2] = index
        self.log.append(index)
        self.table = self.table or [1]
        return self.reads


def test_sound_changes(heard):
    dataset = SharesItsEpoch(counter=multiprocessing.Value("i"), tensor=torch.zeros(()))
    dataset.tensor.share_memory_()
    first, second = epochs(heard.loader(dataset, persistent_workers=True), 2, dataset.set_epoch)
    assert first != second
    dataset = KeepsState(reads=0, cache={}, recent=[0, 0], log=[], table=None)
    epochs(heard.loader(dataset, persistent_workers=True), 3, lambda n: n and dataset[n])
    dataset = Scheduled()
    epochs(heard.loader(dataset), 2, dataset.set_epoch)
    assert heard == []


def test_workers_that_pile_up_are_named_with_the_line_that_made_them(heard):
    kept = []
    for count in range(12):
        assert bool(heard) == (count > 10)
        kept.append(heard.loader(range(4), persistent_workers=True))
        list(kept[-1])
    assert heard.kinds == ["idle_workers"]
    assert "10 idle workers" in heard[0]["message"]
    assert "idle_workers" in findings(kept[-1])


def test_loaders_that_are_kept_on_purpose_or_dropped(heard):
    kept = [heard.loader(range(4), persistent_workers=True) for _ in range(12)]
    for loader in kept:
        list(loader)
    del kept, loader
    for _ in range(12):
        list(heard.loader(range(4), persistent_workers=True))
    assert heard == []


class Remote(Rows):
    def __getitem__(self, index):
        self.connection.send(bytes([index]))
        return self.connection.recv(1)[0]

    def connect(self, _):
        self.connection = socket.create_connection(self.connection.getpeername())


@support.linux_only
def test_connections(heard, connect):
    dataset = Remote(connection=connect())
    epochs(heard.loader(dataset, 2, worker_init_fn=dataset.connect))
    epochs(heard.loader(dataset, 1))
    assert heard == []
    epochs(heard.loader(dataset, 2))
    assert heard.kinds == ["shared_connection"]
    assert findings(data.DataLoader(dataset, 4)) == ["shared_connection"]


@support.linux_only
@pytest.mark.parametrize("is_shared", [True, False])
@pytest.mark.parametrize("where", ["lru_cache", "cache", "local"])
def test_a_connection_in_a_cache(heard, connect, where, is_shared):
    address = connect().getpeername()
    client = getattr(functools, where, functools.cache)(lambda: socket.create_connection(address))
    local = threading.local()

    class Cached(Rows):
        def __getitem__(self, index):
            client().send(bytes([index]))
            return client().recv(1)[0]

    class Local(Rows):
        def __getitem__(self, index):
            if not hasattr(local, "connection"):
                local.connection = socket.create_connection(address)
            local.connection.send(bytes([index]))
            return local.connection.recv(1)[0]

    dataset = Local() if where == "local" else Cached()
    if is_shared:
        dataset[0]
    epochs(heard.loader(dataset, 2), 1)
    if is_shared:
        (local.connection if where == "local" else client()).close()
    assert heard.kinds == ["shared_connection"] * is_shared
    assert not is_shared or ".send(bytes([index]))" in heard[0]["message"]


@support.linux_only
def test_a_cached_connection_that_only_the_loop_uses_is_sound(heard, connect):
    local = threading.local()
    local.connection, local.scale = connect(), 2
    get_settings = functools.cache(lambda: types.SimpleNamespace(scale=2))
    get_settings().connection = local.connection

    class Scaled(Rows):
        def __getitem__(self, index):
            return index * local.scale * get_settings().scale

    for _ in heard.loader(Scaled(), 2, prefetch_factor=1):
        local.connection.send(b"x")
        local.connection.recv(1)
    assert heard == []


class FileForEach(Rows):
    def pick(self, worker):
        self.file = self.files[worker]

    def __getitem__(self, index):
        file = self.file or self.files[data.get_worker_info().id]
        file.seek(index)
        return file.read(1)[0]


def test_a_file_that_the_parent_opened_for_each_worker_is_sound(heard, records):
    with open(records, "rb", buffering=0) as one, open(records, "rb", buffering=0) as other:
        dataset = FileForEach(files=[one, other], file=None)
        for init in (None, dataset.pick):
            assert epochs(heard.loader(dataset, 2, worker_init_fn=init), 1) == [list(range(16))]
    assert heard == []


class Pages(Rows):
    def __getitem__(self, index):
        self.client.request("GET", "/")
        self.client.getresponse().read()
        raise ValueError("this is another worker's page")


class EmptyPage(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")


@support.linux_only
def test_the_warning_comes_before_the_error_of_a_shared_http_client(heard):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), EmptyPage) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        (client := http.client.HTTPConnection(*server.server_address)).connect()
        loader = heard.loader(Pages(client=client), 2, sampler=[0])
        with pytest.raises(ValueError, match="another worker's"):
            list(loader)
        client.close()
    assert [event["path"] for event in heard] == ["dataset.client.sock"]


class InHdf5(Rows):
    def __getitem__(self, index):
        return int(self.rows[index, 0])


@support.linux_only
@pytest.mark.parametrize("by_name", [False, True])
def test_h5py(heard, hdf5, by_name):
    import h5py

    with open(hdf5, "rb") as file, h5py.File(hdf5 if by_name else file) as opened:
        dataset = InHdf5(rows=opened["rows"])
        epochs(heard.loader(dataset, 2))
    assert heard.kinds == ["shared_offset"] * (not by_name)


def test_check_reports_the_kinds_that_take_epochs():
    options = {"batch_size": 4, "num_workers": 2}
    assert findings(data.DataLoader(Noisy(), worker_init_fn=np.random.seed, **options)) == [
        "repeated_epoch"
    ]
    loader = data.DataLoader(Scheduled(), persistent_workers=True, **options)
    assert findings(loader) == ["stale_attribute"]
    assert findings(data.DataLoader(Scheduled(), **options)) == []


JOB = """
    import unstuck
    from torch.utils.data import DataLoader, DistributedSampler

    class Loader(DataLoader):
        def __init__(self):
            super().__init__(range(4), num_workers=1, persistent_workers=True)

    def main():
        loader = DataLoader(range(8), sampler=DistributedSampler(range(8), 2, 0))
        print([finding.kind for finding in unstuck.check(loader).findings])
        for epoch in range(3):
            list(loader)
        kept = []
        for _ in range(11):
            kept.append(Loader())
            list(kept[-1])

    if __name__ == "__main__":
        unstuck.install()
        main()
"""


def test_torchs_own_loaders(tmp_path):
    done = support.run_with_torch(tmp_path, JOB)
    assert done.stdout == "['same_order']\n"
    assert done.stderr.count("unstuck: ") == 2
    assert "in main:  list(loader)" in done.stderr
    assert "in main:  kept.append(Loader())" in done.stderr


class Mixed(data.IterableDataset):
    def __init__(self):
        self.rng = random.Random(0)

    def __iter__(self):
        rows = (number + 100 * self.rng.randrange(2) for number in range(40))
        return itertools.islice(rows, data.get_worker_info().id, None, 2)


class Jittered(Mixed):
    def __iter__(self):
        for number in range(data.get_worker_info().id, 40, 2):
            yield number + self.rng.gauss(0, 1)


@pytest.mark.parametrize("kind", [Mixed, Jittered])
def test_workers_that_split_a_stream_may_agree_on_its_order_but_not_on_noise(heard, kind):
    epochs(heard.loader(kind(), 2), 1)
    assert heard.kinds == ["repeated_generator"] * (kind is Jittered)


class Configured(Rows):
    def __getitem__(self, index):
        return self.settings["size"] + self.arguments.size + self.step


@pytest.mark.parametrize("name", ["size", "step"])
@pytest.mark.parametrize("holder", ["settings", "arguments"])
def test_only_the_key_or_attribute_that_workers_read_can_be_stale(heard, holder, name):
    arguments = types.SimpleNamespace(size=0, step=0)
    dataset = Configured(settings={"size": 0, "step": 0}, arguments=arguments, step=2)
    changed = vars(arguments) if holder == "arguments" else dataset.settings
    loader = heard.loader(dataset, persistent_workers=True)
    epochs(loader, before=lambda epoch: changed.update({name: epoch}))
    assert heard.kinds == ["stale_attribute"] * (name == "size")


class Cells(Rows):
    def __getitem__(self, index):
        return self.cells[index]


@support.linux_only
def test_a_tensor_over_a_shared_array_is_not_stale(heard):
    cells = torch.from_numpy(np.ctypeslib.as_array(multiprocessing.RawArray("f", 16)))
    loader = heard.loader(Cells(cells=cells), persistent_workers=True)
    assert epochs(loader, before=cells.fill_) == [[0] * 16, [1] * 16]
    assert heard == []


LOOPS = {
    "a variable named step": "for step, x in enumerate(loader):\n with torch.no_grad(): pass",
    "eval, then train": "model.eval()\nfor x in loader: pass\nmodel.train()",
    "train, then eval": "model.train()\nmodel.eval()\nfor x in loader: pass",
    "a bar": "bar = zip(loader, range(len(loader)))\nfor x in bar:\n with torch.no_grad(): pass",
    "both phases": "for x in loader:\n with torch.set_grad_enabled(False): x and x.backward",
    "training": "model.eval()\nmodel.train()\nfor x in loader: pass",
}


@pytest.mark.parametrize("name", LOOPS)
def test_evaluation_is_known_in_its_usual_spellings(heard, tmp_path, name):
    sampler = data.DistributedSampler(range(1), 1, 0)
    names = {"loader": heard.loader(range(1), 0, sampler=sampler), "model": torch.nn.ReLU()}
    code = compile(LOOPS[name], tmp_path / "job.py", "exec")
    for _ in range(3):
        exec(code, {"torch": torch, **names})
    assert heard.kinds == ["same_order"] * (name == "training")
