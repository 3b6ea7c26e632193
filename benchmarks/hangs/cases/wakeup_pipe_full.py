import time
from concurrent.futures import ProcessPoolExecutor

from scene import play


def main():
    pool, futures = ProcessPoolExecutor(1), []

    def store(future):
        # A slow callback keeps the executor's thread away for as long as tasks come in.
        seen = None
        while seen != len(futures):
            seen = len(futures)
            time.sleep(0.5)

    first = pool.submit(time.sleep, 0.1)
    first.add_done_callback(store)
    first.result()
    for number in range(17_000):
        futures.append(pool.submit(abs, number))
    pool.shutdown(cancel_futures=True)


play(main)
