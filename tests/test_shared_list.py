import gc
import multiprocessing
import operator
import pickle
import threading

import psutil
import pytest
import support

import unstuck

pytestmark = pytest.mark.usefixtures("leaves_nothing")
ROWS = [{"id": n, "text": "é" * (n % 50)} for n in range(1000)]


def test_it_reads_like_a_list_and_cannot_be_changed():
    rows = unstuck.SharedList(iter(ROWS))
    assert (len(rows), list(rows), rows[-1], rows[990::-300]) == (
        1000,
        ROWS,
        ROWS[-1],
        ROWS[990::-300],
    )
    assert rows.index(ROWS[5]) == 5
    rows[0]["id"] = 7
    assert rows[0] == ROWS[0]
    assert list(unstuck.SharedList([])) == []
    for index in (1000, -1001):
        with pytest.raises(IndexError):
            rows[index]
    with pytest.raises(TypeError):
        rows[0] = 1


def test_a_plain_pickle_stands_on_its_own():
    stored = pickle.dumps(unstuck.SharedList(ROWS))
    gc.collect()
    assert list(pickle.loads(stored)) == ROWS


def test_a_row_that_will_not_pickle_is_named():
    with pytest.raises(TypeError, match=r"row 1\[<key 0>\] cannot be pickled"):
        unstuck.SharedList([{}, {"guard": threading.Lock()}])


def read_all(rows):
    """Also returns how much of this process's memory is shared, where that can be read."""
    total, memory = sum(len(row) for row in rows), psutil.Process().memory_info()
    return total, getattr(memory, "shared", None)


@pytest.mark.parametrize("method", support.METHODS[:2])
def test_workers_get_it_by_handle(method):
    rows = unstuck.SharedList(bytes(1000) for _ in range(60_000))
    with unstuck.ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        total, shared = pool.submit(read_all, rows).result()
    assert total == 60e6
    assert shared is None or shared > total
    lookup = unstuck.map(rows.__getitem__, [0, -1], workers=1, mp_context=method)
    assert list(map(operator.length_hint, lookup)) == [1000, 1000]
