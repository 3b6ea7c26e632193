"""The version, the help, and times with units."""

import pytest
import support
from why_targets import unstuck as run_unstuck

import unstuck
from unstuck import _settings as settings
from unstuck._cli.main import main


def ended(capsys, *arguments):
    with pytest.raises(SystemExit) as exit:
        main(list(arguments))
    return exit.value.code, "".join(capsys.readouterr())


def test_the_version(capsys):
    assert ended(capsys, "--version") == (0, f"unstuck {unstuck.__version__}\n")


@pytest.mark.parametrize("command", [(), ("run",), ("why",)])
def test_help_leads_with_examples(capsys, command):
    _, text = ended(capsys, *command, "--help")
    assert text.split("\n\n")[1].splitlines()[1].startswith("  unstuck ")


@pytest.mark.parametrize("option", ["notice_after", "exit_if_stuck", "item_timeout"])
def test_a_time_may_have_a_unit(option):
    given = [90, "90", "1e2", "10s", " 5m ", "5 min", "1.5h", "250ms", "1d", "1h30m"]
    seconds = [90, 90, 100, 10, 300, 300, 5400, 0.25, 86400, 5400]
    assert [settings.checked(option, text) for text in given] == seconds


@pytest.mark.parametrize("text", ["0m", "-5m", "5x", "m", "1.2.3s", "nan", "1h30", "1,5h", ""])
def test_any_other_time_is_refused(capsys, text):
    code, said = ended(capsys, "run", f"--notice-after={text}", "job.py")
    assert code == 2
    assert "--notice-after must be a number of seconds above 0, or a time like 10s" in said


@support.needs_signals
def test_a_typo_in_the_command_of_on_stuck_is_refused_at_the_start():
    done = run_unstuck("run", "--on-stuck", 'echo "hunter2', "-c", "pass")
    assert done.returncode == 2
    assert "check its quotes" in done.stderr and "hunter2" not in done.stderr
