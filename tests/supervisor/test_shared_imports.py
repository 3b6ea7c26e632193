"""Which imports a keeper does for its workers."""

import importlib.util
import os
import sys
import textwrap

import pytest
import support

from unstuck._supervisor.leading_imports import leading_imports
from unstuck._worker.libraries import SHARED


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
        "import pytest",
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
    write(tmp_path, {"site-packages/lib.py": library, "plug_in.py": ""})
    source = """
        import os, sys
        from unstuck._worker.forkable import Importer
        from unstuck._worker.libraries import Import
        importer = Importer()
        refused = importer.run([Import("csv"), Import("lib"), Import("wave")])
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
        "import threading as t; t.Thread(target=t.Event().wait, daemon=True).start()",
        "import sys, types; sys.modules['torch.cuda'] = types.SimpleNamespace(_initialized=True)",
        "import plug_in",
        "raise ValueError",
    ],
)
def test_an_import_that_forks_cannot_share_is_refused(tmp_path, library):
    then = "print(refused and refused.module, 'wave' in sys.modules)"
    assert run_importer(tmp_path, library, then) == ("lib False\n" if library else "None True\n")


@support.linux_only
def test_forks_reseed_only_the_generators_that_were_made_without_a_seed(tmp_path):
    pytest.importorskip("numpy")
    library = """
        import random
        import numpy as np
        late = random.Random()
        late.seed(1)
        generators = [random.Random(), random, np.random, random.Random(0), late]
    """
    then = """
        for _ in range(2):
            if os.fork() == 0:
                importer.reseed()
                print(*[each.random() for each in sys.modules["lib"].generators], flush=True)
                os._exit(0)
            os.wait()
    """
    first, second = map(str.split, run_importer(tmp_path, library, then).splitlines())
    assert [a == b for a, b in zip(first, second, strict=True)] == [False] * 3 + [True] * 2


@support.linux_only
def test_the_listed_libraries_read_no_file_of_the_users_and_leave_nothing_to_share(tmp_path):
    source = """
        import gc, os, sys
        from unstuck._worker.forkable import Importer
        from unstuck._worker.libraries import Import

        opened = []
        sys.addaudithook(lambda event, args: event == "open" and opened.append(args[0]))
        parts = {"PIL": "Image", "sklearn": "metrics", "scipy": "signal"}
        parts["transformers"] = "AutoTokenizer"
        print(Importer().run([Import(name, parts.get(name, "")) for name in sys.argv[1:]]))
        paths = {os.path.abspath(os.fsdecode(path)) for path in opened if type(path) is not int}
        paths.discard(os.path.abspath(__file__))  # One of them inspects the stack.
        print([path for path in paths if path.startswith((os.getcwd(), os.environ["HOME"]))])
        if numpy := sys.modules.get("numpy"):  # Only its global generator is seeded anew.
            kind, own = numpy.random.BitGenerator, numpy.random.get_bit_generator()
            assert [bits for bits in gc.get_objects() if issubclass(type(bits), kind)] == [own]
    """
    installed = [name for name in SHARED if importlib.util.find_spec(name)]
    done = support.run_script(tmp_path, source, *installed, HOME=str(tmp_path / "home"))
    assert done.stdout == "None\n[]\n"
