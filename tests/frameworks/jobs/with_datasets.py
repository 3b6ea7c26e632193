import common
import datasets


def augment(rows):
    x, y = zip(*map(common.point, rows["index"]), strict=True)
    return {"x": list(x), "y": list(y)}


common.seed()
table = datasets.Dataset.from_dict({"number": list(range(common.SIZE))})
table = table.map(lambda row: {"index": row["number"]}, num_proc=2)
network = common.model()
for _ in range(2):
    for batch in common.loader(table.with_transform(augment)):
        common.step(network, batch["x"], batch["y"])
common.report(network)
