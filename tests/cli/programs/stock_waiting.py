"""Programs that wait, and could go on. See stock_working.py for the conventions."""

import ctypes
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time


def ready():
    os.write(1, b"ready\n")


def sleeps(_=None):
    ready()
    time.sleep(3600)  # here


def undumpable():
    ctypes.CDLL(None).prctl(4, 0)  # PR_SET_DUMPABLE
    sleeps()


def in_native_poll():
    """Unlike Python's own calls, this one is not repeated after a signal or a stop."""
    ready()
    libc = ctypes.CDLL(None)
    libc.epoll_wait(libc.epoll_create(1), ctypes.create_string_buffer(16), 1, -1)  # here


def silent_server():
    server = socket.socket()
    server.bind(("127.0.0.1", 0))
    server.listen()
    client = socket.create_connection(server.getsockname(), timeout=3600)
    print("port", server.getsockname()[1], flush=True)
    ready()
    client.recv(1)  # here


def no_client():
    server = socket.socket()
    server.bind(("127.0.0.1", 0))
    server.listen()
    ready()
    server.accept()  # here


def child_sleeps():
    child = subprocess.Popen(["sleep", "3600"])
    ready()
    child.wait()  # here


def reads_stdin():
    ready()
    sys.stdin.read()  # here


def prompts():
    _, terminal = os.openpty()
    ready()
    os.read(terminal, 1)  # here


def opens_a_fifo():
    os.mkfifo("input.fifo")
    ready()
    os.open("input.fifo", os.O_RDONLY)  # here


def file_is_locked():
    import fcntl

    with tempfile.NamedTemporaryFile(dir=".", suffix=".lock") as held, open(held.name) as again:
        fcntl.flock(held, fcntl.LOCK_EX)
        ready()
        fcntl.flock(again, fcntl.LOCK_EX)  # here


def lock_with_timeout(timeout=3600):
    lock = threading.Lock()
    lock.acquire()
    ready()
    lock.acquire(timeout=timeout)  # here


def lock_with_alarm():
    signal.signal(signal.SIGALRM, lambda *_: sys.exit())
    signal.alarm(3600)
    lock_with_timeout(-1)


def stuck_beside_a_heartbeat():
    def beat():
        for _ in range(1_000_000):
            time.sleep(0.2)

    threading.Thread(target=beat).start()
    lock_with_timeout(-1)


def shared_lock():
    lock = multiprocessing.Lock()
    lock.acquire()
    ready()
    lock.acquire()  # here


def park():
    threading.Event().wait()


def beside_a_parked_child():
    multiprocessing.Process(target=park).start()
    sleeps()


def workers_sleep():
    with multiprocessing.Pool(2) as pool:
        pool.map(sleeps, range(2))


def idle_pool():
    with multiprocessing.Pool(2) as pool:
        pool.map(abs, range(2))
        sleeps()


def pool_waits_for_its_input():
    """Idle workers and a waiting parent, as when a task is lost. But none is."""
    with multiprocessing.Pool(2) as pool:
        list(pool.imap(abs, map(sleeps, range(2))))  # here


if __name__ == "__main__":
    globals()[sys.argv[1]]()
