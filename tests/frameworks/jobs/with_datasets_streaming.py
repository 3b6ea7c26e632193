"""A shuffle buffer, and an epoch that reaches persistent workers through shared memory."""

import common
import datasets


def augment(row):
    return dict(zip("xy", common.point(row["index"]), strict=True))


common.seed()
table = datasets.Dataset.from_dict({"index": list(range(common.SIZE))})
stream = table.to_iterable_dataset(num_shards=32).shuffle(seed=1, buffer_size=8).map(augment)
batches = common.loader(stream, shuffle=None, persistent_workers=True)
network, order = common.model(), []
for epoch in range(3):
    stream.set_epoch(epoch)
    order.append([])
    for batch in batches:
        common.step(network, batch["x"], batch["y"])
        order[-1] += batch["index"].tolist()
assert order[0] != order[1] and sorted(order[0]) == sorted(order[1]) == list(range(common.SIZE))
common.report(network, order)
