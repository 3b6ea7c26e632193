"""Is silently wrong: forked workers inherit one generator, and draw the same numbers."""

import multiprocessing
import random

generator = random.Random()
context = multiprocessing.get_context("fork")
both_at_work = context.Barrier(2)


def simulate(_):
    both_at_work.wait()
    return generator.random()


if __name__ == "__main__":
    with context.Pool(2) as pool:
        print(len(set(pool.map(simulate, range(8), chunksize=1))), "different results of 8")
