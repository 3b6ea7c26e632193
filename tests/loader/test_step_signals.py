"""SLURM signals every process of a step, workers and keeper included, before a requeue."""

import pytest
import support

pytestmark = support.needs_signals

JOB = """
    import multiprocessing, os, signal, sys, unstuck
    from torch.utils import data

    def with_signal(things, number):
        for at, thing in enumerate(things):
            if at == 3:
                os.killpg(0, number)
            yield thing

    if __name__ == "__main__":
        context, heard = multiprocessing.get_context(sys.argv[1]), []
        numbers = signal.SIGUSR1, signal.SIGTERM
        for number in numbers:
            signal.signal(number, lambda number, _: heard.append(number))
        options = {"num_workers": 2, "retries": 2, "multiprocessing_context": context}
        expected = [batch.tolist() for batch in data.DataLoader(range(200), 4)]
        for number in numbers:
            loader = unstuck.DataLoader(range(200), 4, **options)
            assert [batch.tolist() for batch in with_signal(loader, number)] == expected
        assert heard == list(numbers)
"""


@pytest.mark.parametrize("method", [m for m in support.METHODS if m != "forkserver"])
def test_with_retries_a_program_that_handles_them_gets_all_its_batches(tmp_path, method):
    said = support.run_with_torch(tmp_path, JOB, method).stderr
    assert "was killed by SIGTERM" in said
    # A forked worker has the program's handler for this one, as in torch.
    assert ("was killed by SIGUSR1" in said) == (method == "spawn")
