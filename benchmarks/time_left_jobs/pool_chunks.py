"""`Pool.map`, which cuts its input into four chunks for each worker."""

import multiprocessing

import common


def describe(seed):
    return common.features(common.document(seed))


if __name__ == "__main__":
    with multiprocessing.Pool(2) as pool:
        print(max(pool.map(describe, range(80_000))))
