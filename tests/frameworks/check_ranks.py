"""Hangs under real launchers, and across two hosts. Each host is a network namespace."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
from ranks.rank_jobs import RUN, line_of, started
from why_targets import unstuck

JOB = Path(__file__).parent / "jobs" / "ranks_hang.py"
EXAMPLE = Path(__file__).parents[2] / "examples" / "two_ranks.py"
TORCHRUN = ["-m", "torch.distributed.run", "--master-port=29500"]
ACCELERATE = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2"]

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or os.getuid() != 0, reason="needs root, for network namespaces"
)


class Host:
    def __init__(self, name):
        script = f"hostname {name} && ip link set lo up && echo && exec cat"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.holder = subprocess.Popen(["unshare", "--net", "--uts", "sh", "-c", script], **pipes)
        assert self.holder.stdout.readline()
        self.prefix = ["nsenter", "--target", str(self.holder.pid), "--net", "--uts"]

    def ip(self, command):
        subprocess.run([*self.prefix, "ip", *command.split()], check=True)

    def close(self):
        self.holder.communicate()


def marked(*markers):
    return [line_of(marker, JOB) for marker in markers]


@pytest.mark.parametrize("mode", ["why", "run"])
@pytest.mark.parametrize(
    ("name", "launcher", "expected"),
    [
        ("spawn", [], ["rank 0 waits in barrier", *marked("spawn: late", "spawn: waits")]),
        (
            "accelerate",
            [*ACCELERATE, "--main_process_ip=127.0.0.1"],
            ["different collectives", "all_gather", *marked("accelerate: 0", "accelerate: 1")],
        ),
        (
            "lightning",
            [],
            ["different collectives", "a synced metric", *marked("lightning: 0")],
        ),
    ],
    ids=["spawn", "accelerate", "lightning"],
)
def test_ranks_under_a_launcher(tmp_path, name, launcher, expected, mode):
    python = [*RUN, "--notice-after", "4"] if mode == "run" else [sys.executable]
    if (name, mode) == ("lightning", "run"):  # The checkpoint's barrier pairs with the metric's.
        expected = [*expected, f"a checkpoint ({line_of('lightning: 1', JOB)})"]
    with (
        contextlib.closing(Host("localhost")) as host,
        started(
            tmp_path, [*host.prefix, *python, *launcher, JOB, name], MASTER_ADDR="127.0.0.1"
        ) as job,
    ):
        (rank,) = job.fault("hang")

        def is_named(pid):
            told = (event["message"] for event in job.events("rank_stall"))
            texts = told if mode == "run" else [unstuck("why", pid).stdout.partition("\n\n")[0]]
            return any(print(text) or all(part in text for part in expected) for text in texts)

        job.wait_for(lambda: is_named(job.process.pid) and is_named(rank), expected)


def test_ranks_of_a_machine_that_was_never_started(tmp_path):
    command = [sys.executable, *TORCHRUN, "--nnodes=2", "--master-addr=127.0.0.1", JOB, "plain"]
    with (
        contextlib.closing(Host("localhost")) as host,
        started(tmp_path, [*host.prefix, *command]) as job,
    ):
        expected = "waiting: torchrun waits at the rendezvous for a machine that has not joined"
        job.wait_for(lambda: unstuck("why", job.process.pid).stdout.startswith(expected), expected)


def test_ranks_on_two_hosts(tmp_path):
    with contextlib.ExitStack() as stack:
        hosts = [stack.enter_context(contextlib.closing(Host(f"node{n}"))) for n in (0, 1)]
        hosts[0].ip(f"link add wire type veth peer name wire netns {hosts[1].holder.pid}")
        jobs = []
        for number, host in enumerate(hosts):
            host.ip(f"address add 10.77.0.{number + 1}/24 dev wire")
            host.ip("link set wire up")
            place = ["--nnodes=2", f"--node-rank={number}", "--nproc-per-node=2"]
            place += ["--master-addr=10.77.0.1", f"--local-addr=10.77.0.{number + 1}"]
            command = [*host.prefix, *RUN, "--notice-after", "6", *TORCHRUN, *place, JOB, "plain"]
            job = started(tmp_path / str(number), command, GLOO_SOCKET_IFNAME="wire")
            jobs.append(stack.enter_context(job))
        (pid,) = jobs[1].fault("hang")

        def told(job, *parts):
            events = job.events("rank_stall")
            return [event for event in events if all(part in event["message"] for part in parts)]

        late = f"rank 3 (node1, pid {pid}) is waiting for a signal"
        expected = ["ranks 0, 1 and 2 wait in all_reduce #2", late, *marked("plain: late")]
        for job in jobs:
            first = job.wait_for(lambda job=job: told(job, *expected), expected)[0]
            assert [event["seconds"] for event in told(job)].count(first["seconds"]) == 1
        assert "nothing is known of ranks 2 and 3" in unstuck("why", jobs[0].process.pid).stdout

        hosts[1].ip("link set wire down")
        jobs[0].wait_for(lambda: told(jobs[0], "ranks 2 and 3 are silent", "host is gone"), "that")
        without_store = [late, "ranks 0 and 1 are silent", "store does not answer"]
        jobs[1].wait_for(lambda: told(jobs[1], *without_store), without_store)
        print(*(job.stderr for job in jobs), sep="\n=====\n")


def test_ranks_example_is_silent_and_has_the_weights_of_plain_torchrun():
    done = subprocess.run([sys.executable, EXAMPLE], capture_output=True, text=True, check=True)
    assert "equal, bit for bit" in done.stdout
    assert "unstuck:" not in done.stderr
