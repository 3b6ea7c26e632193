import contextlib
import multiprocessing
import os
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor

from scene import CONTROL, play


def convert(number):
    if number == 3:
        os._exit(1)
    return number


def main():
    make = ProcessPoolExecutor if CONTROL else multiprocessing.Pool
    with make(2) as pool, contextlib.suppress(BrokenExecutor):
        list(pool.map(convert, range(6)))


play(main)
