"""One iterator over an endless sampler serves every epoch."""

import common
from timm.data.loader import MultiEpochsDataLoader

common.seed()
common.report(common.train(common.loader(kind=MultiEpochsDataLoader), epochs=3))
