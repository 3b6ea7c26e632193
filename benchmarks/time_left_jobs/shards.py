"""A generator over shards of uneven size, and a consumer in another function."""

import random

import common


def documents(sizes):
    for shard, size in enumerate(sizes):
        for row in range(size):
            yield common.document(shard * size + row)


def count(texts):
    total = 0
    for text in texts:
        total += common.features(text)[0]
    return total


chance = random.Random(3)
print(count(documents([chance.randrange(1000, 5000) for _ in range(15)])))
