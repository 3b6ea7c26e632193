"""What map's resume file notices between two runs, and what it can look at."""

import functools
import importlib.util
import itertools
import random
import shutil
import sys
import types
from pathlib import Path

import pytest
import support

import unstuck
from unstuck._map.resume.contents import Inspection

pytestmark = pytest.mark.usefixtures("leaves_nothing")


def run(function, items, path, **options):
    options = {"worker_method": "thread", "workers": 1, **options}
    return list(unstuck.map(function, items, resume=path, **options))


def defined(source):
    module = types.ModuleType("job")
    exec(compile(f"import enum, functools, io\n{source}", "job.py", "exec"), vars(module))
    return module.f


EDITS = [
    "class C:\n @property\n def k(self): return VALUE\nc = C()\ndef f(x): return c.k",
    "class C:\n @functools.cached_property\n def k(self): return VALUE\nf = lambda x: C().k",
    "class C:\n k = VALUE\n def __call__(self, x): return self.k\nf = C()",
    "class C:\n __slots__ = 'k',\n def g(self, x): return self.k\nc = C(); c.k = VALUE; f = c.g",
    "class C(dict):\n def get(self, x): return self[0]\nf = C({0: VALUE}).get",
    "class C:\n @functools.cache\n def __call__(self, x): return VALUE\nf = C()",
    "@functools.cache\ndef k(): return VALUE\ndef f(x): return k()",
    "@functools.singledispatch\ndef f(x): pass\n@f.register(int)\ndef _(x): return VALUE",
    "class C:\n @functools.singledispatchmethod\n def k(self, x): pass\n"
    " k.register(int, lambda self, x: VALUE)\nf = lambda x: C().k(x)",
    "def f(x): return f.k\nf.k = VALUE",
    "def f(x, *, k=VALUE): return k",
    "def plus(k): return lambda g: functools.wraps(g)(lambda x: g(k))\nf = plus(VALUE)(abs)",
    "__k__ = VALUE\ndef f(x): return __k__",
    "k = io.StringIO('VALUE')\ndef f(x): return int(k.getvalue())",
]


@pytest.mark.parametrize("source", EDITS)
def test_an_edit_is_seen_and_a_warm_cache_is_not(tmp_path, capfd, source):
    for value in (1, 2):
        function = defined(source.replace("VALUE", str(value)))
        assert run(function, [0], tmp_path / "job.db") == [value]
    assert "other code" in capfd.readouterr().err
    assert run(function, [0], tmp_path / "job.db") == [2]
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    "source",
    [
        "k_0 = VALUE\ndef f(x): return globals()[f'k_{x}']",
        "k = VALUE\ndef f(x): return eval('k')",
        "class B: pass\nclass S(B): k = VALUE\ndef f(x): return B.__subclasses__()[0].k",
        "class C:\n k = functools.cached_property(id)\nc = C(); c.k = VALUE\nf = lambda x: c.k",
    ],
)
def test_what_the_digest_cannot_follow_stops_the_run(tmp_path, source):
    first, second = (defined(source.replace("VALUE", value)) for value in "12")
    assert run(first, [0], tmp_path / "a.db") == [1]
    with pytest.raises(unstuck.ResumeError, match="cannot be compared"):
        run(second, [0], tmp_path / "a.db")
    assert run(second, [0], tmp_path / "a.db", on_change="keep") == [1]
    assert run(second, [0], tmp_path / "a.db", on_change="recompute") == [2]


@pytest.mark.parametrize(
    ("module", "name"), [("loguru._logger", "Logger"), ("filelock", "BaseFileLock"), ("a", "Lock")]
)
def test_a_librarys_lock_or_logger_is_no_edit(tmp_path, monkeypatch, module, name):
    library, tally = types.ModuleType(module), support.Tally(tmp_path)
    setattr(library, name, type(name, (), {"__module__": module}))
    monkeypatch.setitem(sys.modules, module, library)
    held, on_change = getattr(library, name)(), "keep" if module == "a" else None
    for held.pid in (1, 2):
        run(lambda n: held and tally.add(n), range(20), tmp_path / "job.db", on_change=on_change)
    assert len(tally.lines()) == 20


@pytest.fixture
def write_conf(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")

    def write(text):
        sys.modules.pop("edited_conf", None)
        (tmp_path / "edited_conf.py").write_text(text)
        importlib.invalidate_caches()

    yield write
    sys.modules.pop("edited_conf", None)


def through_conf(tally):
    return lambda n: tally.add(n) or importlib.import_module("edited_conf").k(n)


@pytest.mark.parametrize("kind", ["process", "thread"])
def test_the_user_decides_on_an_edit_to_a_file_that_only_workers_import(tmp_path, write_conf, kind):
    tally, path = support.Tally(tmp_path), tmp_path / "job.db"

    def again(text, on_change=None):
        write_conf(text)
        before = len(tally.lines())
        results = run(
            through_conf(tally), range(100), path, worker_method=kind, on_change=on_change
        )
        return results, len(tally.lines()) - before

    numbers, capped = list(range(100)), "k = lambda n: min(n, 98)"
    assert again("k = abs") == (numbers, 100)
    assert again("k = abs") == again("k = abs", "recompute") == (numbers, 0)
    stored = path.read_bytes()
    with pytest.raises(unstuck.ResumeError) as caught:
        again(capped)
    for part in ("edited_conf.py has changed", "100 saved", 'on_change="keep"', '"recompute"'):
        assert part in str(caught.value)
    assert path.read_bytes() == stored
    assert again("k = abs  # a comment", "keep") == again("k = abs  # a comment") == (numbers, 0)
    assert again(capped, "recompute") == ([*numbers[:99], 98], 100)
    assert again("k = abs  # a comment") == (numbers, 0)


def test_taking_on_change_out_again_is_no_edit(tmp_path):
    source = """
        import os, unstuck
        print(*unstuck.map(lambda _: os.getpid(), [0], resume="job.db"OPTION))  # COMMENT
    """
    edits = ("", "a"), (', on_change="keep"', "b"), ("", "b")
    sources = [source.replace("OPTION", option).replace("COMMENT", word) for option, word in edits]
    assert len({support.run_script(tmp_path, text).stdout for text in sources}) == 1


@pytest.mark.parametrize(
    ("options", "named"),
    [({"on_change": "keep"}, "without resume="), ({"on_change": 1, "resume": "a"}, "'keep' or")],
)
def test_a_wrong_on_change_is_refused(options, named):
    with pytest.raises(unstuck.OptionError, match=named):
        unstuck.map(abs, [], **options)


@pytest.mark.parametrize(
    "source",
    [
        "def f(x):\n from edited_conf import k\n return k",
        "import edited_conf\ndef f(x): return getattr(edited_conf, chr(107))",
        "import importlib\ndef f(x): return importlib.import_module('edited_conf').k",
        "import importlib\ndef f(x): return importlib.import_module('edited_conf'[x:]).k",
        "import sys\ndef f(x): return sys.modules['edited_conf'].k",
        "def f(x):\n import edited_helper\n return edited_helper.get()",
    ],
)
def test_a_value_that_the_program_sets_in_a_module_counts(tmp_path, write_conf, source):
    (tmp_path / "edited_helper.py").write_text("import edited_conf\nget = lambda: edited_conf.k")
    write_conf("k = 0")
    for value in (1, 2):
        importlib.import_module("edited_conf").k = value
        assert run(defined(source), [0], tmp_path / "job.db", on_change="recompute") == [value]
        sys.modules.pop("edited_helper", None)


def test_what_cannot_be_compared_is_never_taken_for_equal(tmp_path, capfd):
    for text in ("old", "new"):
        (tmp_path / "text").write_text(text)
        with open(tmp_path / "text") as file:
            read = functools.partial(run, lambda _: file.seek(0) or file.read(), [0])
            assert read(tmp_path / "a.db", on_change="recompute") == [text]
            with pytest.raises(unstuck.ResumeError, match=r"cannot be compared \(TextIOWrapper"):
                read(tmp_path / "a.db")
            assert run(lambda f: f.seek(0) or f.read(), [file], tmp_path / "b.db") == [text]
    assert "an item holds what cannot be compared" in capfd.readouterr().err


class Node:
    pass


def graph(size, name=None):
    nodes = [Node() for _ in range(size)]
    random.shuffle(nodes)
    for node in nodes:
        node.others = set(nodes) - {node}
    nodes[-1].name = name
    return nodes


def chain(size, name=None):
    nodes = [Node() for _ in range(size)]
    for node, following in itertools.pairwise(nodes):
        node.next = following
    nodes[-1].name = name
    return nodes


def nest(depth, name=None):
    for _ in range(depth):
        name = [name, name]
    return [name]


@pytest.mark.parametrize(("make", "size"), [(graph, 150), (chain, 5000), (nest, 5000)])
def test_tangled_and_deep_objects_resume(tmp_path, capfd, make, size):
    tally, calls = support.Tally(tmp_path), []
    for name in ("a", "a", "b"):
        held = make(size, name)
        run(lambda n, held=held: tally.add(n), [0], tmp_path / "held.db")
        run(lambda item: tally.add(0), held, tmp_path / "items.db")
        calls.append(len(tally.lines()))
    assert calls == [1 + len(held), 1 + len(held), 2 + 2 * len(held)]
    assert "cannot be compared" not in capfd.readouterr().err


def test_a_graph_does_not_hold_up_a_file_of_format_1(tmp_path):
    path, nodes = shutil.copy(Path(__file__).with_name("resume-1.db"), tmp_path), nest(60)
    assert run(lambda n: len(nodes[n]), [0], path, quiet=True) == [2]  # It has 2**60 paths.


def test_the_code_of_an_item_counts(tmp_path):
    for value in (1, 2):
        items = [functools.partial(defined(f"k = {value}\ndef f(x): return k"), 0)] * 2
        assert run(lambda item: item(), items, tmp_path / "job.db") == [value] * 2


def test_rewiring_a_graph_changes_its_digest():
    def ring(order):
        nodes = [Node() for _ in order]
        for node, following in zip(nodes, order, strict=True):
            node.others = {nodes[following]}
        return Inspection(nodes).digest

    assert len(set(map(ring, itertools.permutations(range(4))))) == 24


HOLDS = """
    import collections, dataclasses, enum, http.client, io, logging, os, pathlib, re, socket
    import sys, tarfile, threading, typing, warnings
    import numpy, torch, unstuck

    class Hostile:
        def __getattr__(self, name): os._exit(3)
        def __reduce_ex__(self, protocol): os._exit(4)
        def __getstate__(self): os._exit(5)
        __class__ = property(lambda self: os._exit(6))

    class HostileList(Hostile, list):
        def __iter__(self): os._exit(7)

    class HostileError(Hostile, OSError):
        pass

    @dataclasses.dataclass(frozen=True)
    class Word:
        text: str

    class Colour(enum.Flag):
        RED = 1

    class Pair(typing.NamedTuple):
        first: int

    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    plain = [
        Hostile(), HostileList([1]), set(map(Word, "abcdef")), Colour.RED, Pair(1), re.compile("a"),
        pathlib.Path("a"), logging.getLogger("a"), threading.Lock(), collections.Counter("abc"),
        torch.nn.Linear(2, 2), torch.eye(2).to_sparse(), torch.eye(3).bfloat16().T, torch.relu,
        numpy.eye(3)[:, 1], numpy.float32(1), numpy.array([{"a", "b"}]), numpy.sum,
        numpy.random.rand,
    ]
    freed = torch.ones(1 << 20)[::2]
    freed.untyped_storage().resize_(0)
    ours, theirs = socket.socketpair()
    theirs.sendall(b"HTTP/1.1 200 OK\\r\\nContent-Length: 2\\r\\n\\r\\nhi")
    response = http.client.HTTPResponse(ours)
    response.begin()
    response.read()
    with tarfile.open("a.tar", "w") as archive:
        archive.addfile(tarfile.TarInfo("a"))
    archive = tarfile.open("a.tar")
    odd = [
        freed, torch.eye(2).to_sparse_csr(), torch.empty(2, device="meta"), torch.nn.LazyLinear(2),
        torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8), HostileError(), response,
        archive, archive.extractfile("a"), archive.getmember("a"),
    ]
    if torch.backends.mkldnn.is_available():
        odd.append(torch.ones(2).to_mkldnn())

    for name, held in (("plain", plain), ("odd", odd)):
        def work(n):
            print(name, len(held) > n)
        options = {"worker_method": "thread", "on_change": "recompute"}
        list(unstuck.map(work, [0], resume=f"{name}.db", **options))
    list(unstuck.map(lambda n: freed is n, [0], resume="1.db", quiet=True, **options))
"""


def test_whatever_a_function_holds_it_runs_and_is_known_again(tmp_path):
    pytest.importorskip("torch")
    shutil.copy(Path(__file__).with_name("resume-1.db"), tmp_path / "1.db")
    first, second = (support.run_script(tmp_path, HOLDS, PYTHONHASHSEED=seed) for seed in "12")
    assert (first.stdout.split(), first.stderr) == (["plain", "True", "odd", "True"], "")
    assert second.stdout.split() == ["odd", "True"]
    assert "cannot be compared" in second.stderr


@pytest.mark.skipif(not importlib.util.find_spec("numba"), reason="needs numba")
def test_a_numba_function_resumes(tmp_path):
    source = """
        import os, numba, unstuck

        @numba.njit
        def scale(n):
            return n * FACTOR

        def work(n):
            print("computed")
            return scale(n)

        if os.environ["RUN"] == "warm":
            scale(1)
        print(*unstuck.map(work, [3], resume="job.db", worker_method="thread"))
    """
    runs = ("2", "cold"), ("2", "warm"), ("3", "edited")
    outputs = [support.run_script(tmp_path, source.replace("FACTOR", k), RUN=r) for k, r in runs]
    assert [run.stdout.split() for run in outputs] == [["computed", "6"], ["6"], ["computed", "9"]]
