"""No port is open, no other user can read our files, and no report holds the user's values."""

import contextlib
import os
import stat
import threading
import types
from pathlib import Path

import psutil
import pytest
import support

import unstuck

pytestmark = support.linux_only
_NOBODY = 65534
_SCRIPT = """
    import importlib.util, multiprocessing, os, sys, unstuck

    if __name__ == "__main__":
        os.umask(0)
        context, large = multiprocessing.get_context(sys.argv[1]), [400_000] * 9999
        results = unstuck.map(bytearray, ["x", *large], workers=1, mp_context=context,
                              resume="job.db", on_error="skip", quiet=True)
        executor, pool = unstuck.ProcessPoolExecutor(1, context), unstuck.Pool(1, context=context)
        kept = next(results), executor.submit(bytearray, large[0]).result()
        kept += (pool.apply(bytearray, large[:1]),)
        if importlib.util.find_spec("torch"):
            import torch
            rows = torch.zeros(99, 99_999, dtype=torch.uint8).numpy()
            batches = iter(unstuck.DataLoader(rows, num_workers=1, multiprocessing_context=context))
            kept += (next(batches),)
        print(flush=True)
        sys.stdin.read()
        pool.terminate()
"""


@pytest.fixture(scope="module", params=["fork", "spawn"])
def job(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    variables = {"UNSTUCK_LOG": "events.log", "TMPDIR": str(folder)}
    process = support.start_script(folder, _SCRIPT, request.param, **variables)
    try:
        assert process.stdout.readline(), process.stderr.read()
        parent = psutil.Process(process.pid)
        yield folder, [parent, *parent.children(recursive=True)]
    finally:
        support.finish(process)


def descriptors(members):
    links = [link for member in members for link in Path(f"/proc/{member.pid}/fd").iterdir()]
    found = {}
    for link in links:
        with contextlib.suppress(FileNotFoundError):
            found[link] = os.readlink(link), link.stat()
    return found


def test_there_is_no_socket_that_anyone_could_connect_to(job):
    sockets = [found for member in job[1] for found in member.net_connections("all")]
    assert len(sockets) >= 6
    assert {(found.family.name, found.laddr) for found in sockets} == {("AF_UNIX", "")}


def test_files_and_shared_memory_are_for_their_owner_only(job):
    folder, members = job
    modes = {name: status.st_mode for name, status in descriptors(members).values()}
    modes |= {str(file): file.stat().st_mode for file in folder.iterdir() if file.name != "job.py"}
    for expected in ("memfd:unstuck-slot", "job.db", "job.db-wal", "events.log"):
        assert any(expected in name for name in modes)
    assert not [name for name, mode in modes.items() if stat.S_ISREG(mode) and mode & 0o077]
    maps = "".join(Path(f"/proc/{member.pid}/maps").read_text() for member in members)
    shared = {line.split(None, 5)[5] for line in maps.splitlines() if line.split()[1] == "rw-s"}
    assert "/memfd:unstuck (deleted)" in shared
    assert all(name.endswith("(deleted)") for name in shared)


@pytest.mark.skipif(support.WINDOWS or os.geteuid(), reason="needs root, to become another user")
def test_another_user_can_open_none_of_it(job, tmp_path):
    folder, members = job
    folder.chmod(0o755)  # so that only the files' own modes keep anyone out
    (folder / "job.py").chmod(0o644)
    paths = [file.name for file in folder.iterdir() if file.is_file()]
    paths += map(str, descriptors(members))
    for member in members:
        paths += map(str, Path(f"/proc/{member.pid}/map_files").glob("*"))
    script = f"""
        import os, sys
        paths = open("paths").read().splitlines()
        os.chdir(sys.argv[1])
        os.setgroups([])
        os.setgid({_NOBODY})
        os.setuid({_NOBODY})
        for path in paths:
            try:
                os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
            except OSError:
                continue
            print(path)
    """
    (tmp_path / "paths").write_text("\n".join(paths))
    assert support.run_script(tmp_path, script, folder).stdout.split() == ["job.py"]


SECRET = "s3cret@example.org"


@pytest.fixture
def reports(capfd, tmp_path, monkeypatch):
    """Gives all that was printed, logged and traced."""
    files = {"UNSTUCK_LOG": tmp_path / "log", "UNSTUCK_TRACE": tmp_path / "trace.json"}
    for name, file in files.items():
        monkeypatch.setenv(name, str(file))
    return lambda: [capfd.readouterr().err, *(file.read_text() for file in files.values())]


@pytest.mark.parametrize("worker_method", ["process", "thread"])
def test_only_skipped_holds_the_text_of_a_skipped_items_error(reports, worker_method):
    events = []
    options = {"on_error": "skip", "on_event": events.append, "worker_method": worker_method}
    results = unstuck.map(lambda key: {}[key], [SECRET], workers=1, **options)
    assert list(results) == []
    assert results.skipped[0].cause == f"KeyError: {SECRET!r}"
    assert repr(results.skipped) == "[Skip(index=0, cause='KeyError')]"
    for report in [*reports(), repr(events)]:
        assert "skipped item 0: KeyError" in report
        assert SECRET not in report
    with pytest.raises(unstuck.TooManyErrors, match="item 1, KeyError") as caught:
        list(unstuck.map(lambda key: {}[key], [SECRET] * 2, workers=1, max_errors=1, **options))
    assert SECRET not in str(caught.value)


@pytest.mark.parametrize(
    ("hold", "path"),
    [(dict, "item 0[<key 1>]"), (types.SimpleNamespace, "item 0.<attribute 1>")],
)
def test_what_will_not_pickle_is_named_without_its_key(hold, path):
    with pytest.raises(unstuck.TransferError) as caught:
        list(unstuck.map(id, [hold(**{"first": 1, SECRET: threading.Lock()})], workers=1))
    assert str(caught.value).startswith(f"{path} cannot be pickled")
    assert SECRET not in str(caught.value)


def test_arguments_in_the_wrong_order_are_not_quoted():
    with pytest.raises(TypeError, match="a function first and then the items, not a list"):
        unstuck.map([SECRET], len)
