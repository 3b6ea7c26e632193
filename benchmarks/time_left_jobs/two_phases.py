"""Prepares its data in one loop, and works on it in another."""

import common

texts = []
for seed in range(40_000):
    texts.append(common.document(seed, 1200)[:3000])
sizes = []
for text in texts:
    sizes.append(common.features(text))
print(max(sizes))
