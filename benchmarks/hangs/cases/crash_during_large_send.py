import contextlib
import os
import signal
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor

from scene import play


def decode(blob):
    os.kill(os.getpid(), signal.SIGKILL)


def main():
    pool = ProcessPoolExecutor(1)
    with contextlib.suppress(BrokenExecutor):
        list(pool.map(decode, [bytes(1_000_000)] * 4))
    pool.shutdown()


play(main)
