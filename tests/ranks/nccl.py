"""Writes entries as ProcessGroupNCCL does, going by its source, since no GPU can."""

import pickle
import sys
import time

C10D = "/site-packages/torch/distributed/distributed_c10d.py"


class Nccl:
    """One rank's recorder, for one group. Each method returns the entry that has the events."""

    def __init__(self, rank, group="0", version=(2, 13)):
        self.rank, self.group, self.version = rank, group, version
        self.entries, self.collectives, self.transfers = [], 0, 0
        self.status = {"last_enqueued_collective": -1, "last_completed_collective": -1}
        self.readings = 0

    def collective(self, name, sizes=((8, 2),), line=1):
        self.collectives += 1
        return self._queue(self._record(name, sizes, name, line), self.collectives)

    def transfer(self, function, peer):
        """`function` is send, recv, isend or irecv."""
        self.transfers += 1
        self.collectives += self.version < (2, 4)
        return self._queue(self._record_transfer(function, peer), self.transfers)

    def batch(self, *members):
        """Early versions count it as a collective, and later ones as a transfer."""
        self.collectives += self.version < (2, 6)
        self.transfers += self.version >= (2, 6)
        for function, peer in members:
            self._record_transfer(function, peer)
        return self._queue(self._record("coalesced", (), "batch_isend_irecv"), self.transfers)

    def uneven_all_gather(self):
        self.collectives += 1
        for rows in (3, 5 + self.rank):
            self._record("_broadcast_oop", [(rows,)], "all_gather")
        return self._queue(self._record("ALLGATHER_coalesced", (), "all_gather"), self.collectives)

    def end(self, entry):
        entry.update(state="completed", retired=True)
        self.status["last_completed_collective"] = entry["work"]

    def _queue(self, entry, number):
        entry["work"] = self.status["last_enqueued_collective"] = number
        return entry

    def _record_transfer(self, function, peer):
        name = f"send {self.rank}->{peer}" if "send" in function else f"recv {self.rank}<-{peer}"
        return self._record(name, [(4,)], function)

    def _record(self, name, sizes, function, line=1):
        frames = [(C10D, function, 1), ("/project/train.py", "step", line)]
        entry = {
            "pg_id": 0,
            "profiling_name": f"nccl:{name}",
            "time_created_ns": time.time_ns(),
            "input_sizes": [list(size) for size in sizes],
            "state": "scheduled",
            "retired": False,
            "frames": [{"filename": f, "name": n, "line": at} for f, n, at in frames],
        }
        if self.version < (2, 4):
            entry["seq_id"] = self.collectives
        else:
            entry["process_group"] = self.group, "undefined"
            entry["collective_seq_id"], entry["p2p_seq_id"] = self.collectives, self.transfers
            entry["input_dtypes"] = ["BFloat16"] * len(sizes)
        if self.version >= (2, 5):
            entry["timeout_ms"] = 600_000
        self.entries.append(entry)
        return entry

    def dump(self, members=(0, 1)):
        return {"entries": self.entries, "pg_config": {0: members}, "pg_status": {"0": self.status}}

    def install(self):
        """Has this rank's gloo job pass for one on NCCL."""
        from unstuck._diagnose import known

        def dump(with_entries, *_):
            self.readings += with_entries
            return pickle.dumps(self.dump())

        known.BLOCKING_BACKENDS = ()
        sys.modules["torch"]._C._distributed_c10d._dump_nccl_trace = dump
        return self
