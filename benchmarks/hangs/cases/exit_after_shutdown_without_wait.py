import time
from concurrent.futures import ProcessPoolExecutor

from scene import CONTROL, play


def main():
    pool = ProcessPoolExecutor(1)
    pool.submit(time.sleep, 0.2)
    pool.shutdown(wait=CONTROL)


play(main, once=not CONTROL)
