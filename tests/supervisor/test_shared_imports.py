"""Which imports a keeper does for its workers."""

import os
import sys
import textwrap

import pytest
import support

from unstuck._supervisor.leading_imports import leading_imports


def write(folder, files):
    for name, source in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(source))


def shared(tmp_path, monkeypatch, source, files=None):
    write(tmp_path, {"job.py": source, **(files or {})})
    monkeypatch.syspath_prepend(tmp_path)
    found = leading_imports({"init_main_from_path": str(tmp_path / "job.py")}, ["wave"])
    return [".".join(filter(None, [step.module, step.name, *step.attributes])) for step in found]


@pytest.mark.parametrize(
    "statement",
    [
        "os.environ['A'] = '1'",
        "sys.path.insert(0, 'lib')",
        "sys.path += ['lib']",
        "os.sep = '/'",
        "A = os.environ['A']",
        "A = 'csv' in sys.modules",
        "def f(a=print()): pass",
        "@os.register\ndef f(): pass",
        "class A:\n    b = print()",
        "class A(metaclass=os.Meta): pass",
        "class A:\n    def __init_subclass__(cls): pass",
        "if sys.flags: import json",
        "import no_such_module",
        "try: import no_such_module\nexcept ImportError: print()",
        "try: import no_such_module\nexcept KeyError: pass",
        "__lazy_modules__ = ['csv']",
        *["lazy import json"] * (sys.version_info >= (3, 15)),
        "import sets_things",
        "from own_package import sets_things",
    ],
)
def test_nothing_is_shared_after_a_statement_that_could_matter(tmp_path, monkeypatch, statement):
    files = {"sets_things.py": "print()", "own_package/sets_things.py": "print()"}
    source = f"import os, sys\n{statement}\nimport csv"
    assert shared(tmp_path, monkeypatch, source, files) == ["os", "sys"]


def test_libraries_are_found_in_order_through_the_users_modules(tmp_path, monkeypatch):
    source = """
        'A docstring.'
        from typing import TYPE_CHECKING
        import colorsys
        if TYPE_CHECKING:
            import ftplib
        try:
            import no_such_module
        except ImportError:
            import json as no_such_module
        from own_package.data import Rows
        SIZES = [1, -2]
        def train(size=SIZES):
            import smtplib
        if __name__ == "__main__":
            import poplib
    """
    files = {
        "colorsys.py": "import zlib",  # the user's, though it has a library's name
        "own_package/__init__.py": "from . import data",
        "own_package/data.py": "import csv\nclass Rows(csv.Dialect):\n    def f(self): print()",
    }
    expected = ["typing", "typing.TYPE_CHECKING", "zlib", "json", "csv", "csv.Dialect", "wave"]
    assert shared(tmp_path, monkeypatch, source, files) == expected


def run_importer(tmp_path, library, then):
    write(tmp_path, {"site-packages/lib.py": library, "plug_in.py": "print('ran')"})
    source = """
        import os, sys, json
        from unstuck._worker.forkable import Importer
        from unstuck._worker.libraries import Import
        importer = Importer()
        importer.run([Import("csv"), Import("json", "loads"), Import("lib"), Import("wave")])
    """
    path = [str(tmp_path / "site-packages"), support.script_environment()["PYTHONPATH"]]
    source = textwrap.dedent(source) + textwrap.dedent(then)
    return support.run_script(tmp_path, source, PYTHONPATH=os.pathsep.join(path)).stdout


@support.linux_only
@pytest.mark.parametrize(
    "library",
    [
        "",
        "file = open(__file__)",
        "import multiprocessing; lock = multiprocessing.Lock()",
        "import threading, time; threading.Thread(target=time.sleep, args=[999]).start()",
        "import os; PID = os.getpid()",
        "import tempfile; folder = tempfile.TemporaryDirectory(dir='.')",
        "import json; json.loads = print",
        "try: import plug_in\nexcept BaseException: pass",
        "raise ValueError",
    ],
)
def test_an_import_that_forks_cannot_share_is_undone(tmp_path, library):
    then = "print(*[name for name in ('csv', 'lib', 'wave') if name in sys.modules])"
    assert run_importer(tmp_path, library, then) == ("csv\n" if library else "csv lib wave\n")


@support.linux_only
def test_an_import_is_given_up_as_soon_as_it_starts_a_gpu(tmp_path):
    library = """
        import sys, time, types
        sys.modules["torch.cuda"] = types.SimpleNamespace(_initialized=True)
        time.sleep(0.05)  # Starting a real one takes far longer.
        import colorsys
        print("the rest of the import", flush=True)
    """
    assert run_importer(tmp_path, library, "print('lib' in sys.modules)") == "False\n"


@support.linux_only
def test_forks_reseed_only_the_generators_that_were_made_without_a_seed(tmp_path):
    pytest.importorskip("numpy")
    library = """
        import copy, random
        import numpy as np
        late = random.Random()
        late.seed(1)
        random.seed(2)
        unseeded = [random.Random(), np.random.default_rng(), np.random.RandomState(), np.random]
        seeded = [random.Random(0), late, copy.deepcopy(late), random]
        seeded += [np.random.default_rng(2**100), np.random.RandomState(0)]
    """
    then = """
        lib = sys.modules["lib"]
        for _ in range(2):
            if os.fork() == 0:
                importer.generators.reseed()
                print(*[generator.random() for generator in lib.unseeded + lib.seeded], flush=True)
                os._exit(0)
            os.wait()
    """
    first, second = map(str.split, run_importer(tmp_path, library, then).splitlines())
    assert [a == b for a, b in zip(first, second, strict=True)] == [False] * 4 + [True] * 6
