"""One pass of each job that needs no torch, with its checks."""

import contextlib
import functools
import multiprocessing
import os
import time
import zlib

import unstuck

_ITEMS = 300
_NEVER_GIVE_UP = 1000


def item(number):
    """Some are too large for the pipe, and go through the arena."""
    return number, bytes([number % 251]) * (150_000 if number % 23 == 0 else number)


def answer(number, data):
    return number, zlib.crc32(data), bytearray([number % 241]) * (number % 17 == 0) * 400_000


def work(pair):
    time.sleep(0.001)
    return answer(*pair)


def work_once(marks, pair):
    """Leaves a mark that needs no descriptor. A second run finds it, and returns nothing."""
    try:
        os.symlink("begun", f"{marks}-{pair[0]}")
    except FileExistsError:
        return None
    return work(pair)


def prepare(job, method, workers, retries, rng, options, folder, tell):
    context = multiprocessing.get_context(method)
    options["retries"] = _NEVER_GIVE_UP * retries
    if job == "map":
        # A resume file turns retries on.
        resume = os.path.join(folder, f"{method}.db") if rng.random() < 0.5 * retries else None
        return functools.partial(map_pass, context, workers, rng.random() < 0.7, resume, options)
    # A lifetime would give a forking pool a keeper, where the round expects none.
    may_retire = retries or method != "fork"
    lifetime = rng.choice([None, None, 60]) if may_retire else None
    outcomes = executor_outcomes if job == "executor" else pool_outcomes

    def one_pass():
        marks = os.path.join(folder, os.urandom(8).hex())
        function = work if options["retries"] else functools.partial(work_once, marks)
        with contextlib.closing(outcomes(function, context, workers, lifetime, options)) as getters:
            for number, get in enumerate(getters):
                try:
                    result = get()
                except unstuck.WorkerDied:
                    assert not options["retries"], f"task {number} was not retried"
                    tell("lost")
                else:
                    assert result is not None, f"task {number} ran twice"
                    assert result == answer(*item(number)), f"task {number} gave a wrong result"
        for number in range(0 if options["retries"] else _ITEMS):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(f"{marks}-{number}")

    return one_pass


def executor_outcomes(function, context, workers, lifetime, options):
    with unstuck.ProcessPoolExecutor(
        workers, context, max_tasks_per_child=lifetime, **options
    ) as executor:
        for future in [executor.submit(function, item(number)) for number in range(_ITEMS)]:
            yield future.result


def pool_outcomes(function, context, workers, lifetime, options):
    with unstuck.Pool(workers, maxtasksperchild=lifetime, context=context, **options) as pool:
        results = pool.imap(function, map(item, range(_ITEMS)))
        yield from [results.__next__] * _ITEMS
        assert next(results, None) is None, "imap gave too many results"


def map_pass(context, workers, ordered, resume, options):
    """A pass that is cut short leaves its resume file to the next, in this program or another."""
    numbers = []
    with unstuck.map(
        work,
        map(item, range(2 * _ITEMS)),
        workers=workers,
        ordered=ordered,
        resume=resume,
        mp_context=context,
        **options,
    ) as results:
        for result in results:
            assert result == answer(*item(result[0])), f"item {result[0]} gave a wrong result"
            assert not ordered or result[0] == len(numbers), f"item {result[0]} is out of order"
            numbers.append(result[0])
    assert sorted(numbers) == list(range(2 * _ITEMS)), "items were lost or doubled"
    if resume:
        os.unlink(resume)
