"""Snapshots of the twins, and what each must be judged as. Run this file to record new ones."""

import json
import lzma
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))
from why_targets import running, unstuck_python

TWINS = Path(__file__).with_name("twins.py")
STORED = Path(__file__).with_name("snapshots.json.xz")
# The hung twin's verdict, its fate, and words of its first line.
HUNG = {
    "descends": ("waiting", "stuck", "compares with NaN"),
    "copies": ("unknown", "open", "has seen the same values for"),
    "polls_a_server": ("unknown", "open", "has seen the same values for"),
    "asks_an_object": ("unknown", "open", "has seen the same values for"),
    "has_a_deadline": ("waiting", "stuck", "has seen the same values for"),
    "retries": ("waiting", "stuck", "ends in `except FileNotFoundError`"),
    "swallows_errors": ("busy", "open", "ends in `except "),
    "draws": ("waiting", "stuck", "one random draw after another"),
    "filters": ("unknown", "open", "hand nothing on"),
    "searches": ("waiting", "stuck", "has seen the same values for"),
    "streams": ("waiting", "stuck", "a socket connected to 127.0.0.1"),
    "times_out": ("waiting", "stuck", "a socket connected to 127.0.0.1"),
    "requeues": ("unknown", "open", "a queue's items to be done"),
    "is_notified": ("unknown", "open", "Condition"),
    "leaks_a_lock": ("deadlocked", "dead", "no living thread is seen to hold"),
    "beats": ("waiting", "stuck", "a pipe that no other process writes to"),
    "shares_a_counter": ("unknown", "open", "cannot be read"),
    "awaits": ("waiting", "stuck", "a queue's items to be done"),
    "runs_a_tool": ("unknown", "open", "is running `sleep`"),
    "orders_work": ("waiting", "stuck", "in a sleep"),
    "compares_with_nan": ("unknown", "open", "compares with NaN"),
    "takes_slow_turns": ("waiting", "stuck", "has seen the same values for"),
    "fills_a_buffer": ("unknown", "open", ""),
    "walks_through_days": ("unknown", "open", "has seen the same values for"),
    "hears_only_pings": ("unknown", "open", "a socket connected to 127.0.0.1"),
    "pauses_in_each_try": ("unknown", "open", "ends in `except OSError`"),
    "has_lost_its_consumer": ("waiting", "stuck", "a task has raised KeyError"),
    "joins_a_thread_pool": ("waiting", "stuck", "_handle_workers"),
}
UNSEEN = {
    "works_unseen": ("unknown", "open", "cannot be seen"),
    "deletes_in_batches": ("unknown", "open", "has seen the same values for"),
    "keeps_results": ("unknown", "open", "has no exit"),
    "runs_elsewhere": ("unknown", "open", "elsewhere, through srun"),
    "relays": ("unknown", "open", "Event"),
    "chains_timers": ("unknown", "open", "Event"),
    "chains_callbacks": ("unknown", "open", "Event"),
    "sends_a_large_task": ("unknown", "open", "a future"),
    "sends_a_slow_task": ("unknown", "open", "a future"),
    "computes_beside": ("unknown", "open", "a pipe"),
    "computes_natively": ("unknown", "open", "Event"),
    "waits_for_a_quota": ("waiting", "rests", "only the clock ends"),
    "bides_its_time": ("waiting", "rests", "only the clock ends"),
}
EXPECTED = {
    **{f"{name}-healthy": ("working", "advances", "") for name in HUNG},
    **{f"{name}-hung": answer for name, answer in HUNG.items()},
    **{f"{name}-healthy": answer for name, answer in UNSEEN.items()},
}
LOOK = """
import sys
from unstuck._diagnose import codec
from unstuck._diagnose.watch import Watch
print(codec.dumps(Watch(int(sys.argv[1])).look(2.5).job.snapshot))
"""


def record(case, script=TWINS):
    with running(f"twins.{case}", script=script) as target:
        target.let_run(1)
        return unstuck_python("-c", LOOK, target.pid)


def stored():
    return json.loads(lzma.decompress(STORED.read_bytes()))


def _without_this_machine(text):
    text = re.sub(r'"/[^"]*/lib/python', '"/env/lib/python', text)
    text = text.replace(json.dumps(sys.executable), '"/env/bin/python"')
    return text.replace(str(TWINS.parent), "/project")


if __name__ == "__main__":
    kept = stored() if STORED.exists() else {}
    missing = [case for case in EXPECTED if case not in kept]
    with ThreadPoolExecutor(8) as threads:
        texts = map(_without_this_machine, threads.map(record, missing))
    kept |= zip(missing, texts, strict=True)
    STORED.write_bytes(lzma.compress(json.dumps(kept).encode()))
