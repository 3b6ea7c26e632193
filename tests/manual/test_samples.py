"""Every sample of the README and the manual runs, and prints what is shown."""

import contextlib
import json
import lzma
import os
import re
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import psutil
import pytest
import support
from manual import pages
from manual.record import FOLDER as SNAPSHOTS

pytestmark = support.linux_only
# torchrun's own store would listen on every address, so the ranks meet through files.
TORCHRUN = {
    "PET_RDZV_BACKEND": "c10d",
    "PET_RDZV_CONF": "store_type=file",
    "PET_RDZV_ENDPOINT": "meeting",
    "PET_LOCAL_ADDR": "127.0.0.1",
    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
}
GUARD = "import sys, loopback_cluster; sys.addaudithook(loopback_cluster.refuse_other_hosts)\n"


@contextlib.contextmanager
def command_for(sample, folder):
    if sample.language == "sh":
        code = sample.code
        if asked := re.match(r"unstuck why (\S+)", code):
            saved = (SNAPSHOTS / f"{asked[1]}.json.xz").read_bytes()
            (folder / "saved").write_bytes(lzma.decompress(saved))
            code = code.replace(asked[1], "--load saved")
        yield ["bash", "-ec", code]
    elif sample.language == "ipython":
        yield [sys.executable, "-m", "IPython", "--simple-prompt", "--no-banner", "-c", sample.code]
    elif "Client(" in sample.code:
        from loopback_cluster import Cluster

        assert re.findall(r"Client\((.*?)\)", sample.code) == ["sys.argv[1]"]
        (folder / "job.py").write_text(GUARD + sample.code)
        with Cluster() as cluster:
            cluster.add_workers(1, nanny=False)
            yield [sys.executable, "job.py", cluster.address]
    else:
        (folder / "job.py").write_text(sample.code)
        yield [sys.executable, "job.py"]


def output_of(sample, folder):
    """Runs it to its end or, if it has none, until it has printed all that is shown."""
    shutil.copytree(pages.ROOT / "examples", folder / "examples")
    never_ends = sample.never_ends or sample.language == "ipython"
    environment = support.script_environment(
        PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        INIT_METHOD=(folder / "store").as_uri(),
        IPYTHONDIR=str(folder),
        PYTEST_ADDOPTS="--color=no",
        PYTHONUNBUFFERED="",  # or a notice could land in the middle of a printed line
        TMPDIR=str(folder) if "torchrun" in sample.code else os.environ.get("TMPDIR", "/tmp"),
        # On a loaded machine a first notice may lack a part, so a hang is told again soon.
        UNSTUCK_NOTICE_AFTER="8" if never_ends else "",
        **TORCHRUN,
    )
    log = folder / "printed"
    with command_for(sample, folder) as command, open(log, "a") as file:
        streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
        job = psutil.Popen(command, cwd=folder, env=environment, start_new_session=True, **streams)

        def is_over():
            has_shown_all = never_ends and not pages.first_missing(sample, log.read_text())
            return has_shown_all or job.poll() is not None

        try:
            with contextlib.suppress(AssertionError):  # The checks below say more.
                support.wait_until(is_over)
            code = job.poll()
        finally:
            end(job)
    printed = log.read_text()
    assert (code is None) == never_ends, printed
    assert never_ends or bool(code) == (sample.note == "fails"), printed
    return printed


def end(job):
    family = []
    with contextlib.suppress(psutil.Error):  # torchrun gives each rank a session of its own.
        family = job.children(recursive=True)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(job.pid, signal.SIGKILL)
    for member in family:
        with contextlib.suppress(psutil.Error):
            member.kill()
    job.wait()


def words_of_the_picture():
    texts = ElementTree.parse(pages.ROOT / "docs" / "why.svg").iterfind(".//{*}text")
    return pages.stable(" ".join("".join(text.text or "\n" for text in texts).split()))


@pytest.mark.parametrize("sample", pages.samples(), ids=lambda sample: sample.place)
def test_a_sample_prints_what_is_shown(tmp_path, sample):
    printed = output_of(sample, tmp_path)
    assert pages.first_missing(sample, printed) is None, printed
    if sample.code == "python examples/demo.py":
        for line in sample.shown[:-1]:
            words = pages.stable(" ".join(line.split()))
            assert words in words_of_the_picture(), "run tools/picture.py"


@pytest.mark.parametrize("saved", sorted(SNAPSHOTS.iterdir()), ids=lambda saved: saved.name)
def test_a_snapshot_is_of_todays_example(saved):
    lines = json.loads(lzma.decompress(saved.read_bytes()))["snapshot"]["lines"]
    ours = {place: line for place, line in lines.items() if place.startswith("/project/")}
    assert ours
    for place, line in ours.items():
        file, number = place.removeprefix("/project/").split(":")
        source = (pages.ROOT / file).read_text().splitlines()
        assert source[int(number) - 1].strip() == line.strip(), "run tests/manual/record.py"


@pytest.mark.parametrize(
    "block", ["```\nls\n```", "```bash\nls\n```", "    ls", "```text\nls\n```", "~~~py\n1\n~~~"]
)
def test_a_block_that_would_not_run_is_refused(block):
    with pytest.raises(ValueError, match="no test would run"):
        pages.samples_in(f"Words.\n\n{block}\n")


def test_only_times_and_pids_may_differ():
    shown = ("process 12 stood for 5.2 s", "...", "at a.py:7 on item 3")
    sample = pages.Sample("sh", "", shown)
    printed = "process 4310 stood for 2 min\nmore\nat a.py:7 on item 3"
    assert pages.first_missing(sample, printed) is None
    for wrong in (printed.replace(":7", ":8"), printed.replace("m 3", "m 4"), f"{printed}0"):
        assert pages.first_missing(sample, wrong) == shown[2]
    assert pages.first_missing(replace(sample, shown=shown[::-1]), printed) == shown[0]
