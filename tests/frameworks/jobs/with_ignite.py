import common
from ignite.distributed import auto_dataloader
from ignite.engine import DeterministicEngine, Engine

common.seed()
network = common.model()
for kind in (Engine, DeterministicEngine):
    engine = kind(lambda _, batch: common.step(network, *batch))
    engine.run(common.loader(kind=auto_dataloader), max_epochs=2)
common.report(network)
