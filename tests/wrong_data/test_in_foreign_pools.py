"""The workers of multiprocess and loky are examined for wrong data, as our own are."""

import json
import sys

import pytest
import support

pytest.importorskip("pathos")
pytest.importorskip("joblib")

pytestmark = support.linux_only

JOB = """\
import functools, os, random, socket, threading
import multiprocess, numpy as np, support
from joblib import Parallel, delayed
from pathos.pools import ProcessPool

np.random.seed(0)
rng, file, lock = np.random.default_rng(0), open(__file__, "rb", 0), multiprocess.Lock()
near, far = socket.socketpair()

def meet(name):
    os.makedirs(f"{name}/{os.getpid()}", exist_ok=True)
    support.wait_until(lambda: len(os.listdir(name)) > 1)

def draws(n):
    meet("draws")
    return np.random.random()

def draws_from_copy(n):
    meet("draws_from_copy")
    return rng.random()

def draws_from_argument(own, n):
    meet("draws_from_argument")
    return own.random()

def seeks(n):
    meet("seeks")
    file.seek(n + 1)
    return file.read(1)

def asks(n):
    meet("asks")
    near.send(b"x")
    return near.recv(1)

def is_seeded(n):
    meet("is_seeded")
    np.random.seed(n)
    return np.random.random()

def uses_pythons_random(n):
    meet("uses_pythons_random")
    return random.random()

def takes_turns(n):
    meet("takes_turns")
    with lock:
        file.seek(n + 1)
        return file.read(1)

def opens_its_own(n):
    meet("opens_its_own")
    with open(file.name, "rb") as own:
        return own.read(n)

def draws_in_fresh_workers(n):
    meet("draws_in_fresh_workers")
    return np.random.random()

def echo():
    while True:
        far.send(far.recv(1))

threading.Thread(target=echo, daemon=True).start()
fork = multiprocess.get_context("fork")
for function in (is_seeded, uses_pythons_random, takes_turns, opens_its_own, draws, seeks, asks):
    with fork.Pool(2) as pool:
        results = pool.map(function, range(8), 2)
    assert function is not draws or len(set(results)) < 8
ProcessPool(2).map(functools.partial(draws_from_argument, random.Random(0)), range(4))
assert len(set(Parallel(2)(delayed(draws_from_copy)(n) for n in range(8)))) < 8
assert len(set(Parallel(2)(delayed(draws_in_fresh_workers)(n) for n in range(8)))) == 8
"""


def test_each_kind_and_its_sound_look_alikes(tmp_path):
    prefix = sys.executable, "-m", "unstuck", "run", "--log", "log"
    done = support.run_script(tmp_path, JOB, prefix=prefix)
    events = map(json.loads, (tmp_path / "log").read_text().splitlines())
    assert sorted((event["where"]["function"], event["kind"]) for event in events) == [
        ("asks", "shared_connection"),
        ("draws", "repeated_generator"),
        ("draws_from_argument", "repeated_generator"),
        ("draws_from_copy", "repeated_generator"),
        ("seeks", "shared_offset"),
    ], done.stderr
    assert "at job.py:20 in draws_from_copy:  return rng.random()" in done.stderr
