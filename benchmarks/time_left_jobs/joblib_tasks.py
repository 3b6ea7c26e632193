"""joblib over a generator of tasks."""

import common
from joblib import Parallel, delayed


def describe(shard):
    return [common.features(common.document(shard + page)) for page in range(1400)]


print(len(Parallel(n_jobs=2)(delayed(describe)(shard) for shard in range(40))))
