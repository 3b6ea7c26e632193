"""Finds the Python that a job runs on, and arranges for unstuck to start in its interpreters."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import shutil
import site
import subprocess
import sys
import sysconfig

from unstuck.errors import OptionError

_RUNS = "_UNSTUCK_RUN"  # `unstuck.pth` and `_boot/path/sitecustomize.py` read it.
_BOOT_PATH = os.path.join(
    os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "_boot", "path"
)
_TOOL_MARKS = "pipx_metadata.json", "uv-receipt.toml"
_PYTHON = re.compile(r"(?i)python[\d.]*[tw]?(\.exe)?")


def is_installed_apart() -> bool:
    """Whether this command has an environment of its own, as pipx and `uv tool` give it."""
    if getattr(sys.modules["__main__"].__spec__, "name", "") == "unstuck.__main__":
        return False
    if any(os.path.exists(os.path.join(sys.prefix, mark)) for mark in _TOOL_MARKS):
        return True
    # Such tools link or copy the command to a folder on PATH.
    folder = os.path.dirname(os.path.abspath(sys.argv[0]))
    return sys.prefix != sys.base_prefix and not _is_same(folder, sysconfig.get_path("scripts"))


def python() -> list[str]:
    """The command of the Python that runs a script."""
    if is_installed_apart():
        if found := shutil.which("python") or shutil.which("python3"):
            return [found]
        raise OptionError("there is no `python` on PATH: activate the job's environment")
    if sys.flags.ignore_environment or sys.flags.no_site:
        raise OptionError("Python's -E, -I and -S keep unstuck out: call unstuck.install() instead")
    flags: list[str] = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    unbuffered = getattr(sys.stdout, "write_through", False)
    return [sys.executable, *flags, *["-u"] * unbuffered]


def python_without_unstuck(program: str) -> str | None:
    """The Python that this program runs on, if that is known and unstuck cannot start in it."""
    found = _interpreter_of(program) or (is_installed_apart() and shutil.which("python"))
    if not found or _is_ours(found):
        return None
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        check = [found, "-c", "import sys; sys.exit('unstuck._boot' not in sys.modules)"]
        variables = {**os.environ, _RUNS: "", "UNSTUCK_ENGINE": "0"}
        variables.pop("_UNSTUCK_WATCHDOG", None)
        quiet = subprocess.DEVNULL
        if not subprocess.call(check, env=variables, stdin=quiet, stdout=quiet, stderr=quiet):
            return None
    return found


def _interpreter_of(program: str) -> str | None:
    if not _PYTHON.fullmatch(os.path.basename(program)):
        with contextlib.suppress(OSError), open(program, "rb") as file:
            first = os.fsdecode(file.readline(1000))
            words = first[2:].split() if first.startswith("#!") else []
            named = (word for word in words if _PYTHON.fullmatch(os.path.basename(word)))
            return shutil.which(next(named, ""))
        return None
    return program


def _is_ours(interpreter: str) -> bool:
    """The Pythons of all virtual environments link to one file, so the folder must be ours too."""
    ours = sys.executable
    return _is_same(interpreter, ours) and _is_same(*map(os.path.dirname, (interpreter, ours)))


def _is_same(one: str, other: str) -> bool:
    with contextlib.suppress(OSError):
        return os.path.samefile(one or ".", other)
    return False


def install_command(interpreter: str) -> str:
    """The command that installs this same unstuck beside that Python."""
    import json
    from importlib import metadata

    source = "unstuck"
    with contextlib.suppress(metadata.PackageNotFoundError, ValueError, KeyError):
        origin = json.loads(metadata.distribution("unstuck").read_text("direct_url.json") or "")
        system = f"{origin['vcs_info']['vcs']}+" if "vcs_info" in origin else ""
        source = f"unstuck @ {system}{origin['url']}"
    words = [interpreter, "-m", "pip", "install", source]
    config = os.path.join(os.path.dirname(os.path.dirname(interpreter)), "pyvenv.cfg")
    with contextlib.suppress(OSError), open(config, "rb") as file:
        if any(line.startswith(b"uv =") for line in file):  # Its environments have no pip.
            words = ["uv", "pip", "install", "--python", interpreter, source]
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)


def reach_interpreters(lacks_unstuck: bool) -> None:
    """Set the variables with which the job's interpreters start unstuck."""
    os.environ[_RUNS] = f"{sys.hexversion} {os.path.realpath(sys.prefix)}"
    _take_back_locale()
    if _yama_restricts() if lacks_unstuck else not _has_pth():
        others = [p for p in os.environ.get("PYTHONPATH", "").split(os.pathsep) if p != _BOOT_PATH]
        os.environ["PYTHONPATH"] = os.pathsep.join(
            [_BOOT_PATH, *([] if others == [""] else others)]
        )


def _take_back_locale() -> None:
    """In the C locale Python sets LC_CTYPE, and a Python that inherits that has no UTF-8 mode."""
    if sys.platform == "linux" and sys.flags.utf8_mode and "LC_CTYPE" in os.environ:
        with contextlib.suppress(OSError), open("/proc/self/environ", "rb") as file:
            given = dict(entry.partition(b"=")[::2] for entry in file.read().split(b"\0"))
            del os.environ["LC_CTYPE"]
            if b"LC_CTYPE" in given:
                os.environb[b"LC_CTYPE"] = given[b"LC_CTYPE"]


def _has_pth() -> bool:
    """It has not if unstuck is found through PYTHONPATH, as after `pip install --target`."""
    folders = [*site.getsitepackages(), *[site.getusersitepackages()] * bool(site.ENABLE_USER_SITE)]
    return any(os.path.exists(os.path.join(folder, "unstuck.pth")) for folder in folders)


def _yama_restricts() -> bool:
    """Each process must then name the watchdog, which takes a few lines of ours in it."""
    with contextlib.suppress(OSError), open("/proc/sys/kernel/yama/ptrace_scope") as scope:
        return scope.read().strip() == "1"
    return False
