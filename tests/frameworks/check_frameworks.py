"""Real jobs under real frameworks. `run`, beside this file, installs them and starts it."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import support

JOBS = Path(__file__).parent / "jobs"
ON_THIS_MACHINE_ONLY = {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
    "YOLO_OFFLINE": "1",
}

pytestmark = support.needs_fork


class Run:
    """`flags` is None for stock. With `kill`, a worker dies on the way."""

    def __init__(self, folder, command, flags=None, kill=False, **variables):
        folder.mkdir()
        log = folder / "events"
        if flags is not None:
            command = ["-m", "unstuck", "run", "--verbose", "--log", log, *flags, *command]
        if kill:
            variables["KILL_MARK"] = str(folder / "killed")
        # A job that is starved of CPU must not be given a notice. A flag still overrides this.
        variables.setdefault("UNSTUCK_NOTICE_AFTER", str(support.PATIENCE))
        variables |= {"HF_HOME": str(folder), "YOLO_CONFIG_DIR": str(folder)}
        process = subprocess.Popen(
            [sys.executable, *command],
            cwd=folder,
            env=support.script_environment(**ON_THIS_MACHINE_ONLY, **variables),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        done = support.finish(process)
        self.code, self.stderr = done.returncode, done.stderr
        self.results = sorted(x for x in done.stdout.splitlines() if x.startswith("result "))
        self.kills = len(list(folder.glob("killed*")))
        self.events = list(map(json.loads, log.read_text().splitlines())) if log.exists() else []

    def of_kind(self, kind):
        return [event for event in self.events if event["kind"] == kind]

    def decisions(self):
        """Frameworks make pools of threads for their own ends, and those are left out."""
        events = [e for e in self.of_kind("takeover") if e["obstacle"] != "it runs threads"]
        return {event["name"].split(".")[-1]: event["obstacle"] for event in events}


def job(name):
    return [JOBS / f"with_{name}.py"]


def survived(folder, command, flags=("--retries", "2"), kills=1, **variables):
    """Watched, and on the engine though workers are killed, it must give what stock gives."""
    stock = Run(folder / "stock", command)
    assert stock.code == 0 and len(stock.results) == kills, stock.stderr
    watched = Run(folder / "watched", command, ())
    assert (watched.code, watched.results) == (0, stock.results), watched.stderr
    assert {event["kind"] for event in watched.events} == {"takeover"}, watched.stderr
    assert " watched: " in watched.stderr and "watching failed" not in watched.stderr
    ours = Run(folder / "ours", command, flags, kill=True, **variables)
    assert ours.code == 0, ours.stderr
    assert ours.kills == kills
    assert ["SIGKILL" in event["message"] for event in ours.of_kind("death")] == [True] * kills
    assert ours.results == stock.results
    # A healthy framework gives no other cause to speak.
    assert {event["kind"] for event in ours.events} <= {"takeover", "death"}, ours.stderr
    return ours


@pytest.mark.parametrize(
    ("name", "taken"),
    [
        ("lightning", ["DataLoader"]),
        ("accelerate", ["DataLoader"]),
        ("transformers", ["DataLoader"]),
        ("datasets", ["Pool", "DataLoader"]),
        ("datasets_streaming", ["DataLoader"]),
        ("fastai", ["_FakeLoader", "ProcessPoolExecutor"]),
        ("ignite", ["DataLoader"]),
        ("monai", ["DataLoader"]),
        ("torch_geometric", ["DataLoader"]),
        ("webdataset", ["DataLoader"]),
        ("timm", ["MultiEpochsDataLoader"]),
        ("ultralytics", ["InfiniteDataLoader"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "job",
)
def test_survives_a_killed_worker(tmp_path, name, taken):
    decisions = survived(tmp_path, job(name)).decisions()
    assert [kind for kind, obstacle in decisions.items() if obstacle is None] == taken


def test_torchrun_survives_in_both_ranks(tmp_path):
    torchrun = [
        Path(sys.executable).with_name("torchrun"),
        "--nproc-per-node=2",
        "--local-addr=127.0.0.1",
    ]
    meeting = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--rdzv-endpoint=meeting"]
    survived(tmp_path, [*torchrun, *meeting, *job("torchrun")], kills=2)


def test_webdataset_without_a_seed_raises_rather_than_repeat_samples(tmp_path):
    ours = Run(tmp_path / "ours", [*job("webdataset"), "unseeded"], ["--retries", "2"], kill=True)
    assert (ours.kills, ours.code) == (1, 1)
    assert "NotRepeatable" in ours.stderr and "SIGKILL" in ours.stderr


def test_tqdm_counts_every_task_and_survives_with_retries(tmp_path):
    ours = survived(tmp_path, job("tqdm"), ["--retries", "1"])
    assert "60/60" in ours.stderr


def test_scikit_learn_survives_with_retries(tmp_path):
    survived(tmp_path, job("scikit_learn"), ["--retries", "1"], BACKEND="unstuck")


@pytest.mark.parametrize(
    ("name", "error"),
    [("tqdm", "BrokenProcessPool"), ("scikit_learn", "WorkerDied"), ("accelerate", "RuntimeError")],
)
def test_a_killed_task_is_named(tmp_path, name, error):
    ours = Run(tmp_path / "ours", job(name), (), kill=True, BACKEND="unstuck")
    assert (ours.kills, ours.code) == (1, 1)
    assert re.search(rf"(?s){error}: .*killed by SIGKILL on .*retries", ours.stderr), ours.stderr


@pytest.mark.parametrize(
    ("name", "kind"), [("torchdata", "StatefulDataLoader"), ("litdata", "StreamingDataLoader")]
)
def test_an_iterator_of_its_own_is_left_alone(tmp_path, name, kind):
    stock = Run(tmp_path / "stock", job(name))
    for level, flags in {"watched": [], "engine": ["--engine"]}.items():
        ours = Run(tmp_path / level, job(name), flags)
        assert stock.code == ours.code == 0, stock.stderr + ours.stderr
        assert ours.results == stock.results != []
        assert ours.decisions() == {kind: "it has an iterator of its own"}
