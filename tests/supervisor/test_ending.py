"""Workers live and end as stock's do. Each program runs on both, and prints the same."""

import concurrent.futures

import pytest
import support
import why_targets

PRELUDE = """
    import concurrent.futures, multiprocessing, os, pathlib, signal, sys, threading, time
    import support, unstuck

    if sys.argv[1] == "ours":
        unstuck.install()
    multiprocessing.set_start_method("fork")
"""


def on_both(tmp_path, source, run_script=support.run_script):
    def run(side):
        (folder := tmp_path / side).mkdir()
        return run_script(folder, PRELUDE + source, side)

    with concurrent.futures.ThreadPoolExecutor(2) as threads:
        stock, ours = threads.map(run, ["stock", "ours"])
    assert ours.stdout == stock.stdout
    return ours


@support.needs_fork
def test_a_loader_gives_the_running_item_its_time(tmp_path):
    pytest.importorskip("torch")
    source = """
    from torch.utils.data import DataLoader

    def is_there(name):
        return support.wait_until(lambda: os.path.exists(name))

    def write(name, seconds):
        open(f"{name}.begun", "w").close()
        time.sleep(seconds)
        open(name, "w").close()

    def on_sigterm(_):
        def save(*_):
            write("saved", 1)
            os._exit(0)

        signal.signal(signal.SIGTERM, save)

    def loader(name, seconds, **options):
        read = lambda index: index and write(name, seconds)
        return DataLoader(range(2), None, num_workers=1, collate_fn=read, **options)

    for _ in loader("slow", 1.5):
        is_there("slow.begun")
        print([child.daemon for child in multiprocessing.active_children()])
        break
    print(os.path.exists("slow"), multiprocessing.active_children())

    def prefetch():
        for _ in DataLoader([0.05] * 9999, None, num_workers=1, collate_fn=time.sleep):
            open("fetched", "w").close()

    threading.Thread(target=prefetch, daemon=True).start()
    is_there("fetched")
    kept = iter(loader("endless", 999, worker_init_fn=on_sigterm))
    is_there("endless.begun")
    multiprocessing.util.Finalize(None, lambda: print(os.path.exists("saved")), exitpriority=-99)
    """
    done = on_both(tmp_path, source, support.run_with_torch)
    assert done.stdout == "[True]\nTrue []\nTrue\n" and "Traceback" not in done.stderr


@support.needs_fork
def test_workers_are_active_children(tmp_path):
    source = """
    from multiprocessing import active_children, connection

    pool = multiprocessing.Pool(2)
    children = sorted(active_children(), key=lambda child: child.name)
    print([(c.name, c.daemon, c.exitcode, c in pool._pool) for c in children])
    result = pool.map_async(time.sleep, [0.2] * 4)
    pool.close()
    for child in children:
        child.join()
    print(result.get(), [child.exitcode for child in children], active_children())

    executor = concurrent.futures.ProcessPoolExecutor(1)
    pid = executor.submit(os.getpid).result()
    future = executor.submit(exec, "open('begun', 'w').close(); __import__('time').sleep(999)")
    (child,) = active_children()
    child.join(0.1)
    print(child.pid == pid, child.is_alive(), connection.wait([child.sentinel], 0))
    support.wait_until(pathlib.Path("begun").exists)
    child.terminate()
    print(connection.wait([child.sentinel]) == [child.sentinel])
    print(isinstance(future.exception(), concurrent.futures.BrokenExecutor))
    print(support.wait_until(lambda: child.exitcode))
    """
    assert "'ForkPoolWorker-2', True, None, True" in on_both(tmp_path, source).stdout


@support.linux_only
@pytest.mark.parametrize("name", ["SIGUSR1", "SIGINT"])
def test_a_worker_that_a_handler_could_wake_is_told_of(tmp_path, name):
    source = f"""
        import os, queue, signal, threading, unstuck

        def pause():
            go = threading.Event()
            signal.signal(signal.{name}, lambda *_: go.set())
            return go.wait()

        def hear(event):
            if "only a signal handler" in str(event):
                print("told", flush=True)
                os.kill(pid, signal.{name})

        if __name__ == "__main__":
            with unstuck.ProcessPoolExecutor(1, notice_after=2, on_event=hear) as pool:
                pid = pool.submit(os.getpid).result()
                print(pool.submit(pause).result())
    """
    done = support.run_script(tmp_path, source)
    assert done.stdout.split() == ["told", "True"]
    assert name in done.stderr


@support.needs_fork
def test_a_pool_keeps_no_global_alive_and_notices_each_new_one(tmp_path):
    source = """
        import multiprocessing, weakref, support, unstuck

        class Model:
            pass

        class Slotted:
            __slots__ = ("model",)

        models, pair, holder = {"a": [Model()]}, (Model(), 1), Slotted()
        holder.model, options = Model(), {"rate": 0.5}
        alive = weakref.WeakSet([models["a"][0], pair[0], holder.model])
        with unstuck.Pool(1, context=multiprocessing.get_context("fork")) as pool:
            del models, pair, holder
            print(len(alive))
            for number in range(4):
                del options
                options = {"rate": number / 4}
                print(pool.apply(lambda: options["rate"]))
            mask = [0] * 5000
            for number in range(4):
                print(pool.apply(lambda: sum(mask)))
                del mask
                mask = [0] * 5000
                mask[1237] = number + 1
            models = [Model()]
            alive.add(models[0])
            print(pool.apply(lambda: len(models)))
            del models
            support.wait_until(lambda: not alive)
    """
    printed = support.run_script(tmp_path, source).stdout.split()
    assert " ".join(printed) == "0 0.0 0.25 0.5 0.75 0 1 2 3 1"


@support.linux_only
@why_targets.needs_ptrace
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_worker_that_is_slow_to_die_leaves_no_zombie(tmp_path, method):
    source = """
    import multiprocessing, subprocess, sys
    import psutil, support, unstuck
    from unstuck._supervisor import group

    # A parent learns of a traced child's end only when the tracer has let go of it.
    TRACER = "import ctypes; print(ctypes.CDLL(None).ptrace(0x4206, %d, 0, 0), flush=True); input()"

    if __name__ == "__main__":
        group.GRACE = 0.1
        pool = unstuck.Pool(1, context=multiprocessing.get_context(sys.argv[1]))
        pool.apply(int)
        [worker] = multiprocessing.active_children()
        pid = worker.pid
        command = [sys.executable, "-c", TRACER % pid]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as tracer:
            assert tracer.stdout.readline() == b"0\\n"
            pool.close()
            pool.join()
            assert psutil.pid_exists(pid)
            tracer.communicate(b"\\n")
        support.wait_until(lambda: not psutil.pid_exists(pid), "the zombie to go")
    """
    assert support.run_script(tmp_path, source, method).stderr == ""
