"""Runs loaders, pools and map under every start method, and hurts them at random. Linux only.

    python tests/soak/chaos.py --faults 10000 --seed 1

A round is one job, repeated while a series of faults falls on it, and then once more in peace. The
seed and the round's number fix the job, the faults and the pauses between them, so `--round N`
plays a failed round again; which instruction a fault meets is up to the kernel. A fault counts only
if it is seen to land. "cgroup memory" needs the right to make a version 1 memory cgroup.
"""

import argparse
import itertools
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import chaos_faults as faults
from chaos_subject import Failed, Subject

LOADERS = ("map-style loader", "iterable loader", "persistent loader")
JOBS = (*LOADERS, "executor", "pool", "map")
METHODS = ("fork", "spawn", "forkserver")
_LONG_STOP = 1.5  # seconds: long enough for the watcher to examine the worker

# With retries, the job has to come through these with all of its results.
BLOWS = {
    "worker SIGKILL": 10,
    "worker SIGTERM": 2,
    "worker SIGSEGV": 2,
    "worker SIGSTOP": 5,
    "keeper SIGSTOP": 2,
}
# One of these closes each round. It may end the job, with an error that has one of these texts.
_NO_KEEPER = ("the keeper (pid", "could not start")
_NO_MEMORY = ("MemoryError", "allocate", "can't start new thread", "bad_alloc", *_NO_KEEPER)
_NO_MEMORY += ("failed to map segment",)  # The limit may fall on the import of a native module.
FINALES = {
    "keeper SIGKILL": _NO_KEEPER,
    "parent SIGINT": ("KeyboardInterrupt",),
    "group SIGINT": ("KeyboardInterrupt",),
    "parent SIGKILL": (),
    "parent descriptors": ("oo many open files", "unable to open"),
    "keeper descriptors": _NO_KEEPER,
    "worker descriptors": ("oo many open files", "could not start"),
    "parent address space": _NO_MEMORY,
    "worker address space": _NO_MEMORY,
    "cgroup memory": _NO_KEEPER,
}


@dataclass
class Round:
    number: int
    job: str
    method: str
    retries: bool
    blows: list
    finale: str
    rng: random.Random

    @classmethod
    def plan(cls, seed, number, longest, retries=None):
        rng = random.Random(f"{seed}/{number}")
        job, method = JOBS[number % len(JOBS)], METHODS[number // len(JOBS) % len(METHODS)]
        # Each worker of a spawned pool costs a whole interpreter.
        forks, drawn = method == "fork" or job in LOADERS, rng.random() < 0.5
        retries = drawn if retries is None else retries
        has_keeper = forks and (retries or (job in LOADERS and method != "fork"))
        blows = {k: weight for k, weight in BLOWS.items() if has_keeper or "keeper" not in k}
        finales = {kind: 1.0 for kind in FINALES if has_keeper or "keeper" not in kind}
        if job in LOADERS:  # after these, torch has to be imported again
            for kind in finales:
                if kind == "parent SIGKILL" or (method != "fork" and "keeper" in kind):
                    finales[kind] = 0.2
        count = rng.randint(0, longest if forks else longest // 10)
        series = rng.choices(list(blows), list(blows.values()), k=count)
        [finale] = rng.choices(list(finales), list(finales.values()))
        return cls(number, job, method, retries, series, finale, rng)

    def __str__(self):
        return f"round {self.number} ({self.job}, {self.method}, {self.finale})"


def play(round_, subject):
    """The faults that landed. Raises Failed if the job did not take them as it promises."""
    rng, landed = round_.rng, Counter()
    subject.begin(round_.job, round_.method, round_.retries, rng.getrandbits(32))
    with faults.Stops() as stops:
        for kind in round_.blows:
            stops.pause(rng.expovariate(1 / 0.01))
            role, name = kind.split()
            pick, hold = rng.random(), _LONG_STOP if rng.random() < 0.004 else rng.random() / 20
            if victim := subject.find(role, pick, rng.random() < 0.8, stops.pause):
                if name == "SIGSTOP":
                    landed[kind] += stops.add(victim, hold)
                else:
                    landed[kind] += faults.end(victim, signal.Signals[name])
    kills = sum(n for kind, n in landed.items() if "SIGSTOP" not in kind)
    time.sleep(rng.expovariate(1 / 0.03))
    finale = round_.finale
    landed[finale] += faults.finale(finale, subject, rng)
    may_die = finale in ("parent SIGKILL", "cgroup memory") and landed[finale]
    report = subject.finish(may_die)

    excuses = FINALES[finale]
    if kills >= 3:  # a pool gives up on workers that keep dying as they start
        excuses += ("could not start: it was killed",)
    if round_.job in LOADERS and not round_.retries and (kills or "SIG" not in finale):
        excuses += ("exited unexpectedly",)
    if round_.job == "map" and not round_.retries and (kills or "SIG" not in finale):
        excuses += ("terminated abruptly",)
    for error, trace in report.errors:
        if not any(excuse in error for excuse in excuses):
            raise Failed(f"an error that no fault accounts for: {trace[-3000:] or error}")
    if "SIGINT" in finale:
        landed[finale] = any(error.startswith("KeyboardInterrupt") for error, _ in report.errors)
        # Python itself drops an interrupt that meets a finalizer, and says so.
        if not landed[finale] and "KeyboardInterrupt" not in report.printed:
            raise Failed("Ctrl-C was swallowed")
    elif "SIGKILL" in finale:
        if report.lost_tasks > kills + (finale == "keeper SIGKILL") * report.workers:
            raise Failed(f"{kills} killed workers cost {report.lost_tasks} tasks")
        if report.printed:
            raise Failed("a quiet job printed")
    return +landed


def soak(seed, numbers, wanted, longest, retries, folder):
    landed, rounds, failures, subjects = Counter(), Counter(), 0, {}
    try:
        for number in numbers:
            round_ = Round.plan(seed, number, longest, retries)
            key = round_.job in LOADERS, round_.method
            try:
                if key not in subjects or subjects[key].has_ended():
                    subjects[key] = Subject(folder, with_torch=key[0])
                landed += play(round_, subjects[key])
                rounds[round_.job, round_.method] += 1
            except Failed as failure:
                failures += 1
                printed = subjects[key].abandon() if key in subjects else ""
                print(f"FAILED {round_}: {failure}\n{printed}", flush=True)
            if landed.total() >= wanted:
                break
        for key, subject in subjects.items():
            try:
                subject.retire()
            except Failed as failure:
                failures += 1
                print(f"FAILED at the exit of the {key[1]} program: {failure}", flush=True)
    finally:
        for subject in subjects.values():
            subject.abandon()
    return landed, rounds, failures


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--longest", type=int, default=120, help="most faults in a round's series")
    parser.add_argument(
        "--retries",
        action=argparse.BooleanOptionalAction,
        help="give every job retries, or leave all on their defaults; otherwise each round draws",
    )
    extent = parser.add_mutually_exclusive_group()
    extent.add_argument("--faults", type=int, default=10_000, help="stop once so many have landed")
    extent.add_argument("--round", type=int, nargs="+", help="play only these rounds")
    arguments = parser.parse_args()
    if sys.platform != "linux":
        parser.error("it needs Linux, to find its victims and to change their limits")
    wanted = float("inf") if arguments.round else arguments.faults
    started = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="chaos-") as folder:
        numbers = arguments.round or itertools.count()
        landed, rounds, failures = soak(
            arguments.seed, numbers, wanted, arguments.longest, arguments.retries, Path(folder)
        )
    for kind in (*BLOWS, *FINALES):
        print(f"{landed[kind]:7}  {kind}")
    print(
        f"{landed.total():7}  faults landed in {rounds.total()} rounds, over {len(rounds)} pairs of"
        f" job and start method, in {time.monotonic() - started:.0f} s; {failures} rounds failed"
    )
    return bool(failures or not landed)


if __name__ == "__main__":
    sys.exit(main())
