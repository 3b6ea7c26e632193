"""Under a real cgroup limit."""

import contextlib
import os

import pytest
import support

from unstuck._os import cgroups

pytestmark = support.linux_only


@pytest.fixture
def limited(tmp_path):
    """Runs a script in a new cgroup beneath ours."""
    folder = (
        next(iter(cgroups.folders("memory")), tmp_path / "none") / f"unstuck-test-{os.getpid()}"
    )
    try:
        folder.mkdir()
    except OSError:
        pytest.skip("needs the right to make a cgroup")

    def run(megabytes, source, *arguments):
        names = [
            name for name in ("memory.max", "memory.limit_in_bytes") if (folder / name).exists()
        ]
        if not names:
            pytest.skip("needs the memory controller in a new cgroup")
        (folder / names[0]).write_text(str(megabytes << 20))
        enter = ["sh", "-c", f'echo $$ > {folder}/cgroup.procs && exec "$@"', "-"]
        return support.run_script(tmp_path, source, *arguments, prefix=enter, check=False)

    yield run

    def is_removed():
        with contextlib.suppress(OSError):
            folder.rmdir()
        return not folder.exists()

    support.wait_until(is_removed)


def test_a_climbing_worker_is_named_before_the_kernel_kills_it(limited):
    source = """
        import time, unstuck
        def leak():
            kept = []
            while True:
                kept.append(b"x" * (2 << 20))
                time.sleep(0.05)
        if __name__ == "__main__":
            unstuck.ProcessPoolExecutor(1).submit(leak).result()
    """
    notice, _, error = limited(250, source).stderr.partition("Traceback")
    assert "the memory of worker 0" in notice
    assert "as a growing cache or a leak does" in notice
    assert "killed for lack of memory" in error


HEAVY = """
    import sys, samples, unstuck

    class Heavy(samples.Noisy):
        def __setstate__(self, state):
            vars(self).update(state)
            Heavy.table = b"x" * (450 << 20)

    class Greedy(samples.Noisy):
        def __getitem__(self, index):
            sys.table = getattr(sys, "table", None) or b"x" * (450 << 20)  # as a library's would
            return super().__getitem__(index)

    if __name__ == "__main__":
        options = {"batch_size": 8, "shuffle": True, "num_workers": 4}
        dataset = Heavy() if sys.argv[1] == "spawn" else Greedy()
        ours = unstuck.DataLoader(dataset, multiprocessing_context=sys.argv[1], **options)
        print(samples.epochs(ours) == samples.stock(samples.Noisy(), **options))
"""


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_four_workers_give_their_batches_where_only_two_fit(limited, method):
    done = limited(1400, HEAVY, method)
    assert done.stdout.strip() == "True", done.stderr
    assert "running 4 workers on" in done.stderr
    assert "the cgroup's memory limit" in done.stderr
