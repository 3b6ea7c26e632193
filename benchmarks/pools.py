"""Two workers under each pool. Starting and ending the pool are timed too."""

import concurrent.futures
import contextlib
import ctypes
import functools
import importlib

import numpy as np
from harness import Work

WORKERS = 2
SHORT_POOLS = 30


def increment(number):
    return number + 1


def echo(array):
    return array


@contextlib.contextmanager
def executor(make):
    with make(WORKERS) as pool:
        yield lambda function, item: pool.submit(function, item).result


@contextlib.contextmanager
def async_pool(make):
    with make(WORKERS) as pool:
        yield lambda function, item: pool.apply_async(function, (item,)).get


@contextlib.contextmanager
def pebble_pool(make):
    with make(WORKERS) as pool:
        yield lambda function, item: pool.schedule(function, (item,)).result


POOLS = {
    "ProcessPoolExecutor": (executor, "concurrent.futures", "ProcessPoolExecutor"),
    "unstuck.ProcessPoolExecutor": (executor, "unstuck", "ProcessPoolExecutor"),
    "multiprocessing.Pool": (async_pool, "multiprocessing", "Pool"),
    "unstuck.Pool": (async_pool, "unstuck", "Pool"),
    "loky": (executor, "loky", "ProcessPoolExecutor"),
    "mpire": (async_pool, "mpire", "WorkerPool"),
    "pebble": (pebble_pool, "pebble", "ProcessPool"),
}
_CALLS = {
    "unstuck.ProcessPoolExecutor": ["ProcessPoolExecutor"],
    "unstuck.Pool": ["multiprocessing.Pool"],
}


def calls(name, function, check, at_once):
    """One call for each item, with at most `at_once` unread."""

    def prepare(items):
        adapter, module, attribute = POOLS[name]
        make = getattr(importlib.import_module(module), attribute)

        def run(first_result):
            with adapter(make) as submit:
                for start in range(0, len(items), at_once):
                    group = items[start : start + at_once]
                    for item, result in zip(
                        group, [submit(function, i) for i in group], strict=True
                    ):
                        check(item, result())
                        first_result()

        return run

    return prepare


def mapping(make_map, function, check):
    def prepare(items):
        mapper, call = make_map(), function if check else function()

        def run(first_result):
            results = iter(mapper(call, items))
            head = next(results)
            first_result()
            results = [head, *results]
            assert len(results) == len(items)
            if check:
                for item, result in zip(items[::97], results[::97], strict=True):
                    check(item, result)

        return run

    return prepare


def standard_map(chunksize):
    def mapper(function, items):
        with concurrent.futures.ProcessPoolExecutor(WORKERS) as pool:
            yield from pool.map(function, items, chunksize=chunksize)

    return lambda: mapper


def pool_map(module):
    def make():
        make_pool = importlib.import_module(module).Pool

        def mapper(function, items):
            with make_pool(WORKERS) as pool:
                return pool.map(function, items)

        return mapper

    return make


def short_pools(module):
    def prepare(items):
        mapper = pool_map(module)()

        def run(first_result):
            for _ in range(SHORT_POOLS):
                assert mapper(abs, items) == items
                first_result()

        return run

    return prepare


def ten_items():
    import torch  # noqa: F401  (It gives the process its usual size.)

    return list(range(10))


def without_huge_pages(make_items):
    def make():
        if ctypes.CDLL(None).prctl(41, 1, 0, 0, 0):  # PR_SET_THP_DISABLE, which children inherit
            raise SystemExit("huge pages cannot be turned off here")
        return make_items()

    return make


def arrays():
    return [np.ones(4 << 20, np.int64)] * 20


def our_map():
    import unstuck

    return functools.partial(unstuck.map, workers=WORKERS)


def joblib_map(**options):
    def make():
        from joblib import Parallel, delayed
        from joblib.externals.loky import get_reusable_executor

        def mapper(function, items):
            yield from Parallel(WORKERS, return_as="generator", **options)(
                delayed(function)(item) for item in items
            )
            get_reusable_executor(reuse=True).shutdown()

        return mapper

    return make


def mpire_map():
    from mpire import WorkerPool

    def mapper(function, items):
        with WorkerPool(WORKERS) as pool:
            return pool.map(function, items)

    return mapper


def check_number(item, result):
    assert result == item + 1


def check_same(item, result):
    assert result == item


def check_array(item, result):
    assert result.sum() == item.size


def double_array(item, result):
    result *= 2
    assert result[-1] == 2


def joblib_calls(function, check, **options):
    def prepare(items):
        mapper = joblib_map(**options)()

        def run(first_result):
            for result, item in zip(mapper(function, items), items, strict=True):
                check(item, result)
                first_result()

        return run

    return prepare


def against_pools(title, make_items, function, check, at_once):
    peers = {name: calls(name, function, check, at_once) for name in POOLS}
    return Work(title, make_items, {**peers, "joblib": joblib_calls(function, check)}, _CALLS)


def against_maps(title, make_items, function, check, chunksizes):
    maps = {f"executor.map, chunksize={size}": standard_map(size) for size in chunksizes}
    maps |= {
        "unstuck.map": our_map,
        "Pool.map": pool_map("multiprocessing"),
        "unstuck.Pool.map": pool_map("unstuck"),
        "joblib": joblib_map(),
        "mpire": mpire_map,
    }
    peers = {name: mapping(make, function, check) for name, make in maps.items()}
    executors = [name for name in maps if name.startswith("executor")]
    rows = {"unstuck.map": executors, "unstuck.Pool.map": ["Pool.map"]}
    return Work(title, make_items, peers, rows)


def paragraphs():
    import corpus

    return corpus.paragraphs()


def encoder():
    import corpus

    return corpus.encoder()


WORKS = {
    "submit": against_pools(
        "20,000 tiny submits", lambda: range(20_000), increment, check_number, 20_000
    ),
    "arrays": against_pools(
        "32 MiB arrays there and back, 20 times",
        arrays,
        echo,
        check_array,
        4,
    ),
    "arrays-small-pages": Work(
        "32 MiB arrays there and back, with no huge pages, 20 times",
        without_huge_pages(arrays),
        {name: calls(name, echo, check_array, 4) for name in list(POOLS)[:4]},
        _CALLS,
    ),
    "arrays-in-place": Work(
        "32 MiB arrays there and back, then changed in place, 20 times",
        arrays,
        {name: calls(name, echo, double_array, 4) for name in list(POOLS)[:4]},
        _CALLS,
    ),
    "short-pools": Work(
        f"A new Pool(2) for ten items, torch imported, {SHORT_POOLS} times",
        ten_items,
        {"Pool": short_pools("multiprocessing"), "unstuck.Pool": short_pools("unstuck")},
        {"unstuck.Pool": ["Pool"]},
    ),
    "pool-map": Work(
        "abs over a list of 2 million integers",
        lambda: list(range(2_000_000)),
        {
            name: mapping(make, abs, check_same)
            for name, make in {
                "Pool.map": pool_map("multiprocessing"),
                "unstuck.Pool.map": pool_map("unstuck"),
                "unstuck.map": our_map,
                "executor.map, chunksize=50000": standard_map(50_000),
            }.items()
        },
        {"unstuck.Pool.map": ["Pool.map"], "unstuck.map": ["executor.map, chunksize=50000"]},
    ),
    "map-tiny": against_maps(
        "map over 200,000 tiny items",
        lambda: range(200_000),
        increment,
        check_number,
        (1000, 10_000, 50_000),
    ),
    "map-corpus": against_maps(
        "map: SentencePiece over the handbook", paragraphs, encoder, None, (100, 1000, 10_000)
    ),
}
