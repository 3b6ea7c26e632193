"""Pools and map warn of wrong data, and say nothing of its sound look-alikes."""

import contextlib
import functools
import multiprocessing
import os
import random
import socket
import threading
import types
import weakref

import numpy as np
import pytest
import support

import unstuck
from unstuck._wrong_data import draws, pools

pytestmark = support.needs_fork
held = types.SimpleNamespace()  # what the workers inherit


@pytest.fixture(autouse=True)
def _fresh():
    pools._examined.clear()
    np.random.seed(0)
    held.barrier, held.has_met = multiprocessing.get_context("fork").Barrier(2), False
    yield
    vars(held).clear()


def meet():
    """Both workers get a task, however loaded the machine is."""
    if not held.has_met:
        held.has_met = True
        held.barrier.wait(support.PATIENCE)


def run(function, how="pool", chunk=1, count=16, **options):
    events, fork = [], multiprocessing.get_context("fork")
    options["on_event"] = events.append
    if how == "map":
        results = list(unstuck.map(function, range(count), workers=2, mp_context=fork, **options))
    elif how == "submit":
        with unstuck.ProcessPoolExecutor(2, fork, **options) as pool:
            results = [f.result() for f in [pool.submit(function, n) for n in range(count)]]
    else:
        with unstuck.Pool(2, context=fork, **options) as pool:
            results = pool.map(function, range(count), chunk)
    return results, [event for event in events if event["kind"] != "progress"]


def kinds(function, *arguments, **options):
    return [event["kind"] for event in run(function, *arguments, **options)[1]]


def draws_globally(number):
    meet()
    return np.random.random(1 + number)[0]


@pytest.mark.parametrize(("how", "chunk"), [("pool", 1), ("pool", 8), ("submit", 1), ("map", 1)])
def test_numpys_global_state(how, chunk):
    first = np.random.RandomState(0).random()
    results, [event] = run(draws_globally, how, chunk)
    assert results.count(first) == 2
    assert event["kind"] == "repeated_generator"
    assert "numpy's global generator, used by draws_globally" in event["message"]
    assert "return np.random.random(1 + number)[0]" in event["message"]


def draws_from_held(number):
    meet()
    return (held.rng.random(), [held.rng.random() for _ in range(number)])[0]


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState, random.Random])
def test_an_inherited_generator(make):
    held.rng = make(1)
    results, [event] = run(draws_from_held)
    assert results.count(make(1).random()) == 2
    assert event["path"].endswith("held.rng") and "held.rng.random()" in event["message"]


def draws_too_much_to_replay(_):
    meet()
    return np.random.randint(9, size=30_000_000, dtype="u4")[0]


def draws_from_argument(rng, number):
    meet()
    return rng.normal()


def seeds_another_generator(number):
    meet()
    random.seed(number)
    return np.random.random()


def test_other_ways_to_repeat():
    assert kinds(seeds_another_generator) == ["repeated_generator"]
    assert kinds(draws_too_much_to_replay, count=2) == ["repeated_generator"]
    partial = functools.partial(draws_from_argument, np.random.default_rng(0))
    assert kinds(partial) == ["repeated_generator"]
    assert kinds(draws_globally, initializer=np.random.seed, initargs=[5]) == ["repeated_generator"]


def test_a_pools_later_function_is_examined_too():
    events = []
    with unstuck.Pool(2, context=multiprocessing.get_context("fork"), on_event=events.append) as p:
        p.map(abs, range(2000), 1)
        p.map(draws_globally, range(4), 1)
    assert [event["kind"] for event in events] == ["repeated_generator"]


def seeds_each_task(number):
    meet()
    np.random.seed(number // 8)
    return np.random.random()


def is_seeded_out_of_sight(number):
    meet()
    held.start(number // 8 + 1)
    return np.random.random()


def has_a_generator_for_each_task(number):
    meet()
    held.library()
    return np.random.default_rng(number).normal()


def uses_a_library(_):
    meet()
    return held.library()


def uses_pythons_random(_):
    meet()
    return random.random()


@pytest.mark.parametrize(
    "function",
    [seeds_each_task, has_a_generator_for_each_task, uses_a_library, uses_pythons_random],
)
def test_sound_draws(function):
    held.library = np.random.random  # It takes a seed that it has no use for, as many do.
    assert kinds(function) == []


def test_seeding_that_no_name_gives_away(monkeypatch):
    monkeypatch.setattr(draws, "_LONGEST_REPLAY", 1 << 24)  # far longer than any such task takes
    held.start = np.random.seed
    assert kinds(is_seeded_out_of_sight) == []


def test_a_seed_for_each_worker_is_sound():
    assert kinds(draws_globally, initializer=lambda: np.random.seed(os.getpid())) == []


def test_one_task_alone_is_sound():
    held.has_met = True
    assert kinds(draws_globally, count=1) == []


def seeks(number):
    meet()
    held.file.seek(number * 3 + 1)
    return held.file.read(1)


def seeks_by_number(number):
    meet()
    os.lseek(held.number, number * 3 + 1, os.SEEK_SET)
    return os.read(held.number, 1)


def seeks_to_write(number):
    meet()
    held.file.seek(number * 3 + 1)
    return held.file.write(b"x")


@pytest.mark.parametrize(
    ("function", "mode", "how"),
    [
        *[(seeks, "rb", how) for how in ("pool", "submit", "map")],
        (seeks_by_number, "rb", "pool"),
        (seeks_to_write, "wb", "pool"),
    ],
)
def test_a_shared_offset(records, function, mode, how):
    with open(records, mode, buffering=0) as held.file:
        held.number = held.file.fileno()
        [event] = run(function, how)[1]
    assert (event["kind"], event["file"]) == ("shared_offset", str(records))
    assert "seek(" in event["message"]


def preads(number):
    meet()
    return os.pread(held.file.fileno(), 1, number)


def logs(number):
    meet()
    held.file.write(b"%d\n" % number)


def opens_by_name(number):
    meet()
    with open(held.file.name, "rb") as own:
        return own.read(number)


def takes_turns(number):
    meet()
    with held.lock:
        return seeks(number)


def reopen():
    held.file.close()
    held.file = open(held.file.name, "rb", buffering=0)  # noqa: SIM115


def reopens_at_first_use(number):
    if not held.has_met:
        reopen()
    return seeks(number)


@contextlib.contextmanager
def meanwhile(action):
    """The parent uses its own descriptor all the time, which is no fault of the workers."""
    stop = threading.Event()

    def repeat():
        while not stop.wait(0.0002):
            action()

    (thread := threading.Thread(target=repeat)).start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


@pytest.mark.parametrize(
    ("function", "mode", "initializer"),
    [
        *[(logs, mode, None) for mode in ("ab", "a+b", "wb", "w+b")],
        *[(f, "rb", None) for f in (preads, opens_by_name, takes_turns, reopens_at_first_use)],
        (seeks, "rb", reopen),
    ],
)
def test_sound_files(records, function, mode, initializer):
    if function is takes_turns:
        held.lock = multiprocessing.Lock()
    with open(records, mode, buffering=0) as held.file, meanwhile(lambda: held.file.seek(1, 1)):
        assert kinds(function, initializer=initializer) == []


def reads_a_row(number):
    meet()
    # The first row is in the file's buffer, so a worker that got no other would never use the file.
    return int(held.rows[number + 1, 0])


@support.linux_only
@pytest.mark.parametrize("how", ["file object", "name", "file object of each worker"])
def test_h5py(hdf5, how):
    import h5py

    def open_own():
        held.rows = h5py.File(open(hdf5, "rb"))["rows"]  # noqa: SIM115

    with open(hdf5, "rb") as file, h5py.File(hdf5 if how == "name" else file) as opened:
        held.rows = opened["rows"]
        events = run(reads_a_row, initializer=open_own if "each" in how else None)[1]
    assert [event["file"] for event in events] == [str(hdf5)] * (how == "file object")


def asks(number):
    meet()
    held.connection.send(bytes([number]))
    return held.connection.recv(1)[0]


def asks_on_its_own(number):
    meet()
    with socket.create_connection(held.connection.getpeername()) as own:
        own.send(bytes([number]))
        return own.recv(1)[0]


def connect_anew():
    held.connection = socket.create_connection(held.connection.getpeername())


@support.linux_only
@pytest.mark.parametrize("how", ["pool", "map"])
def test_a_shared_connection(connect, how):
    held.connection = connect()
    [event] = run(asks, how)[1]
    assert event["kind"] == "shared_connection"
    assert event["address"] == "{}:{}".format(*held.connection.getpeername())
    assert "held.connection.send(" in event["message"]


class Client:
    def ask(self, number):
        meet()
        held.pipe.send(number)
        return held.pipe.poll(support.PATIENCE) or held.pipe.recv()

    def draw(self, _):
        meet()
        return self.rng.random()


@support.linux_only
def test_a_pipe_of_multiprocessing():
    held.pipe, far_end = multiprocessing.Pipe()
    with held.pipe, far_end, meanwhile(lambda: far_end.poll() and far_end.send(far_end.recv())):
        assert kinds(Client().ask, count=2) == ["shared_connection"]


def test_the_generator_of_a_methods_object():
    client = Client()
    client.rng = random.Random(0)
    assert [event["path"] for event in run(client.draw)[1]] == ["self.rng"]


def connects_at_first_use(number):
    if not held.has_met:
        connect_anew()
    return asks(number)


@pytest.mark.parametrize(
    ("function", "initializer"),
    [(asks_on_its_own, None), (asks, connect_anew), (connects_at_first_use, None)],
)
def test_sound_connections(connect, function, initializer):
    held.connection = mine = connect()
    with meanwhile(lambda: (mine.send(b"x"), mine.recv(1))):
        assert run(function, initializer=initializer) == (list(range(16)), [])


def only_sends(number):
    meet()
    held.connection.send(b"x")


def test_a_connection_that_carries_only_a_log_is_sound(connect):
    held.connection = connect()
    assert kinds(only_sends) == []


class Model:
    last = None

    def __init__(self):
        self.rng = np.random.default_rng(0)

    def predict(self, _):
        is_freed = Model.last is None or Model.last() is None
        Model.last = weakref.ref(self)
        return is_freed


def test_looking_keeps_no_tasks_data_alive():
    assert run(Model().predict, "submit") == ([True] * 16, [])


def test_a_function_is_examined_in_its_first_pools_only(monkeypatch):
    monkeypatch.setattr(pools, "_PAUSE", 3600)
    assert [bool(kinds(draws_globally)) for _ in range(4)] == [True, True, True, False]


def gauss_beside_a_seeded_library(_):
    meet()
    held.library()
    return random.gauss(0, 1)


def test_a_draw_from_pythons_generator_is_not_blamed_on_numpys():
    held.library = functools.partial(np.random.randint, 1 << 30)  # as scikit-learn takes a seed
    results, events = run(gauss_beside_a_seeded_library)
    assert len(set(results)) == 16 and events == []
