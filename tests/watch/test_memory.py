"""Watched workers under a real cgroup limit."""

import re

import support

from tests.loader.test_memory_limit import limited  # noqa: F401

pytestmark = support.linux_only


def test_a_climbing_worker_is_named_and_then_its_death_by_the_kernel(limited):  # noqa: F811
    source = """
        import os, sys, time
        from concurrent.futures import ProcessPoolExecutor
        import psutil, support

        def is_told():
            return os.path.exists("log") and "is climbing" in open("log").read()

        def leak():
            watchdog = psutil.Process(int(os.environ["_UNSTUCK_WATCHDOG"].split()[0]))
            kept = []
            while True:
                kept.append(b"x" * (2 << 20))
                wakes = watchdog.num_ctx_switches().voluntary
                time.sleep(0.1)
                # Near the limit it keeps step with the watchdog, which may be left without a core.
                if len(kept) > 60 and not is_told():
                    support.wait_until(lambda: watchdog.num_ctx_switches().voluntary > wakes)

        if "_UNSTUCK_RUN" not in os.environ:
            words = "-m", "unstuck", "run", "--log=log", __file__
            os.execv(sys.executable, [sys.executable, *words])
        if __name__ == "__main__":
            error = ProcessPoolExecutor(1).submit(leak).exception()
            print(type(error).__name__, *error.__notes__)
    """
    done = limited(250, source)
    assert re.search(r"the memory of worker 0 .*, on task 0 \(leak\), is climbing", done.stderr)
    assert re.match(r"BrokenProcessPool .* killed for lack of memory", done.stdout), done.stdout
    assert "help: `unstuck run --max-workers N`" in done.stdout
