"""Run CPython's own tests of ProcessPoolExecutor and Pool under `unstuck run`.

    python3.13 tests/outside/cpython_suites.py [WORD ...]
    python tests/outside/cpython_suites.py --watched [WORD ...]

The tests are read from the interpreter's `test` package. Words select classes by name.

On the engine it fails if a test fails that is not in DIFFERENCES, or if one that is there passes.
With --watched it fails if any test ends otherwise than under Python alone.
"""

import collections
import fnmatch
import gc
import json
import os
import subprocess
import sys
import tempfile
import unittest

EXECUTOR = [
    f"test.test_concurrent_futures.test_{name}"
    for name in ("process_pool", "shutdown", "init", "deadlock", "wait", "as_completed")
]
POOL = [
    f"test.test_multiprocessing_{method}.test_{part}"
    for method in ("fork", "spawn", "forkserver")
    for part in ("processes", "manager", "threads", "misc")
]
MODULES = [*EXECUTOR, *POOL, "test.test_multiprocessing_main_handling"]
WANTED = ["*ProcessPool*", "*TestPool*", "*.test_*pool*", "*InitializerResources*", "*CmdLine*"]
RUN = ["-m", "unstuck", "run"]
LAUNCHERS = {"stock": [], "watched": RUN, "engine": [*RUN, "--engine"]}

# Why a test fails, and patterns for the tests that fail for that reason. See docs/engine.md.
DIFFERENCES = {
    "uses a private attribute that we lack": [
        ".test_del_shutdown",
        ".test_shutdown_no_wait",
        ".test_pool_worker_lifetime",
        "WithProcessesTestPool.test_resource_warning",
    ],
    "breaks a whole pool on purpose": [".test_killed_child", ".test_python_finalization_error"],
    "expects a broken pool's locks to be freed before a collection": ["ResourcesTest.test_spawn"],
    "expects workers to start for tasks that cannot be pickled": [
        "SpawnProcessPoolExecutorTest.test_saturation",
        "ForkserverProcessPoolExecutorTest.test_saturation",
    ],
    "expects that a lambda cannot be returned": [".test_unpickleable_result"],
}


class Result(unittest.TestResult):
    def stopTest(self, test):
        super().stopTest(test)
        gc.collect()  # a failed test leaves its pool in a cycle, and the clean-up would wait for it


def tests_in(suite):
    for member in suite:
        yield from tests_in(member) if isinstance(member, unittest.TestSuite) else [member]


def chosen_classes(words):
    classes = collections.defaultdict(list)
    for test in tests_in(unittest.defaultTestLoader.loadTestsFromNames(MODULES)):
        if "Failed" in type(test).__name__:
            sys.exit(f"this Python lacks {test.id()}: use a 3.13 that has its `test` package")
        module, kind, name = test.id().rsplit(".", 2)
        wanted = any(fnmatch.fnmatchcase(f"{kind}.{name}", pattern) for pattern in WANTED)
        if wanted and not kind.startswith("ThreadPool"):
            classes[f"{module}.{kind}"].append(test.id())
    return {k: v for k, v in classes.items() if not words or any(word in k for word in words)}


def run_here(report, level, names):
    """In a process of its own."""
    from concurrent.futures import ProcessPoolExecutor

    from test.support import script_helper

    is_watched = "unstuck._watch.adapters.executor" in sys.modules
    is_ours = "_unstuck_delegate" in vars(ProcessPoolExecutor())
    assert level == ("engine" if is_ours else "watched" if is_watched else "stock")
    # Or the scripts that tests start would get -I, and run on stock.
    vars(script_helper)["__cached_interp_requires_environment"] = True
    result = Result()
    unittest.defaultTestLoader.loadTestsFromNames(names).run(result)
    outcomes = dict.fromkeys(names, "passed")
    outcomes |= {test.id(): "skipped" for test, _ in result.skipped}
    for test, trace in result.failures + result.errors:
        outcomes[getattr(test, "test_case", test).id()] = trace
    if result.testsRun < len(names):
        outcomes = dict.fromkeys(names, f"its class did not run to the end: {result.errors}")
    with open(report, "w") as file:
        json.dump(outcomes, file)


def run_class(names, level="engine"):
    with tempfile.TemporaryDirectory() as folder:
        report = os.path.join(folder, "report.json")
        command = [sys.executable, *LAUNCHERS[level], os.path.abspath(__file__)]
        try:
            subprocess.run(
                [*command, "--here", report, level, *names],
                cwd=folder,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                timeout=600,
                check=True,
            )
        except subprocess.SubprocessError as error:
            return dict.fromkeys(names, f"its class ended in {type(error).__name__}")
        with open(report) as file:
            return json.load(file)


def reason_for(name):
    for reason, patterns in DIFFERENCES.items():
        if any(fnmatch.fnmatchcase(name, f"*{pattern}") for pattern in patterns):
            return reason
    return None


def on_the_engine(names):
    for name, outcome in run_class(names).items():
        reason = reason_for(name)
        if outcome == "skipped":
            yield "skipped by CPython"
        elif outcome == "passed" and not reason:
            yield "passed, on ThreadPool" if "WithThreads" in name else "passed"
        elif outcome != "passed" and reason:
            yield f"differ: {reason}"
        else:
            print(f"{name}: {outcome}", flush=True)
            yield "UNEXPECTED"


def watched(names):
    stock, ours = run_class(names, "stock"), run_class(names, "watched")
    for name in names:
        kinds = {o if o in ("passed", "skipped") else "failed" for o in (stock[name], ours[name])}
        if len(kinds) > 1:
            print(f"{name}: {ours[name]}\nunder Python alone: {stock[name]}", flush=True)
        yield f"{kinds.pop()} both ways" if len(kinds) == 1 else "UNEXPECTED"


def main(words):
    judge = watched if "--watched" in words else on_the_engine
    classes = chosen_classes([word for word in words if word != "--watched"])
    counts = collections.Counter(what for names in classes.values() for what in judge(names))
    for what, count in counts.most_common():
        print(f"{count:4}  {what}")
    return bool(counts["UNEXPECTED"] or not counts)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--here"]:
        run_here(sys.argv[2], sys.argv[3], sys.argv[4:])
    else:
        sys.exit(main(sys.argv[1:]))
