"""Programs that burn CPU and get nowhere. See stock_working.py for the conventions."""

import os
import re
import sys
import threading


def ready():
    os.write(1, b"ready\n")


def endless_loop():
    ready()
    while True:  # here
        for _ in range(3_000_000):  # here
            pass  # here


def regex_holds_the_gil():
    pattern = re.compile(r"(a+)+$")
    ready()
    pattern.match("a" * 80 + "b")  # here


def threads_hand_locks_over():
    """At almost any instant one thread is in an untimed wait, and often both seem to be."""
    locks = threading.Lock(), threading.Lock()
    locks[1].acquire()

    def play(mine, other):
        while True:  # here
            mine.acquire()  # here
            other.release()  # here

    threading.Thread(target=play, args=locks).start()
    ready()
    play(*reversed(locks))


def crowd():
    os.nice(19)  # to spare the other tests
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    for _ in range(3):
        os.fork()
    regex_holds_the_gil()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
