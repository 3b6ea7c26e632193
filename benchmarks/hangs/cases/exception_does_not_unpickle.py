import contextlib
import multiprocessing

from scene import CONTROL, play


class BadRow(Exception):
    def __init__(self, row, reason):
        super().__init__(*([row, reason] if CONTROL else [f"row {row}: {reason}"]))


def parse(row):
    raise BadRow(row, "empty")


def main():
    with multiprocessing.Pool(2) as pool, contextlib.suppress(BadRow):
        pool.map(parse, [7])


play(main)
