"""Pools under forkserver."""

import os
import sys

import pytest
import support


@pytest.mark.skipif(sys.platform == "win32", reason="needs forkserver")
@pytest.mark.parametrize("preloads", ["default", "__main__ absent lib"])
def test_a_fork_server_has_stocks_preloads_and_environment(tmp_path, preloads):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages" / "lib.py").write_text("import os; PID = os.getpid()")
    source = """
        import multiprocessing, os, sys, unstuck
        PID = os.getpid()

        def look():
            shares_lib = getattr(sys.modules.get("lib"), "PID", None) == os.getppid()
            return os.getppid(), PID == os.getppid(), shares_lib, os.environ["COLOUR"], os.getcwd()

        if __name__ == "__main__":
            context = multiprocessing.get_context("forkserver")
            if sys.argv[2] != "default":
                context.set_forkserver_preload(sys.argv[2].split())
            servers = set()
            for os.environ["COLOUR"] in ("red", "blue"):
                ours = sys.argv[1] == "ours"
                with unstuck.Pool(1, context=context) if ours else context.Pool(1) as pool:
                    server, *seen = pool.apply(look)
                servers.add(server)
                print(len(servers), seen)
                os.chdir("..")
    """
    path = [str(tmp_path / "site-packages"), support.script_environment()["PYTHONPATH"]]
    ours, stock = (
        support.run_script(tmp_path, source, peer, preloads, PYTHONPATH=os.pathsep.join(path))
        for peer in ("ours", "stock")
    )
    assert (ours.stdout, ours.stderr) == (stock.stdout, stock.stderr)
    assert "blue" not in ours.stdout
