import tempfile

import common
import litdata
from litdata.streaming import Cache

common.seed()
cache = Cache(tempfile.mkdtemp(dir="."), chunk_size=8)
for index in range(common.SIZE):
    cache[index] = common.point(index)
cache.done()
cache.merge()
stream = litdata.StreamingDataset(cache.cache_dir, shuffle=True)
batches = litdata.StreamingDataLoader(stream, batch_size=common.BATCH, num_workers=common.WORKERS)
common.report(common.train(batches))
