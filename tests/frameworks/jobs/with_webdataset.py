"""With the argument "unseeded", its shuffle takes the process id and the clock."""

import sys

import common
import webdataset


def load(sample):
    return common.point(sample["cls"])


common.seed()
shards = [f"shard-{number}.tar" for number in range(4)]
for number, shard in enumerate(shards):
    with open(shard, "wb") as file, webdataset.TarWriter(file) as writer:
        for index in range(number, common.SIZE, len(shards)):
            writer.write({"__key__": str(index), "cls": index})
seed = {} if "unseeded" in sys.argv else {"seed": 1}
stream = webdataset.WebDataset(shards, shardshuffle=False).shuffle(16, **seed).decode().map(load)
common.report(common.train(common.loader(stream, kind=webdataset.WebLoader, shuffle=None)))
