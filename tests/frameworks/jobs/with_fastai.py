"""Its own loader, and fastcore's subclass of the executor."""

import common
from fastai.basics import CrossEntropyLossFlat, DataLoader, DataLoaders, Learner
from fastcore.parallel import parallel

common.seed()
training, validation = (
    DataLoader(common.Points(), bs=common.BATCH, shuffle=shuffle, num_workers=common.WORKERS)
    for shuffle in (True, False)
)
learner = Learner(DataLoaders(training, validation), common.model(), CrossEntropyLossFlat())
learner.fit(2, 0.05)
loss = learner.validate()
common.report(learner.model, list(loss), list(parallel(abs, range(-9, 0), n_workers=2)))
