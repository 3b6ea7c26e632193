"""`unstuck why --save`, `--load` and `--stack`."""

import functools
import json
import operator
import random
import stat

import pytest
import support
from diagnose import recordings
from watched_jobs import started

from unstuck._cli import diagnose
from unstuck._cli.main import main
from unstuck._diagnose import codec, saved
from unstuck._diagnose.judge.report import judge
from unstuck._diagnose.render import report as render
from unstuck._watchdog import relay

STORED = recordings.stored()
SECRETS = "hunter2", "987654321", "argument-secret", "merely-open"
JOB = """\
import os, queue, sys, threading, time
def poll(token, pin):
    while not answers.get(token) == pin:
        time.sleep(0.1)
answers, password, pin = {}, os.environ["PASSWORD"], int(os.environ["PIN"])
with open(os.environ["FILE"], "rb") as file:
    file.read(10)
    for _ in range(2):
        threading.Thread(target=poll, args=(password, pin), daemon=True).start()
    print(os.getpid(), os.environ["_UNSTUCK_WATCHDOG"].split()[0], flush=True)
    queue.Queue().get()
"""


def why(capsys, *arguments):
    return main(["why", *map(str, arguments)]), *capsys.readouterr()


def sample():
    return saved.document(codec.loads(STORED["searches-hung"]))


@support.linux_only
@pytest.mark.parametrize("may_read", [True, False], ids=["itself", "through the watchdog"])
def test_a_saved_job_gives_the_same_answer_and_none_of_its_values(
    tmp_path, capsys, monkeypatch, may_read
):
    file = tmp_path / "saved.json"
    (tmp_path / "merely-open").write_bytes(bytes(1 << 20))
    prefix = ["env", "PASSWORD=hunter2", "PIN=987654321", "FILE=merely-open"]
    with started(tmp_path, JOB, prefix=prefix, program=("job.py", "argument-secret")) as job:
        job.watchdog_is_ready()
        if not may_read:  # Only a kernel with Yama would refuse us and not the watchdog.
            monkeypatch.setattr(relay, "address_if_needed", relay.address_of)
            monkeypatch.delattr(diagnose, "Watch")
        live = why(capsys, job.pid, "--save", file, "--stack")
    (tmp_path / "job.py").unlink()
    assert why(capsys, "--load", file, "--stack") == live == (0, live[1], "")
    stacks = live[1].partition("\nStacks")[2]
    assert "  at job.py:11 in <module>:  queue.Queue().get()\n  at queue.py:" in stacks
    assert "(2 alike)" in stacks
    assert [secret for secret in SECRETS if secret in file.read_text()] == []
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert len(json.loads(why(capsys, "--load", file, "--stack", "--json")[1])["stacks"]) == 3


def test_every_recorded_answer_survives_the_file(tmp_path, capsys):
    for text in STORED.values():
        snapshot = codec.loads(text)
        saved.save(tmp_path / "file", saved.document(snapshot))
        screen = "\n".join(render.screen(judge(snapshot), {})) + "\n"
        assert why(capsys, "--load", tmp_path / "file") == (0, screen, "")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_it_may_have_been_through_an_editor(tmp_path, capsys, encoding):
    text = json.dumps(sample(), indent=2, sort_keys=True).replace("\n", "\r\n")
    (tmp_path / "file").write_bytes(text.encode(encoding))
    assert why(capsys, "--load", tmp_path / "file")[1].startswith("waiting: ")


def changed(**fields):
    return json.dumps(sample() | fields)


BAD_FILES = {
    "is no file of": lambda: "",
    "is no file of `": lambda: "\x80\x04cos\nsystem\n",
    "is no file of `u": lambda: '{"verdict": "waiting"}',
    "is no file of `un": lambda: "[" * 100_000,
    "is damaged: its JSON has an error": lambda: changed()[:-50],
    "is damaged: it has no version": lambda: changed(version="1"),
    "is damaged: it has no process": lambda: changed(snapshot={"processes": []}),
    "processes[0].pid is missing": lambda: changed(snapshot={"processes": [{}]}),
    "pid has a value of the wrong": lambda: changed(snapshot={"processes": [{"pid": "1"}]}),
    "is damaged: snapshot.\\x1b is unknown": lambda: changed(snapshot={"\x1b": 1}),
    "by a newer release": lambda: changed(version=2),
    "by a newer release of": lambda: changed(unstuck="9.0", snapshot={"more": 1}),
    "is too large": lambda: changed() + " " * 1_000_000,
}


@pytest.mark.parametrize("words", BAD_FILES)
def test_a_file_that_cannot_be_used_gets_one_line(tmp_path, capsys, monkeypatch, words):
    monkeypatch.setattr(saved, "_LARGEST", 1_000_000)
    (tmp_path / "file").write_text(BAD_FILES[words](), encoding="latin-1")
    code, output, error = why(capsys, "--load", tmp_path / "file")
    assert (code, output, error.count("\n")) == (1, "", 1)
    assert error.startswith(f"unstuck: {tmp_path / 'file'} ") and words in error


def test_no_damage_gives_a_traceback(tmp_path, capsys):
    def paths(part):
        keys = part if isinstance(part, dict) else range(len(part) * isinstance(part, list))
        for key in keys:
            yield (key,)
            if isinstance(part[key], dict | list):
                yield from ((key, *rest) for rest in paths(part[key]))

    text, choose, codes = json.dumps(sample()), random.Random(0).choice, set()
    # Each field gets the same chance, however often it occurs.
    places = {tuple(k for k in p if isinstance(k, str)): p for p in paths(sample())}
    for *way, last in places.values():
        data = json.loads(text)
        value = choose([None, -1, 0, 1e308, 10**400, "\x1b[2J\ud800", [], {}, [[]], True])
        functools.reduce(operator.getitem, way, data)[last] = value
        (tmp_path / "file").write_text(json.dumps(data))
        code, output, error = why(capsys, "--load", tmp_path / "file", "--stack")
        assert "\x1b" not in output + error
        codes.add(code)
    assert codes == {0, 1}


def test_saving_replaces_nothing_but_a_snapshot(tmp_path, capsys):
    (tmp_path / "train.py").write_text("print(1)\n")
    refused = {"train.py": "holds something other", "": "is a folder", "no/file": "cannot be"}
    for name, words in refused.items():
        code, _, error = why(capsys, 1, "--save", tmp_path / name)
        assert code == 1 and words in error
    assert (tmp_path / "train.py").read_text() == "print(1)\n"


@pytest.mark.parametrize(
    "arguments", ["--load=f 1", "--load=f --locals", "--load=f --watch", "--save=f", "--stack"]
)
def test_options_that_do_not_go_together(capsys, arguments):
    with pytest.raises(SystemExit):
        why(capsys, *arguments.split())
    assert f"error: {arguments.partition('=')[0]} " in capsys.readouterr().err
