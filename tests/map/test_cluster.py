"""map on a real scheduler and real workers. Functions are local, so that they travel by value."""

import asyncio
import ctypes
import itertools
import os
import signal
import socket
import sys
import threading
import time

import psutil
import pytest
import support
from support import Fuse, Tally, wait_until

import unstuck

distributed = pytest.importorskip("distributed", reason="needs the extra unstuck[dask]")
from loopback_cluster import HOST, Cluster  # noqa: E402


@pytest.fixture(scope="module")
def cluster():
    with Cluster() as cluster:
        cluster.add_workers(2)
        yield cluster


@pytest.fixture
def client(cluster, monkeypatch):
    monkeypatch.setenv("UNSTUCK_NOTICE_AFTER", "3600")  # A loaded machine is no cause for a notice.
    wait_until(lambda: len(pids(cluster.client)) == 2, "two workers")
    yield cluster.client
    wait_until(lambda: held(cluster.client) == (0, 0), "the scheduler to forget the map")


@pytest.fixture
def events():
    class Events(list):
        def of(self, kind):
            return [event for event in self if event["kind"] == kind]

    return Events()


def pids(client):
    return list(client.run(os.getpid, on_error="ignore").values())


def held(client):
    def count(dask_scheduler):
        registry = dask_scheduler.plugins.get("unstuck-map")
        return len(dask_scheduler.tasks), len(registry._jobs) if registry else 0

    return tuple(client.run_on_scheduler(count))


def in_background(results):
    gathered = []
    thread = threading.Thread(target=lambda: gathered.extend(results), daemon=True)
    thread.start()
    return lambda: (thread.join(support.PATIENCE), gathered)[1]


def test_results_come_in_order_from_every_worker(client, tmp_path, capfd):
    begun = Tally(tmp_path)

    def square(number):
        if number < 20:
            begun.add(os.getpid())
            wait_until(lambda: len(set(begun.lines())) == 2, "the other worker")
        return number * number, os.getpid()

    results = list(unstuck.map(square, range(30_000), client=client))
    assert [value for value, _ in results] == [number * number for number in range(30_000)]
    assert {pid for _, pid in results} == set(pids(client))
    assert capfd.readouterr() == ("", "")


def test_tiny_items_are_chunked(client):
    keys = set(
        unstuck.map(
            lambda _: distributed.get_worker().get_current_task(), range(50_000), client=client
        )
    )
    assert len(keys) < 500


def test_chunks_that_wait_in_line_never_run_after_leaving(client, tmp_path):
    started = Tally(tmp_path)

    def gated(number):
        started.add(number)
        time.sleep(0.45)  # so that each chunk is one item
        if number:
            wait_until((tmp_path / "go").exists)

    with unstuck.map(gated, range(100), client=client, ordered=False) as results:
        next(results)
        wait_until(lambda: len(started.lines()) == 3)
        wait_until(lambda: held(client)[0] > 2, "a chunk that waits in line")
    wait_until(lambda: held(client) == (0, 0))
    (tmp_path / "go").touch()
    for address in client.nthreads():
        client.submit(int, workers=[address], pure=False, priority=-1).result()
    assert len(started.lines()) == 3


def test_leaving_one_map_disturbs_no_other_use_of_the_client(client, caplog):
    done = threading.Event()
    numbers = itertools.takewhile(lambda _: not done.is_set(), itertools.count())
    other = in_background(
        unstuck.map(lambda n: time.sleep(0.3) or n, numbers, client=client, workers=1)
    )
    for taken in range(1, 6):
        with unstuck.map(abs, itertools.count(), client=client, ordered=False) as results:
            assert len(list(itertools.islice(results, taken))) == taken
        assert client.submit(abs, -taken).result() == taken
    done.set()
    results = other()
    assert results and results == list(range(len(results)))
    assert not caplog.records


def test_workers_caps_how_many_run_at_once(client, tmp_path):
    def alone(number):
        os.mkdir(tmp_path / "busy")
        time.sleep(0.05)
        os.rmdir(tmp_path / "busy")
        return number

    assert list(unstuck.map(alone, range(12), client=client, workers=1)) == list(range(12))


def test_an_error_keeps_its_type_and_names_its_item(client):
    class Refused(KeyError):
        pass

    def picky(number):
        if number == 3210:
            raise Refused("no")
        return number

    results = []
    with pytest.raises(Refused) as caught:
        results += unstuck.map(picky, range(5000), client=client)
    assert results == list(range(3210))
    assert "item 3210" in caught.value.__notes__[0]
    assert 'raise Refused("no")' in str(caught.value.__cause__)


def test_each_skip_is_reported_whatever_its_cause(client, events):
    class Unreadable:
        def __reduce__(self):
            return int, ("not a number",)

    def mixed(item):
        if item == 100:
            raise SystemExit(3)
        return {200: threading.Lock(), 300: Unreadable()}.get(item, item)

    items = [{400: threading.Lock(), 500: Unreadable()}.get(n, n) for n in range(600)]
    results = unstuck.map(
        mixed, items, client=client, on_error="skip", quiet=True, on_event=events.append
    )
    assert list(results) == [n for n in range(600) if n % 100 or not n]
    causes = {skip.index: skip.cause for skip in results.skipped}
    assert (
        sorted(causes) == sorted(e["index"] for e in events.of("skip")) == [*range(100, 600, 100)]
    )
    assert "sys.exit(3)" in causes[100]
    assert "result cannot be pickled" in causes[200]
    assert "result could not be unpickled" in causes[300]
    assert "item 400 cannot be pickled" in causes[400]
    assert "item could not be unpickled" in causes[500]


def test_a_function_that_workers_cannot_import_is_an_error(client, tmp_path, monkeypatch):
    (tmp_path / "only_here.py").write_text("def double(x): return 2 * x")
    monkeypatch.syspath_prepend(tmp_path)
    double = __import__("only_here").double
    with pytest.raises(unstuck.TransferError, match=r"double .* No module named 'only_here'"):
        list(unstuck.map(double, range(9), client=client, on_error="skip"))


def test_a_lost_worker_costs_only_its_chunks(client, tmp_path, events):
    fuse, ran = Fuse(tmp_path), Tally(tmp_path)

    def fragile(number):
        ran.add(f"{number} {os.getpid()}")
        if number == 150 and fuse.blow():
            ran.add(f"killed {os.getpid()}")
            support.kill()
        time.sleep(0.004)
        return number

    results = unstuck.map(fragile, range(400), client=client, quiet=True, on_event=events.append)
    assert list(results) == list(range(400))
    runs = [line.split() for line in ran.lines()]
    [victim] = [pid for what, pid in runs if what == "killed"]
    elsewhere = [number for number, pid in runs if pid != victim]
    assert len(elsewhere) == len(set(elsewhere))
    [death] = events.of("death")
    assert f"pid {victim} on {socket.gethostname()}" in death["message"]


def test_a_fatal_item_is_named_after_three_deaths(client, tmp_path):
    deaths = Fuse(tmp_path, 99)

    def fatal(number):
        if number == 4321 and deaths.blow():
            support.kill()
        return number

    results = []
    with pytest.raises(unstuck.WorkerDied, match=r"was lost on item 4321 \(fatal\)\n  3 workers"):
        results += unstuck.map(fatal, range(6000), client=client, quiet=True)
    assert results == list(range(4321))
    assert deaths.blown == 3


def test_without_retries_nothing_runs_twice(client, tmp_path):
    ran = Tally(tmp_path)

    def fatal(number):
        ran.add(number)
        if number in (9, 20):
            support.kill()
        return number

    results = unstuck.map(fatal, range(30), client=client, retries=0, on_error="skip", quiet=True)
    assert list(results) == [n for n in range(30) if n not in (9, 20)]
    assert sorted(map(int, ran.lines())) == list(range(30))


def test_a_stalled_item_is_reported_with_its_host_and_line(client, tmp_path, events):
    gate = tmp_path / "go"

    def stuck(number):
        while number == 777 and not os.access(gate, os.F_OK): time.sleep(0.01)  # fmt: skip # noqa
        return number

    def hear(event):
        # A worker that is too slow to answer gets a notice with no line, and then another.
        if event.get("where") and "item 777" in event["message"]:
            events.append(event)
            gate.touch()

    results = unstuck.map(
        stuck, range(1000), client=client, notice_after=0.5, quiet=True, on_event=hear
    )
    assert list(results) == list(range(1000))
    assert f"on {socket.gethostname()}) has spent" in events[0]["message"]
    assert f"test_cluster.py:{stuck.__code__.co_firstlineno + 1} in stuck" in events[0]["message"]
    assert "while number == 777" in events[0]["message"]


@support.linux_only
def test_a_timeout_ends_an_item_that_holds_the_gil(client, tmp_path):
    stuck_in = Tally(tmp_path)

    def stuck(number):
        if number == 0:
            stuck_in.add(os.getpid())
            ctypes.PyDLL(None).sleep(1000)
        return number

    with pytest.raises(unstuck.Timeout, match=r"item 0 \(stuck\) timed out") as caught:
        list(unstuck.map(stuck, range(1), client=client, timeout=0.5))
    assert "ctypes.PyDLL(None).sleep(1000)" in str(caught.value)
    [pid] = stuck_in.lines()
    wait_until(lambda: not support.is_running(int(pid)))


def test_a_timeout_skips_only_its_item(client):
    def stuck(number):
        time.sleep(1000 * (number == 345))
        return number

    results = unstuck.map(stuck, range(500), client=client, timeout=2, on_error="skip", quiet=True)
    assert list(results) == [n for n in range(500) if n != 345]
    assert "item 345 (stuck) timed out" in results.skipped[0].cause


def test_a_job_begun_here_is_finished_on_the_cluster_and_read_back_here(client, tmp_path):
    ran, file = Tally(tmp_path), tmp_path / "job.db"

    def slow(number):
        ran.add(number)
        time.sleep(0.01)
        return number, os.getpid()

    with unstuck.map(slow, range(200), workers=1, resume=file) as results:
        begun = list(itertools.islice(results, 20))
    whole = list(unstuck.map(slow, range(200), client=client, resume=file))
    assert whole[:20] == begun
    assert [number for number, _ in whole] == list(range(200))
    assert whole[-1][1] in pids(client)
    count = len(ran.lines())
    assert list(unstuck.map(slow, range(200), resume=file)) == whole
    assert len(ran.lines()) == count


def test_a_killed_program_leaves_nothing_on_the_scheduler(cluster, client, tmp_path):
    script = """
        import sys, time, distributed, unstuck
        client = distributed.Client(sys.argv[1])
        for _ in unstuck.map(time.sleep, [0.05] * 9999, client=client):
            print(flush=True)
    """
    process = support.start_script(tmp_path, script, cluster.address)
    assert process.stdout.readline()
    assert held(client)[1] == 1
    process.kill()
    support.finish(process)


@support.needs_signals
def test_a_scheduler_that_stands_still_is_reported(cluster, client, tmp_path):
    def hear(event):
        if "has not answered" in event["message"]:
            (tmp_path / "heard").touch()
            cluster.scheduler.send_signal(signal.SIGCONT)

    options = {"notice_after": 0.3, "quiet": True, "on_event": hear}
    cluster.scheduler.send_signal(signal.SIGSTOP)
    try:
        assert list(unstuck.map(abs, range(50), client=client, **options)) == list(range(50))
    finally:
        cluster.scheduler.send_signal(signal.SIGCONT)
    assert (tmp_path / "heard").exists()


@support.linux_only
def test_the_test_cluster_listens_on_loopback_only(cluster, client):
    listening = [
        connection.laddr.ip
        for member in cluster.members()
        for connection in psutil.Process(member.pid).net_connections()
        if connection.status == "LISTEN"
    ]
    assert listening == [HOST] * 5  # the scheduler, two nannies and two workers


def test_from_no_workers_to_no_scheduler(tmp_path, events):
    """One story, since each cluster takes seconds to start."""
    deaths, ran, file = Fuse(tmp_path, 99), Tally(tmp_path), tmp_path / "job.db"
    options = {"quiet": True, "on_event": events.append}
    beside = tmp_path / "beside"

    def fatal(number):
        if number == 2:
            wait_until(beside.exists)
            deaths.blow()
            support.kill()
        elif not deaths.blown:
            beside.touch()
            time.sleep(1000)  # The first death ends this.
        return number

    def slow(number):
        ran.add(number)
        time.sleep(0.02)
        return number

    with Cluster() as cluster:
        client = cluster.client
        # It waits for workers, and says so. Then an item kills the other threads' items with it.
        results = unstuck.map(
            fatal, range(6), client=client, notice_after=0.5, on_error="skip", **options
        )
        gathered = in_background(results)
        wait_until(lambda: any("it has no workers" in event["message"] for event in events))
        cluster.add_workers(1, threads=3)
        assert gathered() == [0, 1, 3, 4, 5]
        assert deaths.blown == 3
        assert {event["item"] for event in events.of("death")} > {2}

        results, before = unstuck.map(slow, range(400), client=client, resume=file), []
        with pytest.raises(unstuck.WorkerError, match=f"scheduler {cluster.address} was lost"):
            for number in results:
                before.append(number)
                if number == 30:
                    cluster.scheduler.kill()
        with pytest.raises(unstuck.OptionError, match="client must be connected"):
            unstuck.map(abs, [1], client=client)
    assert before == list(range(len(before)))
    assert list(unstuck.map(slow, range(len(before) + 99)[:400], resume=file))[:31] == before[:31]
    assert all(ran.lines().count(str(number)) == 1 for number in range(31))


def test_a_worker_without_unstuck_is_an_error_and_lives_on(client):
    def hide():
        sys.hidden, sys.modules["unstuck._map.cluster.work"] = (
            __import__("unstuck._map.cluster.work", fromlist=["_"]),
            None,
        )

    before = pids(client)
    client.run(hide)
    try:
        with pytest.raises(unstuck.StartError, match="the Dask worker cannot import unstuck"):
            list(unstuck.map(abs, range(9), client=client))
    finally:
        client.run(lambda: sys.modules.update({"unstuck._map.cluster.work": sys.hidden}))
    assert pids(client) == before


class Loads:
    """Calls `action` when it is unpickled, and is `abs` from then on."""

    def __init__(self, action):
        self.action = action

    def __call__(self, number):
        raise AssertionError("it was not pickled")

    def __reduce__(self):
        return lambda action: action() or abs, (self.action,)


def test_a_slow_loading_function_is_reported_but_not_timed_out(client, tmp_path):
    gate = tmp_path / "go"

    def hear(event):
        if "loading" in event["message"]:
            gate.touch()

    slow = Loads(lambda: wait_until(gate.exists) and None)
    options = {"timeout": 1, "notice_after": 1.5, "quiet": True, "on_event": hear}
    assert list(unstuck.map(slow, [-1], client=client, **options)) == [1]


def test_a_function_that_exits_while_it_loads_costs_no_worker(client):
    before = pids(client)
    with pytest.raises(unstuck.TransferError, match="could not be unpickled on a Dask worker"):
        list(unstuck.map(Loads(lambda: sys.exit(2)), [1], client=client))
    assert pids(client) == before


def test_workers_keep_no_function_of_an_earlier_map(client):
    def kept(_):
        return len(sys.modules["unstuck._map.cluster.work"]._jobs)

    for _ in range(4):
        assert list(unstuck.map(kept, [0], client=client)) == [1]
        wait_until(lambda: held(client) == (0, 0))


def test_a_map_that_is_left_while_its_function_travels_leaves_nothing(client):
    def delay_opening(dask_scheduler):
        handlers, gate = dask_scheduler.handlers, asyncio.Event()
        real = handlers["unstuck_open"]

        async def held_up(**arguments):
            dask_scheduler.gate = gate
            await gate.wait()
            handlers["unstuck_open"] = real
            real(**arguments)

        handlers["unstuck_open"] = held_up

    def items():
        yield 1
        wait_until(lambda: ask(lambda dask_scheduler: hasattr(dask_scheduler, "gate")))
        raise KeyboardInterrupt

    ask = client.run_on_scheduler
    list(unstuck.map(abs, [1], client=client))
    ask(delay_opening)
    with pytest.raises(KeyboardInterrupt):
        list(unstuck.map(abs, items(), client=client))
    ask(lambda dask_scheduler: dask_scheduler.gate.set())
    wait_until(lambda: held(client) == (0, 0))
    client.sync(client.scheduler.unstuck_open, job="j", client="gone", function=b"", may_repeat=1)
    assert held(client) == (0, 0)


def test_a_worker_that_has_gone_is_granted_no_claim(client):
    future, ask = client.submit(int, key="chunk"), client.scheduler
    list(unstuck.map(abs, [future.result()], client=client))
    client.sync(ask.unstuck_open, job="j", client=client.id, function=b"", may_repeat=False)
    facts = {"worker": "gone", "address": f"tcp://{HOST}:1", "host": "", "pid": 0, "thread": 0}
    facts |= {"alone": True, "offset": None, "loading": False}
    granted = client.sync(ask.unstuck_claim, job="j", key="chunk", facts=facts, finished=[])
    client.sync(ask.unstuck_end, job="j")
    future.release()
    assert not granted


def test_a_scheduler_that_has_dropped_the_client_counts_as_lost(client):
    def drop(dask_scheduler, name):
        dask_scheduler.plugins["unstuck-map"].remove_client(dask_scheduler, name)

    results = unstuck.map(abs, itertools.count(), client=client)
    next(results)
    client.run_on_scheduler(drop, name=client.id)
    with pytest.raises(unstuck.WorkerError, match=r"the connection to .* was lost"):
        list(results)


def test_a_map_outlives_the_main_thread(cluster, client, tmp_path):
    script = """
        import sys, threading, distributed, unstuck
        client = distributed.Client(sys.argv[1])
        results = unstuck.map(abs, range(100), client=client)
        next(results)
        def go_on():
            threading.main_thread().join()
            print(sum(results))
        threading.Thread(target=go_on).start()
    """
    assert support.run_script(tmp_path, script, cluster.address).stdout == "4950\n"


def test_a_restart_of_the_cluster_is_an_error(client):
    results = unstuck.map(time.sleep, [0] + [0.5] * 999, client=client, quiet=True)
    next(results)
    client.restart()
    with pytest.raises(unstuck.WorkerError, match="restart"):
        list(results)


def test_workers_without_nannies(tmp_path):
    """One story, since each cluster takes seconds to start."""
    gate = tmp_path / "go"

    def stuck(number):
        wait_until(lambda: number or gate.exists())
        time.sleep(0.1)
        return number

    class Deadly(distributed.WorkerPlugin):
        def transition(self, key, start, finish, **_):
            support.kill()

    with Cluster() as cluster:
        client = cluster.client
        workers = [cluster.add_workers(1, nanny=False) for _ in range(2)]
        # No chunk waits for the thread that an item keeps.
        results = unstuck.map(
            stuck, range(30), client=client, timeout=1, on_error="skip", quiet=True
        )
        assert list(results) == list(range(1, 30))
        assert "timed out" in results.skipped[0].cause
        gate.touch()
        wait_until(lambda: held(client) == (0, 0))

        # A chunk that kills workers as it arrives is not sent for ever.
        client.run_on_scheduler(
            lambda dask_scheduler: setattr(dask_scheduler, "allowed_failures", 0)
        )
        for address in client.nthreads():
            client.submit(int, workers=[address], key=address).result()
        wait_until(
            lambda: not any(client.run(lambda dask_worker: len(dask_worker.state.tasks)).values())
        )
        client.register_plugin(Deadly())
        with pytest.raises(unstuck.WorkerError, match="lost before they begin to work on item 0"):
            list(unstuck.map(abs, [1], client=client))
        for worker in workers:
            worker.wait(support.PATIENCE)


def test_a_wrong_client_is_refused_at_once_without_importing_dask(tmp_path):
    script = """
        import sys, unstuck
        assert list(unstuck.map(abs, [-1], worker_method="thread")) == [1]
        try:
            unstuck.map(abs, [1], client="tcp://127.0.0.1:8786")
        except unstuck.OptionError as error:
            print(error)
        assert not {"dask", "distributed"} & set(sys.modules)
    """
    assert "client must be a distributed.Client" in support.run_script(tmp_path, script).stdout


def test_options_of_local_workers_are_refused(client):
    with pytest.raises(unstuck.OptionError, match="max_memory has no meaning"):
        unstuck.map(abs, [1], client=client, max_memory="1GB")


def test_an_input_may_refill_one_buffer_and_an_error_may_be_falsy(client, tmp_path):
    class Problems(Exception):
        def __len__(self):
            return 0

    def refilled():
        record = {"row": [0]}
        for record["row"][0] in range(200):
            yield record

    def work(record):
        if record["row"] == [199]:
            raise Problems
        return record["row"][0]

    seen = []
    with pytest.raises(Problems):
        seen += unstuck.map(work, refilled(), client=client, resume=tmp_path / "job.db")
    assert seen == list(range(199))


def test_inputs_are_looked_at_where_the_function_runs(client, tmp_path):
    tally, paths = support.Tally(tmp_path), [tmp_path / f"{n}.txt" for n in range(4)]

    def work(path):
        tally.add(0)
        return os.environ["LANGUAGE_THERE"] + path.read_text()

    def again(language):
        client.run(lambda: os.environ.update(LANGUAGE_THERE=language))
        results = unstuck.map(work, paths, client=client, resume=tmp_path / "job.db", quiet=True)
        return list(results), len(tally.lines())

    for path in paths:
        path.write_text("a")
    assert again("fa") == again("fa") == (["faa"] * 4, 4)
    paths[2].write_text("b")
    assert again("fa") == (["faa", "faa", "fab", "faa"], 5)
    assert again("de") == (["dea", "dea", "deb", "dea"], 9)
