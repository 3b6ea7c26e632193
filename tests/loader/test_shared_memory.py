"""A delivered tensor never moves, and shares memory with just what it shares it with on stock."""

from pathlib import Path

import pytest
import support

pytestmark = support.linux_only


@pytest.mark.parametrize("strategy", ["file_descriptor", "file_system"])
def test_every_way_to_view_send_fork_or_write_gives_what_stock_gives(tmp_path, strategy):
    source = Path(__file__).with_name("shared_memory_program.py").read_text()
    stock, ours = (
        support.run_with_torch(tmp_path, source, side, strategy).stdout.splitlines()
        for side in ("stock", "ours")
    )
    assert len(stock) > 100
    assert ours == stock


def test_kept_batches_leave_descriptors_to_the_program_and_never_move(tmp_path):
    source = """
        import multiprocessing, os, resource, torch, unstuck

        def first(tensor):
            return tensor.flatten()[0].item()

        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        fork = multiprocessing.get_context("fork")
        rows = [torch.full((size,), float(n)) for n in range(150) for size in (10, 3000, 10_000)]
        for batch_size in (1, None):  # With None, the worker keeps each tensor that it sends.
            options = {"num_workers": 1, "multiprocessing_context": fork}
            kept = list(unstuck.DataLoader(rows, batch_size, **options))
            files = [open(os.devnull) for _ in range(30)]
            del files
            addresses = [batch.data_ptr() for batch in kept]
            with fork.Pool(1) as pool:
                print(pool.map(first, kept[::20], 1) == list(map(first, rows[::20])))
            print([batch.share_memory_().data_ptr() for batch in kept] == addresses)
            del kept
    """
    assert support.run_with_torch(tmp_path, source).stdout.split() == ["True"] * 4


def test_batches_that_are_shared_by_name_leave_nearly_all_descriptors(tmp_path):
    source = """
        import os, resource, torch, unstuck

        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        torch.multiprocessing.set_sharing_strategy("file_system")
        rows = [torch.full((50_000,), float(n)) for n in range(300)]
        kept = list(unstuck.DataLoader(rows, num_workers=1, multiprocessing_context="fork"))
        files = [open(os.devnull) for _ in range(190)]
        print(torch.equal(torch.cat(kept), torch.stack(rows)))
    """
    assert support.run_with_torch(tmp_path, source).stdout.split() == ["True"]


def test_a_result_with_more_shared_tensors_than_one_send_takes_arrives_shared(tmp_path):
    source = """
        import multiprocessing, numpy as np, torch, unstuck

        def everything():
            return counters, np.ones(100_000), torch.full((100_000,), 2.0)

        torch.set_num_threads(1)
        counters = [torch.zeros(1).share_memory_() for _ in range(230)]
        with unstuck.Pool(1, context=multiprocessing.get_context("fork")) as pool:
            received, array, tensor = pool.apply(everything)
        for counter in received:
            counter += 1
        print(sum(counters).item(), array.sum(), tensor.sum().item())
    """
    assert support.run_with_torch(tmp_path, source).stdout.split() == [
        "230.0",
        "100000.0",
        "200000.0",
    ]
