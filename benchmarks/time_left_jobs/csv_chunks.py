"""pandas on a large table, chunk by chunk."""

import common
import pandas

total = 0
for chunk in pandas.read_csv("corpus.csv", chunksize=1000):
    total += chunk["text"].map(common.features).str[0].sum()
print(total)
