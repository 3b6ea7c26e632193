"""Each row of the table of known code, against the library that is installed."""

import ast
import builtins
import functools
import importlib
import importlib.util
import sys
from pathlib import Path

import pytest

from unstuck._core.frames import Frame
from unstuck._diagnose import known

# These are of other versions or platforms than the tests may run on.
ELSEWHERE = """multiprocessing/semaphore_tracker.py unstuck/_child/keeper.py pathlib/ pathlib.py
    logger_connector/result.py trainer/trainer.py <posix>"""
DEFINITIONS = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
TYPES = {"<_thread.lock>": "_thread.LockType", "<_thread.RLock>": "_thread.RLock"}


def _installed(file):
    top, _, rest = file.partition("/")
    spec = importlib.util.find_spec(top.removesuffix(".py"))
    if spec is None:
        pytest.skip(f"{top} is not installed")
    folders = spec.submodule_search_locations
    return Path(folders[0], rest) if folders else Path(importlib.import_module(spec.name).__file__)


@functools.lru_cache(4)  # The rows of one file follow each other.
def _nodes(file):
    return list(ast.walk(ast.parse(file.read_text("utf-8"))))


def _native(file):
    name = TYPES.get(file, file.strip("<>"))
    if hasattr(builtins, name):
        return getattr(builtins, name)
    module, _, kind = name.partition(".")
    found = pytest.importorskip(module)
    return getattr(found, kind) if kind else found


ROWS = [
    r for r in known.TABLE if r.file not in ELSEWHERE.split() and r.file[:5] not in "<lib: <run:"
]


@pytest.mark.parametrize("row", ROWS, ids=lambda row: f"{row.file} {row.role}")
def test_a_row_names_code_that_exists(row):
    if row.file.startswith("<"):
        owner = _native(row.file)
        assert [name for name in row.functions.split() if not hasattr(owner, name)] == []
        return
    path = _installed(row.file)
    assert path.exists()
    files = sorted(path.rglob("*.py")) if path.is_dir() and row.reads else [path] * path.is_file()
    nodes = [node for file in files for node in _nodes(file)]
    functions = [n for n in nodes if isinstance(n, DEFINITIONS)]
    named = [f for f in functions if f.name in row.functions.split() or not row.functions]
    assert set(row.functions.split()) <= {function.name for function in named}
    used = {
        ast.unparse(n) for f in named if row.reads for n in ast.walk(f) if isinstance(n, ast.expr)
    }
    for variable in row.reads.split() if row.role != "test" else ():
        # An attribute may be set in another method than the one that waits.
        last = variable.rpartition(".")[2]
        assert variable in used or any(getattr(node, "attr", "") == last for node in nodes)


def test_the_row_of_a_test_leads_to_its_node_id(request):
    (row,) = (row for row in known.TABLE if row.role == "test")
    ways = (variable.split(".")[1:] for variable in row.reads.split())
    found = [functools.reduce(lambda at, to: getattr(at, to, 0), way, request.node) for way in ways]
    assert request.node.nodeid in found


@pytest.mark.parametrize("row", [r for r in ROWS if r.counts], ids=lambda row: row.file)
def test_a_rows_counts_name_variables_that_exist(row):
    path = _installed(row.file)
    functions = (
        n for n in ast.walk(ast.parse(path.read_text("utf-8"))) if isinstance(n, DEFINITIONS)
    )
    nodes = [n for f in functions if f.name == row.functions for n in ast.walk(f)]
    variables = {getattr(n, "id", None) or getattr(n, "arg", None) for n in nodes}
    # An attribute may belong to an object of a neighbouring file, or to a bar.
    folder = _installed("tqdm/") if row.counts.moved_at else path.parent
    files = [*folder.glob("*.py"), *folder.glob("_utils/*.py")]
    neighbours = "".join(file.read_text("utf-8") for file in files)
    for text in (text for name, text in vars(row.counts).items() if text and name != "kind"):
        for node in ast.walk(ast.parse(text)):
            assert getattr(node, "id", "len") in {*variables, "len", "taken"}
            assert f".{getattr(node, 'attr', '')}" in neighbours


def test_a_users_file_has_no_role_whatever_it_is_called():
    standard = Path(sys.modules["threading"].__file__).parent
    assert known.plays(Frame(str(standard / "queue.py"), 1, "get"), "queue")
    assert known.rows("/project/queue.py", "get") == known.rows("/project/tqdm/std.py", "f") == ()
