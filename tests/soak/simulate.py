"""Runs the three schedulers' simulations on fresh seeds, until so many faults have fallen.

    python tests/soak/simulate.py --faults 100000 --seed 1

Each simulation asserts that nothing hangs, is lost or is done twice, and that no worker is left.
"""

import argparse
import sys
import time
from collections import Counter
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "core"))

import test_loader_scheduler as loader
import test_map_scheduler as mapping
import test_pool_scheduler as pool


def loader_faults(seed):
    simulation = loader.Simulation(seed)
    simulation.run()
    return simulation.faults


def pool_faults(seed):
    return sum(worker.stopped_at is None for worker in pool.simulate(seed).gone)


def map_faults(seed):
    simulation = mapping.Simulation(seed).run()
    return sum(1 for item in simulation.faults if simulation.runs[item])


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--faults", type=int, default=100_000)
    arguments = parser.parse_args()
    faults, schedules, started = Counter(), 0, time.monotonic()
    while faults.total() < arguments.faults:
        seed = (arguments.seed << 40) + schedules
        for run in (loader_faults, pool_faults, map_faults):
            try:
                faults[run.__name__] += run(seed)
            except Exception as error:
                raise RuntimeError(f"{run.__name__}({seed}) failed") from error
        schedules += 1
    for name, count in faults.items():
        print(f"{count:7}  {name.replace('_', ' ')}")
    seconds = time.monotonic() - started
    print(f"{faults.total():7}  faults in {3 * schedules} schedules, in {seconds:.0f} s")


if __name__ == "__main__":
    main()
