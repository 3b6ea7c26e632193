"""Programs for the watchdog's tests: `python jobs.py NAME`. Each prints its pid when it begins."""

import contextlib
import fcntl
import multiprocessing
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

FOR_EVER = 10**9


def begin():
    print(os.getpid(), flush=True)


def steps():
    for _ in range(FOR_EVER):
        time.sleep(0.02)


def heartbeat():
    with open(os.devnull, "w") as log:
        for beat in range(FOR_EVER):
            print(beat, file=log, flush=True)
            time.sleep(0.02)


def in_thread(function, *arguments, **options):
    thread = threading.Thread(target=function, args=arguments, daemon=True, **options)
    thread.start()
    return thread


def in_child(function):
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    return child


def blocks():
    reader, _ = os.pipe()
    os.read(reader, 1)  # blocks


# These advance.


def short_steps():
    begin()
    steps()


def children_advance():
    child = in_child(steps)
    begin()
    child.join()


def a_program_advances():
    begin()
    subprocess.run([sys.executable, __file__, "steps"])


def a_shell_runs_one_tool_after_another():
    begin()
    os.execvp("sh", ["sh", "-c", "while :; do head -c 20000000 /dev/zero >/dev/null; done"])


def tasks_of_a_pool():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        begin()
        pool.map(time.sleep, [0.02] * 100_000)


def threads_of_a_pool():
    def copy():
        with open(os.devnull, "wb", 0) as sink:
            while True:
                sink.write(ours.recv(1))

    ours = fed_socket()
    begin()
    ThreadPoolExecutor(1).submit(copy).result()


def fed_socket():
    def feed():
        while True:
            theirs.send(b"x")
            time.sleep(0.02)

    ours, theirs = socket.socketpair()
    in_thread(feed)
    return ours


def a_download(timeout=None):
    ours = fed_socket()
    ours.settimeout(timeout)
    begin()
    while True:
        ours.recv(1)


def a_download_with_a_timeout():
    a_download(timeout=600)


def a_queue_is_served(timeout=None):
    def produce():
        while True:
            items.put(1)
            time.sleep(0.02)

    items = queue.Queue()
    in_thread(produce)
    begin()
    while True:
        items.get(timeout=timeout)


def a_queue_is_polled():
    a_queue_is_served(timeout=60)


def a_queue_is_worked_off():
    def consume():
        while True:
            time.sleep(items.get())
            items.task_done()

    items = queue.Queue()
    for _ in range(10_000):
        items.put(0.02)
    in_thread(consume)
    begin()
    items.join()


def short_tasks_on_threads():
    threads = ThreadPoolExecutor(1)
    tasks = [threads.submit(time.sleep, 0.02) for _ in range(10_000)]
    begin()
    tasks[-1].result()


# These do not.


def polls_a_managers_queue():
    items = multiprocessing.get_context("fork").Manager().Queue()
    begin()
    while True:
        with contextlib.suppress(queue.Empty):
            items.get(timeout=0.02)


def times_out_again_and_again():
    ours, _theirs = socket.socketpair()
    ours.settimeout(0.05)
    begin()
    while True:
        with contextlib.suppress(TimeoutError):
            ours.recv(1)


def is_woken_by_an_alarm():
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.setitimer(signal.ITIMER_REAL, 0.02, 0.02)
    begin()
    blocks()


def beside_a_heartbeat_thread():
    in_thread(heartbeat)
    begin()
    blocks()


def joins_beside_a_heartbeat_thread():
    in_thread(heartbeat)
    begin()
    in_thread(blocks).join()


def joins_beside_a_heartbeat_process():
    in_child(heartbeat)
    child = in_child(blocks)
    begin()
    child.join()


def a_pool_beside_a_metrics_agent():
    subprocess.Popen(["sh", "-c", "while :; do echo beat >/dev/null; sleep 0.05; done"])
    with multiprocessing.get_context("fork").Pool(1) as pool:
        begin()
        pool.apply(blocks)


def polls_a_lock_and_says_so():
    with open("lock", "w") as holder, open("lock") as ours, open(os.devnull, "w") as log:
        fcntl.flock(holder, fcntl.LOCK_EX)
        begin()
        while True:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(ours, fcntl.LOCK_EX | fcntl.LOCK_NB)
            print("still waiting", file=log, flush=True)
            time.sleep(0.05)


def counts_its_retries():
    begin()
    for _ in range(FOR_EVER):
        try:
            os.stat("missing")
        except OSError:
            time.sleep(0.05)


def a_shell_pipes_a_heartbeat():
    inner = f"'{sys.executable}' '{__file__}' prints_a_heartbeat"
    os.execvp("sh", ["sh", "-c", f"exec 3>&1; {inner} 2>&1 >&3 | cat >/dev/null"])


def prints_a_heartbeat():
    def beat():
        while True:
            print("alive", file=sys.stderr)
            time.sleep(0.02)

    in_thread(beat)
    begin()
    blocks()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
