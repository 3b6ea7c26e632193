"""Loaders on a real device: `pytest tests/gpu -rs`. Each job is a process of its own.

UNSTUCK_TEST_DEVICE=cpu runs those that need no CUDA on the CPU, to check the tests themselves.
"""

import os
import textwrap

import pytest
import support

torch = pytest.importorskip("torch")
# Unlike is_available(), counting does not start CUDA, which would spoil the other tests' forks.
DEVICE = os.environ.get("UNSTUCK_TEST_DEVICE") or (
    "cuda" if torch.cuda.device_count() else "mps" if torch.backends.mps.is_available() else None
)
pytestmark = pytest.mark.skipif(not DEVICE, reason="needs a GPU")
needs_cuda = pytest.mark.skipif(DEVICE != "cuda", reason="needs CUDA")

COMMON = f"""
import os, sys, time, support, torch, unstuck
from torch.utils import data

DEVICE = {DEVICE!r}

class Rows:
    def __init__(self, size=8, device="cpu", held=None, fuse=None):
        self.size, self.device, self.held, self.fuse = size, device, held, fuse

    def __len__(self):
        return 64

    def __getitem__(self, index):
        if index == 40 and self.fuse and self.fuse.blow():
            support.kill()
        return torch.full([self.size], float(index), device=self.device)

def are_right(batches):
    return [row.unique().item() for batch in batches for row in batch.cpu()] == list(range(64))

if __name__ == "__main__":
"""


def run(tmp_path, body, *arguments, **variables):
    source = COMMON + textwrap.indent(textwrap.dedent(body), "    ")
    return support.run_script(tmp_path, source, *arguments, **variables)


@pytest.mark.parametrize("size", [8, 1 << 18])
@pytest.mark.parametrize("pins", ["", "pins"])
def test_a_late_non_blocking_copy_gets_its_own_batch(tmp_path, size, pins):
    body = """
        rows, pins = Rows(int(sys.argv[1])), bool(sys.argv[2])
        loader = unstuck.DataLoader(rows, 2, num_workers=2, pin_memory=pins)
        work, copies = torch.eye(8 if DEVICE == "cpu" else 4096, device=DEVICE), []
        for batch in loader:
            work = work @ work  # The copy queues behind this.
            copies.append(batch.to(DEVICE, non_blocking=True))
        assert are_right(copies)
    """
    run(tmp_path, body, size, pins)


@pytest.mark.parametrize("cap", ["1", "2"], ids=["one process", "a process each"])
@support.needs_fork
def test_a_fork_leaves_a_devices_generator_and_a_pinned_tensor_alone(tmp_path, cap):
    body = """
        pinned = torch.ones(1 << 16, pin_memory=DEVICE == "cuda")
        held = torch.Generator(DEVICE), torch.ones(4, device=DEVICE), pinned, pinned.numpy()
        rows = Rows(held=held, fuse=support.Fuse("."))
        options = {"num_workers": 2, "multiprocessing_context": "fork"}
        assert are_right(unstuck.StatefulDataLoader(rows, 2, retries=2, **options))
        assert rows.fuse.blown
    """
    assert run(tmp_path, body, UNSTUCK_MAX_WORKERS=cap).stderr.count("was killed by") == 1


def test_no_worker_starts_the_device_unasked(tmp_path):
    body = """
        torch.ones(1, device=DEVICE)
        options = {"num_workers": 2, "multiprocessing_context": "spawn"}
        is_started = lambda _: torch.cuda.is_initialized()
        assert not any(unstuck.StatefulDataLoader(Rows(), 2, collate_fn=is_started, **options))
    """
    run(tmp_path, body)


@needs_cuda
def test_batches_are_pinned_on_the_current_device_only(tmp_path):
    body = """
        torch.cuda.set_device(torch.cuda.device_count() - 1)
        batches = list(unstuck.DataLoader(Rows(1 << 16), 2, num_workers=2, pin_memory=True))
        assert are_right(batches) and all(batch.is_pinned() for batch in batches)
        assert not any(map(torch._C._cuda_hasPrimaryContext, range(torch.cuda.current_device())))
    """
    run(tmp_path, body)


@needs_cuda
def test_workers_return_cuda_tensors_and_keep_no_context_when_idle(tmp_path):
    body = """
        options = {"num_workers": 2, "multiprocessing_context": "spawn", "reuse_workers": True}
        batches = iter(unstuck.DataLoader(Rows(device=DEVICE), 2, **options))
        workers = batches._workers
        assert are_right(batch.cpu() for batch in batches)
        support.wait_until(lambda: not any(worker.is_alive() for worker in workers))
    """
    run(tmp_path, body)


@support.linux_only
def test_a_library_that_starts_the_device_is_imported_whole_only_by_workers(tmp_path):
    (library := tmp_path / "site-packages").mkdir()
    start = "torch.cuda.init()" if DEVICE == "cuda" else "torch.cuda._initialized = True"
    (library / "starts.py").write_text(f"import torch\n{start}\nimport colorsys\nprint('whole')")
    body = """
        rows = Rows(device=DEVICE)
        loader = unstuck.DataLoader(rows, 2, num_workers=2, multiprocessing_context="spawn")
        assert are_right(batch.cpu() for batch in loader)
    """
    source = "import starts" + COMMON + textwrap.indent(textwrap.dedent(body), "    ")
    path = os.pathsep.join([str(library), support.script_environment()["PYTHONPATH"]])
    assert support.run_script(tmp_path, source, PYTHONPATH=path).stdout.count("whole") == 3
