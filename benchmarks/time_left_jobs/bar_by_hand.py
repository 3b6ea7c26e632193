"""A bar that is updated by hand, in a loop over pages with no known end."""

import common
from tqdm import tqdm


def fetch(cursor):
    rows = [common.document(seed) for seed in range(cursor, min(cursor + 250, 45_000))]
    return rows, cursor + len(rows)


cursor = 0
with tqdm(total=45_000) as bar:
    while True:
        rows, cursor = fetch(cursor)
        if not rows:
            break
        for row in rows:
            common.features(row)
        bar.update(len(rows))
