"""`unstuck why` on a real kernel, and `%load_ext unstuck` in one."""

import contextlib
import json

import psutil
import pytest
import support
from watched_jobs import all_of
from why_targets import Target, unstuck_python

pytestmark = support.linux_only
jupyter_client = pytest.importorskip("jupyter_client")
FIRST = """\
import asyncio, multiprocessing, os, queue, threading, time
def hang(_):
    threading.Event().wait()
"""


class Kernel:
    def __init__(self, manager):
        self.manager, self.client = manager, manager.blocking_client()
        self.client.start_channels()
        self.client.wait_for_ready(support.PATIENCE)
        self.printed = {}  # by the cell's message

    def read_until(self, condition):
        while True:
            message = self.client.get_iopub_msg(timeout=support.PATIENCE)
            cell, content = message["parent_header"].get("msg_id"), message["content"]
            text = content.get("text") or content.get("evalue", "")
            self.printed[cell] = self.printed.get(cell, "") + text
            if condition(cell, content):
                return self.printed[cell]

    def finish(self, own):
        return self.read_until(lambda c, said: c == own and said.get("execution_state") == "idle")

    def run(self, code):
        return self.finish(self.client.execute(code))

    @contextlib.contextmanager
    def running(self, code):
        """The code must print "go"."""
        own = self.client.execute(code, allow_stdin=True, stop_on_error=False)
        self.read_until(lambda cell, _: cell == own and "go" in self.printed[cell])
        yield own
        self.manager.interrupt_kernel()
        self.finish(own)

    def why(self, *flags):
        Target(psutil.Process(self.manager.provisioner.pid), None, []).let_run(0.3)
        return unstuck_python("-m", "unstuck", "why", self.manager.provisioner.pid, *flags)


@contextlib.contextmanager
def kernel_in(folder):
    folder.mkdir()
    manager = jupyter_client.KernelManager(transport="ipc", ip=str(folder / "k"))
    manager.start_kernel(cwd=folder, env=support.script_environment(IPYTHONDIR=str(folder)))
    try:
        kernel = Kernel(manager)
        kernel.run(FIRST)
        yield kernel
        kernel.client.stop_channels()
    finally:
        manager.shutdown_kernel(now=True)


def cells(folder):
    with kernel_in(folder) as kernel:
        idle = json.loads(kernel.why("--json"))
        assert idle["summary"].endswith("is an idle kernel: no cell is running")
        assert [thread["name"] for thread in idle["processes"][0]["threads"]] == ["MainThread"]
        with kernel.running("print('go')\nitems = queue.Queue()\nitems.get()"):
            first, second, *_ = kernel.why().splitlines()
            assert "is waiting for an item from a queue" in first
            assert second == "  at Cell In[2], line 3:  items.get()"
        with kernel.running("print('go')\nfor n in range(90000):\n    time.sleep(0.01)"):
            assert json.loads(kernel.why("--json"))["position"]["total"] == 90000
        with kernel.running("with multiprocessing.Pool(1) as p:\n  print('go'); p.map(hang, [1])"):
            assert "at Cell In[1], line 3 in hang:  threading.Event().wait()" in kernel.why()


def cells_that_the_kernel_runs_in_other_ways(folder):
    with kernel_in(folder) as kernel:
        with kernel.running("%%time\nprint('go'); n = 1\nwhile n:\n    time.sleep(0.1)"):
            assert "in the loop at Cell In[2], line 3:  while n:" in kernel.why()
        with kernel.running("print('go')\n!cat"):
            assert "help: a cell cannot answer it" in kernel.why()
        with kernel.running("print('go')\ninput()"):
            assert "is waiting for input in its notebook" in kernel.why()
        with kernel.running("print('go')\nfor n in range(90000):\n    await asyncio.sleep(0.01)"):
            assert json.loads(kernel.why("--json"))["position"]["total"] == 90000


def the_extension(folder):
    with kernel_in(folder) as kernel:
        assert "must be a number of seconds" in kernel.run(
            "%load_ext unstuck\ntry:\n    %unstuck soon\nexcept Exception as e:\n    print(e)"
        )
        kernel.run("%unstuck 2s")
        assert "after 2 s without progress" in kernel.run("%unstuck")
        told = []
        for code in ("hang(0)", "await asyncio.Queue().get()"):
            # The kernel's event loop takes an interruption only when it wakes.
            wake = "def tick(): asyncio.get_running_loop().call_later(1, tick)\ntick()"
            with kernel.running(f"print('go')\n{wake}\n{code}") as cell:
                kernel.read_until(lambda _, said: "unstuck: " in said.get("text", ""))
                told.append(cell)
        assert "at Cell In[1], line 3 in hang:  threading" in kernel.printed[told[0]]
        assert "called at Cell In[5], line 4:  hang(0)" in kernel.printed[told[0]]
        assert "the cell is waiting for an item from a queue" in kernel.printed[told[1]]
        kernel.why("--seconds=7")  # It stands for that long, between two cells.
        kernel.run("for n in range(30):\n    time.sleep(0.25)\n%unload_ext unstuck")
        assert [cell for cell, text in kernel.printed.items() if "unstuck: " in text] == told


def test_in_real_kernels(tmp_path, subtests):
    pytest.importorskip("ipykernel")
    all_of([the_extension, cells, cells_that_the_kernel_runs_in_other_ways], tmp_path, subtests)
