"""Eight threads on slow requests of uneven length, taken by `as_completed`."""

import random
import time
from concurrent.futures import ThreadPoolExecutor, as_completed

chance = random.Random(2)
delays = [chance.expovariate(1 / 0.8) for _ in range(300)]
with ThreadPoolExecutor(8) as pool:
    futures = [pool.submit(time.sleep, delay) for delay in delays]
    for future in as_completed(futures):
        future.result()
