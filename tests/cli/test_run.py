"""`unstuck run` reaches every interpreter of a job, and the program cannot tell."""

import json
import os
import signal
import subprocess
import sys
import sysconfig
import textwrap
import venv
from pathlib import Path

import pytest
import support

from unstuck import _settings as settings

SELF_PORTRAIT = """
import json, os, signal, sys
main = sys.modules["__main__"]
print(json.dumps([
    sys.argv, sys.path, __name__, sorted(vars(main)), getattr(main, "__file__", None),
    getattr(main.__spec__, "name", None), str(sys.flags), os.getcwd(), sys.stdin.read(),
    sys._getframe().f_back is None, getattr(sys.modules.get("sitecustomize"), "__file__", None),
    [str(signal.getsignal(number)) for number in sorted(signal.valid_signals())],
]))
"""
FOR_YAMA = ["_ctypes"] * os.path.exists("/proc/sys/kernel/yama")
# Only on our engine can a Pool send a lambda.
PROBE = """
import multiprocessing
def engine():
    with multiprocessing.Pool(1) as pool:
        try:
            return pool.apply(lambda: "ours")
        except Exception:
            return "stock"
"""


def start(folder, *words, ours=True, python=(), **variables):
    return subprocess.Popen(
        [sys.executable, *python, *["-m", "unstuck", "run"] * ours, *map(str, words)],
        cwd=folder,
        env=support.script_environment(**variables),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def run(folder, *words, stdin="", **options):
    process = start(folder, *words, **options)
    if stdin:
        process.stdin.write(stdin)
    return support.finish(process)


def write(path, *parts):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(map(textwrap.dedent, parts)), encoding="utf-8")


@pytest.mark.parametrize(
    "program",
    [["some dir/job.py"], ["-m", "job"], ["-c", SELF_PORTRAIT], ["some dir"], ["-"]],
    ids=["script", "module", "code", "folder", "stdin"],
)
def test_the_program_sees_what_it_sees_under_python(tmp_path, program):
    for name in ("job.py", "some dir/job.py", "some dir/__main__.py"):
        write(tmp_path / name, SELF_PORTRAIT)
    words = [*program, "--quiet", "-m", "--", "", 'a "b" é', "-h", "--max", "-cx"]
    options = {"stdin": SELF_PORTRAIT if program == ["-"] else "input", "python": ["-O"]}
    stock, ours = (run(tmp_path, *words, ours=ours, **options) for ours in (False, True))
    assert (ours.returncode, ours.stderr) == (0, "")
    assert json.loads(ours.stdout) == json.loads(stock.stdout)


@pytest.mark.parametrize(
    "ending", ["raise SystemExit(7)", "1 / 0", "1 +", "import os; os._exit(0x40000105)", None]
)
def test_it_ends_as_under_python(tmp_path, ending):
    if ending:  # otherwise the file is missing
        write(tmp_path / "job.py", ending)
    stock, ours = (run(tmp_path, "job.py", ours=ours) for ours in (False, True))
    assert ours.returncode == stock.returncode != 0
    assert ours.stderr == stock.stderr


@support.needs_signals
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_signals_reach_the_program_itself(tmp_path, name):
    # Short sleeps: Python misses a signal that comes just as one begins.
    code = "import os, time\nprint(os.getpid(), flush=True)\nwhile True: time.sleep(0.01)"
    process = start(tmp_path, "-c", code)
    assert int(process.stdout.readline()) == process.pid
    process.send_signal(getattr(signal, name))
    assert support.finish(process).returncode == -getattr(signal, name)


def test_killing_it_ends_the_program(tmp_path):
    process = start(
        tmp_path, "-c", "import os, time; print(os.getpid(), flush=True); time.sleep(999)"
    )
    pid = int(process.stdout.readline())
    assert support.is_running(pid)
    process.kill()
    support.finish(process)
    support.wait_until(lambda: not support.is_running(pid))


@support.linux_only
def test_with_no_locale_the_program_is_in_utf8_mode_as_under_python(tmp_path):
    code = "import sys; print(sys.flags.utf8_mode)"
    no_locale = dict.fromkeys(["LANG", "LC_ALL", "LC_CTYPE", "PYTHONUTF8"], "")
    assert [run(tmp_path, "-c", code, ours=o, **no_locale).stdout for o in (0, 1)] == ["1\n"] * 2


def test_it_imports_nothing_for_the_program(tmp_path):
    code = "import sys; print(*sys.modules)"
    stock, ours = (set(run(tmp_path, "-c", code, ours=o).stdout.split()) for o in (False, True))
    added = {name.partition(".")[0] for name in ours - stock}
    assert "unstuck" in added
    assert added <= {"unstuck", "__future__", "importlib", "warnings", "atexit", *FOR_YAMA}
    code = (
        f"{PROBE}\nimport sys; print(engine(), {{'torch', 'numpy', 'joblib'}} & set(sys.modules))"
    )
    assert run(tmp_path, "--engine", "-c", code).stdout == "ours set()\n"


def test_it_reaches_children_and_subprocesses(tmp_path):
    write(
        tmp_path / "job.py",
        PROBE,
        """
        import subprocess, sys
        def tell():
            print(engine(), flush=True)
        if __name__ == "__main__":
            tell()
            if len(sys.argv) == 1:
                child = multiprocessing.get_context("spawn").Process(target=tell)
                child.start()
                child.join()
                subprocess.run([sys.executable, __file__, "again"])
    """,
    )
    assert run(tmp_path, "job.py", ours=False).stdout.split() == ["stock"] * 3
    done = run(tmp_path, "--engine", "job.py")
    assert (done.stdout.split(), done.stderr) == (["ours"] * 3, "")
    done = run(tmp_path, "--verbose", "job.py")
    assert done.stdout.split() == ["stock"] * 3 and done.stderr.count("unstuck: watched: ") == 3


@pytest.mark.parametrize(
    ("words", "variables", "expected"),
    [
        ([], {}, "stock"),
        (["--stats", "--quiet", "--notice-after", "99", "--retries", "0"], {}, "stock"),
        (["--retries", "2"], {}, "ours"),
        (["--max-workers", "auto"], {}, "ours"),
        ([], {"UNSTUCK_TASK_TIMEOUT": "99"}, "ours"),
        ([], {"UNSTUCK_ENGINE": "yes"}, "ours"),
    ],
)
def test_an_option_that_needs_the_engine_chooses_it(tmp_path, words, variables, expected):
    done = run(tmp_path, *words, "-c", f"{PROBE}\nprint(engine())", **variables)
    assert done.stdout == f"{expected}\n", done.stderr


def test_it_runs_a_command_and_may_be_nested(tmp_path):
    inner = [sys.executable, "-u", "-m", "unstuck", "run", "-c", f"{PROBE}\nprint(engine())"]
    done = run(tmp_path, "--engine", *inner)
    assert (done.stdout, done.stderr) == ("ours\n", "")


@support.needs_signals
def test_a_command_does_not_inherit_pythons_deafness_to_sigpipe(tmp_path):
    assert run(tmp_path, "sh", "-c", "kill -PIPE $$").returncode == -signal.SIGPIPE


@pytest.mark.parametrize("theirs", ["print('theirs'); VALUE = 3", "import not_there"])
def test_an_existing_sitecustomize_works_as_before(tmp_path, theirs):
    write(tmp_path / "site" / "sitecustomize.py", theirs)
    code = f"{PROBE}\nimport sys; print(getattr(sys.modules.get('sitecustomize'), 'VALUE', 0))"
    path = os.pathsep.join([str(tmp_path / "site"), *filter(None, [os.environ.get("PYTHONPATH")])])
    stock, ours = (run(tmp_path, "-c", code, ours=o, PYTHONPATH=path) for o in (False, True))
    # The launcher is a Python too, so it runs once more.
    assert ours.stdout == "theirs\n" * ("print" in theirs) + stock.stdout
    assert ours.stderr == stock.stderr * 2
    assert "3" in stock.stdout or "not_there" in stock.stderr


@pytest.fixture
def other(tmp_path):
    """The Python of an environment that has no unstuck."""
    if support.WINDOWS:
        pytest.skip("these environments are laid out for POSIX")
    venv.create(tmp_path / "other", symlinks=True)
    return str(tmp_path / "other" / "bin" / "python")


def test_another_environment_is_left_alone(tmp_path, other):
    inner = f"{PROBE}\nimport sys; print(engine(), 'unstuck' in sys.modules)"
    outer = f"import subprocess; subprocess.run([{other!r}, '-c', {inner!r}])"
    for words in (["--engine", "-c", outer], [other, "-c", inner]):
        done = run(tmp_path, *words)
        assert (done.stdout, done.stderr) == ("stock False\n", "")


@pytest.fixture
def apart(tmp_path, other):
    """Runs the command as pipx installs it, with another environment's Python on PATH."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "unstuck").symlink_to(Path(sysconfig.get_path("scripts"), "unstuck"))
    path = os.pathsep.join([os.path.dirname(other), str(tmp_path / "bin"), os.defpath])

    def run_apart(*words, command=tmp_path / "bin" / "unstuck"):
        return run(tmp_path, command, "run", *words, ours=False, PATH=path)

    return run_apart


def test_installed_apart_it_runs_the_python_on_path(tmp_path, other, apart):
    write(tmp_path / "job.py", "import os, sys; print(sys.prefix, os.environ['PYTHONPATH'])")
    tests = support.script_environment()["PYTHONPATH"]
    assert apart("job.py").stdout == f"{tmp_path / 'other'} {tests}\n"
    own = apart("job.py", command=Path(sysconfig.get_path("scripts"), "unstuck"))
    assert own.stdout.startswith(f"{sys.prefix} ")
    for words in (["--retries", "2", "job.py"], ["--stats", "sh", "-c", "python job.py"]):
        done = apart(*words)
        assert (done.returncode, done.stdout) == (2, "")
        assert f"{words[0]} needs unstuck in the job's own environment" in done.stderr
        assert f"{other} -m pip install " in done.stderr
    with open(tmp_path / "other" / "pyvenv.cfg", "a") as config:
        config.write("uv = 0.5.0\n")
    assert f"uv pip install --python {other} " in apart("--engine", "job.py").stderr


@support.linux_only
def test_installed_apart_a_hang_is_named_with_what_an_install_would_add(tmp_path, other, apart):
    write(tmp_path / "job.py", "import threading\nthreading.Event().wait()\n")
    done = apart("--exit-if-stuck", "2", "job.py")
    assert done.returncode == 124 and "job.py:2" in done.stderr
    assert "with unstuck beside the job" in done.stderr and f"{other} -m pip" in done.stderr


def test_the_few_lines_for_yama_are_hidden_from_the_program(tmp_path, other):
    from unstuck._cli.environments import _BOOT_PATH

    show = "import os, sys; print(os.environ.get('PYTHONPATH'), 'sitecustomize' in sys.modules)"
    code = f"{show}; sys.stdout.flush(); os.system('echo $PYTHONPATH')"
    done = subprocess.run([other, "-c", code], env={"PYTHONPATH": _BOOT_PATH}, capture_output=True)
    assert (done.stdout.decode(), done.stderr) == (f"None False\n{_BOOT_PATH}\n", b"")


def test_every_setting_has_a_flag(tmp_path):
    values = {"log": "events", "on_error": "skip", "max_memory": "2GB", "worker_method": "thread"}
    switches = {"quiet", "stats", "verbose", "seed_per_item", "read_ahead", "reuse_workers"}
    switches.add("no_watchdog")
    switches |= {"profile", "engine"}
    words, expected = [], {}
    for option in settings.OPTIONS.keys() - {"exit_if_stuck", "on_stuck"}:  # They need a watchdog.
        value = "1" if option in switches else values.get(option, "3")
        words += [f"--{option.replace('_', '-')}", *[value] * (option not in switches)]
        expected[f"UNSTUCK_{option.upper()}"] = value
    expected["UNSTUCK_LOG"] = str(tmp_path / "events")
    expected["UNSTUCK_TRACE"] = str(tmp_path / "3")
    done = run(tmp_path, *words, "-c", "import json, os; print(json.dumps(dict(os.environ)))")
    assert expected.items() <= json.loads(done.stdout).items()


def test_max_workers_caps_a_count_that_the_program_gave(tmp_path):
    code = """if True:
        import concurrent.futures, multiprocessing, os
        def pid(_): return os.getpid()
        with concurrent.futures.ProcessPoolExecutor(4) as pool:
            print(len(set(pool.map(pid, range(50)))), len(pool._processes))
        print(len(multiprocessing.Pool(4)._pool))
    """
    assert run(tmp_path, "--max-workers", 1, "-c", code).stdout.split() == ["1"] * 3


@pytest.mark.parametrize(
    ("words", "options", "complaint"),
    [
        ([], {}, "give a script"),
        (["--retries", "2", "-c", "print(1)"], {"UNSTUCK_ENGINE": "0"}, "needs the engine"),
        (["-u", "job.py"], {}, "unstuck run python -u SCRIPT"),
        (["-m"], {}, "-m needs a value"),
        (["--max-workers", "0", "-c", "print(1)"], {}, "--max-workers must be a whole number"),
        (["-c", "print(1)"], {"UNSTUCK_MAX_WORKER": "1"}, "did you mean UNSTUCK_MAX_WORKERS"),
    ],
)
def test_bad_input_is_refused_before_the_program_starts(tmp_path, words, options, complaint):
    done = run(tmp_path, *words, **options)
    assert (done.returncode, done.stdout) == (2, "")
    assert complaint in done.stderr and "Traceback" not in done.stderr


def test_verbose_lists_each_decision_once(tmp_path):
    write(
        tmp_path / "job.py",
        """\
        import concurrent.futures, multiprocessing.pool
        for _ in range(2):
            concurrent.futures.ProcessPoolExecutor(1)
        multiprocessing.pool.ThreadPool(1).terminate()
    """,
    )
    for flags, outcome in ([], "watched"), (["--engine"], "taken over"):
        assert run(tmp_path, "--verbose", *flags, "job.py").stderr.splitlines() == [
            f"unstuck: {outcome}: concurrent.futures.process.ProcessPoolExecutor at job.py:3",
            "unstuck: left to stock: multiprocessing.pool.ThreadPool at job.py:4: it runs threads",
        ]
