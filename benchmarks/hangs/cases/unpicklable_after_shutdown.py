import threading
from concurrent.futures import ProcessPoolExecutor

from scene import play


def main():
    pool = ProcessPoolExecutor(1)
    futures = [pool.submit(repr, threading.local()) for _ in range(10)]
    pool.shutdown(wait=False)
    futures[-1].exception()


play(main)
