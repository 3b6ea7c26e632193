import common
from torchdata.stateful_dataloader import StatefulDataLoader

common.seed()
batches = common.loader(kind=StatefulDataLoader)
next(iter(batches))
resumed = common.loader(kind=StatefulDataLoader)
resumed.load_state_dict(batches.state_dict())
common.report(common.train(resumed))
