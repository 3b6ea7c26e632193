"""install() and uninstall(), in any order with the program's imports."""

import pytest
import support


def test_uninstall_restores_everything_after_any_number_of_installs(tmp_path):
    pytest.importorskip("torch")
    source = """
        import concurrent.futures as futures, gc, multiprocessing.pool, sys
        from torch.utils.data import DataLoader
        import unstuck

        def state():
            kinds = futures.ProcessPoolExecutor, multiprocessing.pool.Pool, DataLoader
            settings = multiprocessing.current_process()._config
            return [dict(vars(kind)) for kind in kinds], list(sys.meta_path), "unstuck" in settings

        before = state()
        unstuck.uninstall()
        for _ in range(2):
            unstuck.install()
            once = state()
            unstuck.install()
            assert state() == once != before
            unstuck.uninstall()
            assert state() == before
    """
    support.run_with_torch(tmp_path, source)


def test_what_pools_and_threads_still_need_goes_when_they_do(tmp_path):
    pytest.importorskip("torch")
    pytest.importorskip("joblib")
    source = """
        import concurrent.futures as futures, gc, multiprocessing.pool, os
        import joblib, support, torch, unstuck
        from torch.utils.data import DataLoader, get_worker_info
        from torch.utils.data._utils import worker

        def state():
            kinds = futures.ProcessPoolExecutor, multiprocessing.pool.Pool, torch.UntypedStorage
            tables = [dict(vars(kind)) for kind in (*kinds, DataLoader, worker)]
            function = get_worker_info.__code__, get_worker_info.__defaults__
            return tables, function, dict(joblib.parallel.BACKENDS), os._exit

        if __name__ == "__main__":
            before = state()
            unstuck.install()
            pools = [multiprocessing.Pool(1) for _ in range(2)] + [futures.ProcessPoolExecutor(1)]
            pools.append(pools)
            os.environ["UNSTUCK_WORKER_METHOD"] = "thread"
            batches = iter(DataLoader(range(9), num_workers=2))
            next(batches)
            unstuck.uninstall()
            assert state()[1] != before[1] and len(list(batches)) == 8
            for pool in pools[:3]:
                with pool:
                    assert list(pool.map(abs, [-1])) == [1]
            del pool, pools
            gc.collect()
            support.wait_until(lambda: state() == before)
    """
    assert support.run_with_torch(tmp_path, source).stderr == ""


@pytest.mark.parametrize("first", ["torch", "unstuck._loader.private"])
def test_modules_imported_afterwards_are_reached_and_look_as_usual(tmp_path, first):
    pytest.importorskip("torch")
    source = f"""
        import importlib.util, sys, unstuck
        unstuck.install()
        assert importlib.util.find_spec("torch").loader.get_filename("torch")
        assert not {{"torch", "multiprocessing"}} & set(sys.modules)
        import {first}
        import concurrent.futures, torch
        assert type(torch.__loader__) is type(torch.__spec__.loader) is type(unstuck.__loader__)
        with concurrent.futures.ProcessPoolExecutor(1) as executor:
            print(executor.submit(lambda: "only ours sends this").result())
        import os; os.environ["UNSTUCK_WORKER_METHOD"] = "thread"
        print(type(iter(torch.utils.data.DataLoader([1], num_workers=1))).__module__)
    """
    lines = support.run_script(tmp_path, source).stdout.splitlines()
    assert lines[0] == "only ours sends this" and lines[1].startswith("unstuck.")


def test_it_follows_into_spawned_children_until_it_is_undone(tmp_path):
    source = """
        import concurrent.futures, multiprocessing

        def tell(depth):
            executor = concurrent.futures.ProcessPoolExecutor()
            print(hasattr(executor, "_unstuck_delegate"), flush=True)
            if depth:
                spawn(depth - 1)

        def spawn(depth):
            child = multiprocessing.get_context("spawn").Process(target=tell, args=(depth,))
            child.start()
            child.join()

        if __name__ == "__main__":
            import unstuck
            unstuck.install()
            spawn(1)
            unstuck.uninstall()
            spawn(0)
    """
    assert support.run_script(tmp_path, source).stdout.split() == ["True", "True", "False"]


def test_a_users_own_module_named_torch_is_harmless(tmp_path):
    (tmp_path / "torch.py").write_text("light = True")
    (tmp_path / "joblib.py").write_text("")
    source = "import unstuck; unstuck.install(); import joblib, torch; print(torch.light)"
    assert support.run_script(tmp_path, source).stdout == "True\n"


def test_a_torch_with_other_private_names_runs_on_stock_with_one_warning(tmp_path):
    pytest.importorskip("torch")
    source = """
        import multiprocessing, torch, unstuck
        from torch.utils.data import DataLoader, dataloader
        del dataloader._sharding_worker_init_fn
        if __name__ == "__main__":
            unstuck.install()
            for kind in (DataLoader, unstuck.DataLoader):
                batches = iter(kind(range(4), batch_size=2, num_workers=1))
                print(type(batches).__module__, [batch.tolist() for batch in batches])
    """
    done = support.run_with_torch(tmp_path, source)
    assert done.stdout == "torch.utils.data.dataloader [[0, 1], [2, 3]]\n" * 2
    assert done.stderr.count("unstuck:") == 1
    assert "has no _sharding_worker_init_fn" in done.stderr
