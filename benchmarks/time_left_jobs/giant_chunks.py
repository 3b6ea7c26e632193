"""An executor with one giant chunk for each core."""

from concurrent.futures import ProcessPoolExecutor

import common


def describe(seeds):
    return [common.features(common.document(seed)) for seed in seeds]


if __name__ == "__main__":
    chunks = [range(35_000), range(35_000, 60_000)]
    with ProcessPoolExecutor(2) as pool:
        print(sum(map(len, pool.map(describe, chunks))))
