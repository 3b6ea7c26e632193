import common
from tqdm.contrib.concurrent import process_map


def square(number):
    common.hazard()
    return number**2


common.seed()
common.report(common.model(), process_map(square, range(60), max_workers=2, chunksize=1))
