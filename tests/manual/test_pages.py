"""The manual's links lead somewhere, and it names all that is public."""

import inspect
import json
import lzma
import re

import pytest
from manual.pages import PAGES, ROOT, RUN_ELSEWHERE
from manual.record import FOLDER as SNAPSHOTS

import unstuck
from unstuck import _settings
from unstuck._cli.main import main

TEXT = "\n".join(page.read_text("utf-8") for page in PAGES)


def undocumented(names):
    code = " ".join(re.findall(r"`([^`\n]+)`", TEXT))
    return sorted(set(names) - set(re.findall(r"[\w-]+", code)))


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", path.read_text("utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def test_the_index_lists_every_page():
    listed = re.findall(r"\]\(([\w-]+\.md)", (ROOT / "docs" / "README.md").read_text("utf-8"))
    assert {page.name for page in PAGES} - {"README.md"} == set(listed)


def test_the_pages_that_the_source_names_exist():
    source = "".join(file.read_text("utf-8") for file in (ROOT / "src").rglob("*.py"))
    named = set(re.findall(r"docs/[\w-]+\.md", source))
    assert named and [name for name in named if not (ROOT / name).exists()] == []


def test_the_commands_that_no_test_can_run_are_run_by_a_script():
    for command, script in RUN_ELSEWHERE.items():
        assert command in TEXT and command in (ROOT / script).read_text()


def test_every_public_name_argument_and_variable_is_documented():
    torch = pytest.importorskip("torch")
    own = [unstuck.DataLoader, unstuck.StatefulDataLoader, unstuck.Pool, unstuck.map, unstuck.check]
    arguments = {
        argument.name
        for function in [*own, unstuck.ProcessPoolExecutor]
        for argument in inspect.signature(function).parameters.values()
        if argument.kind is argument.KEYWORD_ONLY
    } - {*inspect.signature(torch.utils.data.DataLoader).parameters}
    arguments -= {*_settings.OPTIONS}  # These are spelled like their variables.
    variables = {f"UNSTUCK_{option.upper()}" for option in _settings.OPTIONS}
    assert undocumented({*unstuck._HOMES, *arguments, *variables}) == []


@pytest.mark.parametrize("command", ["why", "run", "doctor"])
def test_every_flag_is_documented(capsys, command):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    flags = {*re.findall(r"(?m)^  (--[a-z-]+)", capsys.readouterr().out)}
    assert flags and undocumented(flags) == []


def test_every_field_of_the_answer_is_documented(tmp_path, capsys):
    fields = set()
    for saved in SNAPSHOTS.iterdir():
        (tmp_path / "saved").write_bytes(lzma.decompress(saved.read_bytes()))
        assert main(["why", "--load", str(tmp_path / "saved"), "--json", "--stack"]) == 0
        json.loads(capsys.readouterr().out, object_hook=fields.update)
    assert "waits_for" in fields and undocumented(fields) == []
