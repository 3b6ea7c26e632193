"""Simulates a hang of thousands of ranks: `python benchmarks/ranks.py [RANKS ...]`.

The ranks' facts are made up. The store is torch's own, on the loopback address, and each machine
of 8 ranks has a connection of its own, over which it runs the watchdog's real exchange. The
machines take turns, so the time is that of all of them together.
"""

import socket
import sys
import time
from dataclasses import dataclass, replace

from torch.distributed import TCPStore

from unstuck._core.frames import Frame
from unstuck._diagnose.known import BACKWARD
from unstuck._diagnose.snapshot import Batches, Call, Rank
from unstuck._watchdog.ranks.exchange import Exchange
from unstuck._watchdog.ranks.store import Store, connect

PATIENCE = 120


class CountingStore(Store):
    moved = queries = 0

    def _ask(self, query, *parts):
        reply = super()._ask(query, *parts)
        self.queries += 1
        self.moved += 1 + sum(map(len, parts)) + len(reply)
        return reply


@dataclass
class Result:
    answers: list
    seconds: float
    moved: int
    queries: int


def facts_of(number, size, late):
    """All wait for the gradients of a data-parallel group, or for a neighbour that does."""
    step = Frame("/project/train.py", 88, "step")
    across = Call("all_reduce", step, BACKWARD, None, f"dp{number % 8}", [(number % 8, size, 8)])
    across = replace(across, number=812, recorded_as="all_reduce", shapes="float[6553600]")
    counts = {across.group: 812, f"tp{number // 8}": 9000, "0": 3}
    rank = Rank(number, size, 4000 + number % 8, f"node{number // 8}", counts=counts)
    rank = replace(rank, recent=[replace(across, members=())] * 3, loaders=[Batches(2, 900, 41)])
    if number == late:
        account = ["waits for the lock on /data/cache.lock", "at dataset.py:57 in __getitem__"]
        counts = {**counts, across.group: 811}
        return replace(rank, counts=counts, recent=(), verdict="waiting", account=account)
    if number % 8 != late % 8:
        first = number - number % 8
        across = replace(across, group=f"tp{first // 8}", members=[(first, first + 8, 1)])
        across = replace(across, number=9001, inside="", where=Frame("/project/model.py", 31, "f"))
    return replace(rank, call=replace(across, waited=300.0, timeout=600.0))


def loopback_store():
    """Torch's server listens on every address, unless it is given a socket."""
    listener = socket.create_server(("127.0.0.1", 0))
    return TCPStore(*listener.getsockname(), is_master=True, master_listen_fd=listener.detach())


def simulate(size, late, per_machine=8):
    server = loopback_store()
    firsts = range(0, size, per_machine)
    stores = [CountingStore(connect("127.0.0.1", server.port), PATIENCE) for _ in firsts]
    judge, *others = map(Exchange, stores)
    facts = ([facts_of(n, size, late) for n in range(size)[f : f + per_machine]] for f in firsts)
    own, *theirs = facts
    start = time.monotonic()
    question, _ = judge.ask(to_hear=3.0, to_look=PATIENCE)
    judge.contribute(question, own.copy)
    for exchange, ranks in zip(others, theirs, strict=True):
        exchange.contribute(exchange.new_question(), ranks.copy)
    answers = [judge.judge(question, size, limit=300), *(other.fetch(question) for other in others)]
    seconds = time.monotonic() - start
    for store in stores:
        store.close()
    return Result(answers, seconds, sum(s.moved for s in stores), sum(s.queries for s in stores))


if __name__ == "__main__":
    import resource

    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    for size in map(int, sys.argv[1:] or (1000, 2000, 10_000)):
        result = simulate(size, late=size * 7 // 10 + 3)
        print(
            f"{size:,} ranks: {result.seconds:.1f} s, {result.moved / 1e6:.1f} MB"
            f" ({result.moved / size:,.0f} bytes a rank), {result.queries:,} queries"
        )
    print(*result.answers[0].lines, sep="\n  ")
