"""`datasets.map` on two processes."""

import common
import datasets


def describe(row):
    return {"features": common.features(common.document(row["id"]))}


rows = datasets.Dataset.from_dict({"id": range(60_000)})
print(rows.map(describe, num_proc=2))
