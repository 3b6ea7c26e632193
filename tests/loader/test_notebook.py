"""In a real Jupyter kernel."""

import pytest
import support

CELLS = [
    """
import os, time, torch, unstuck
SCALE = 3
class Numbers(torch.utils.data.Dataset):
    def __len__(self): return 4
    def __getitem__(self, n): return n * SCALE
def load():
    loader = unstuck.DataLoader(Numbers(), 2, num_workers=2, collate_fn=lambda items: sum(items),
                                multiprocessing_context="spawn")
    return list(loader)
pool = unstuck.ProcessPoolExecutor(1)
def f(n): return n + 1
print(load(), pool.submit(f, 1).result())
""",
    """
SCALE = 4
def f(n): return n + 2
print(load(), pool.submit(f, 1).result())
""",
    """
def nap(n):
    time.sleep(0.1)
    return 1 / n
print(len(list(unstuck.map(nap, range(30), workers=1, on_error="skip"))))
""",
]


def test_code_from_cells_reaches_workers_and_notices_reach_the_notebook(tmp_path):
    pytest.importorskip("ipykernel")
    source = f"""
        import json, jupyter_client
        manager = jupyter_client.KernelManager(transport="ipc", ip="kernel")
        manager.start_kernel()
        client = manager.blocking_client()
        client.start_channels()
        client.wait_for_ready()

        def show(message):
            content = message["content"]
            print(content.get("text") or content.get("evalue") or "", end="", flush=True)

        for cell in {CELLS!r}:
            client.execute_interactive(cell, output_hook=show)
        manager.shutdown_kernel()
    """
    if support.WINDOWS:  # which has no ipc transport
        source = source.replace('transport="ipc", ip="kernel"', 'ip="127.0.0.1"')
    shown = support.run_script(tmp_path, source).stdout
    printed = [line for line in shown.splitlines() if line.startswith("[")]
    assert printed == ["[3, 15] 2", "[4, 20] 3"]
    assert "unstuck: skipped item 0" in shown
    assert "30/30" in shown
