"""`Pool.imap_unordered` over tasks whose lengths are log-normal."""

import multiprocessing
import random

import common


def describe(pages):
    return [common.features(common.document(page)) for page in range(pages)]


if __name__ == "__main__":
    chance = random.Random(1)
    books = [int(chance.lognormvariate(5.5, 1)) for _ in range(200)]
    with multiprocessing.Pool(2) as pool:
        print(sum(map(len, pool.imap_unordered(describe, books))))
