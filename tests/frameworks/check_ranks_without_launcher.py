"""Ranks that the tests start themselves: more hangs, the job's store, and no recorder."""

import contextlib
import socket

import psutil
import support
from ranks import answers
from ranks.rank_jobs import RUN, SCENES, line_of, started
from why_targets import needs_ptrace

pytestmark = support.linux_only


PROGRAM = """
import os, pathlib, socket, sys, threading, time
import torch, torch.distributed as dist

def wait_for(name):
    while not os.path.exists(f"../{name}"):
        time.sleep(0.05)  # late

rank, port = int(os.environ["SLURM_PROCID"]), int(os.environ["PORT"])
pathlib.Path(f"../ready {rank}").touch()
wait_for(f"ready {1 - rank}")
listener = None if rank else socket.create_server(("127.0.0.1", port)).detach()
store = dist.TCPStore("127.0.0.1", port, 2, not rank, master_listen_fd=listener)
dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
for _ in range(30):
    time.sleep(0.05 * rank)
    dist.all_reduce(torch.ones(1))
if os.fork() == 0:
    os._exit(0)
os.wait()
print([k for k in store.list_keys() if "unstuck" in k], len(threading.enumerate()), flush=True)
dist.barrier()
if rank:
    wait_for("go on")
dist.barrier()
assert "torch._inductor" not in sys.modules, "reading the recorder has imported it"
class Rows(torch.utils.data.IterableDataset):
    __iter__ = lambda self: iter(torch.arange(9.0)[:, None])
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
for batch in torch.utils.data.DataLoader(Rows()):
    model(batch).sum().backward()
wait_for("warned")
if rank:  # It outlives the store by several checks.
    wait_for("first has ended")
    time.sleep(2)
"""


@needs_ptrace
def test_a_watchdog_for_each_rank_as_under_srun(tmp_path):
    (tmp_path / "job.py").write_text(PROGRAM)
    with contextlib.ExitStack() as stack:
        # The port stays ours, and the store can still listen on it.
        holder = stack.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        command = [*RUN, "--notice-after", "7", tmp_path / "job.py"]
        variables = {"PORT": str(holder.getsockname()[1]), "SLURM_NTASKS": "2"}
        first, second = jobs = [
            stack.enter_context(started(tmp_path / rank, command, SLURM_PROCID=rank, **variables))
            for rank in "01"
        ]

        def told():
            return [event for job in jobs for event in job.events("rank_stall")]

        def is_watchdog(process):
            with contextlib.suppress(psutil.Error):
                is_ours = process.environ().get("UNSTUCK_LOG", "").startswith(str(tmp_path))
                return is_ours and "unstuck._watchdog" in " ".join(process.cmdline())

        def names_the_late_line():  # On a loaded machine an early notice may lack the look.
            return next((e["message"] for e in told() if "# late" in e["message"]), None)

        notice = first.wait_for(names_the_late_line, "a notice")
        (tmp_path / "go on").touch()
        first.wait_for(lambda: first.events("same_rows") + second.events("same_rows"), "a warning")
        watchdogs = [p for p in psutil.process_iter() if is_watchdog(p)]
        assert len(watchdogs) == 2 and sum(len(p.net_connections("tcp")) for p in watchdogs) == 1
        (tmp_path / "warned").touch()
        assert first.process.wait(support.PATIENCE) == 0
        (tmp_path / "first has ended").touch()
        assert second.process.wait(support.PATIENCE) == 0
    assert first.stdout.endswith("[] 1\n"), "a healthy job writes no keys, and sees no thread"
    assert len({event["seconds"] for event in told()}) == len(told()), "each answer is printed once"
    assert "rank 0 waits in barrier #32 (job.py:25) for rank 1" in notice
    assert len(first.events("same_rows") + second.events("same_rows")) == 1
    printed = (first.stderr + second.stderr).splitlines()
    printed = [line for line in printed if line and "hostname of the client" not in line]  # no DNS
    assert all(line.startswith(("unstuck: ", "  ")) for line in printed)


def test_the_stacks_do_without_a_recorder_and_before_a_short_timeout(tmp_path):
    # The notice is due at half the timeout, and the other half must outlast a pause.
    variables = {"SHORT_TIMEOUT": "12", "TORCH_FR_BUFFER_SIZE": "0"}
    with started(tmp_path, [*RUN, SCENES, "short_timeout"], **variables) as job:
        job.wait_for(lambda: "Timed out" in job.stderr, "torch's own timeout")
    before = job.stderr.partition("Traceback")[0]
    assert f"rank 0 waits in barrier ({line_of('short: waits')}) for rank 1" in before
    assert line_of("short: late") in before
    assert "TORCH_FR_BUFFER_SIZE turns torch's Flight Recorder off" in before


@needs_ptrace
def test_run_names_the_other_scenes(tmp_path, subtests):
    scenes = {*answers.IN_BOTH_MODES, *answers.UNDER_RUN} - {*answers.QUICK_RUN}
    answers.check_run(tmp_path, subtests, sorted(scenes))


@needs_ptrace
def test_why_names_the_other_scenes(tmp_path, subtests):
    answers.check_why(tmp_path, subtests, sorted({*answers.IN_BOTH_MODES} - {*answers.QUICK_WHY}))
