"""Healthy jobs on unstuck's own pools. See stock_working.py for the conventions."""

import sys

from stock_working import ITEMS, comprehension, step

import unstuck


def many_items():
    list(unstuck.map(step, range(ITEMS), workers=2))  # here


def one_giant_task():
    with unstuck.ProcessPoolExecutor(1) as pool:
        pool.submit(comprehension).result()  # here


if __name__ == "__main__":
    globals()[sys.argv[1]]()
