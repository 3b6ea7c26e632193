"""Builds the environments of environments.toml, and installs a checkout of unstuck in them."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from labels import ENVIRONMENTS

PIP = [sys.executable, "-m", "pip", "--quiet"]


def has_unstuck(name):
    """Whether unstuck can be installed there, which takes Python 3.10."""
    return int(ENVIRONMENTS[name]["python"].split(".")[1]) >= 10


def build(name, work):
    """Makes one environment, unless it is there with these versions."""
    wanted = ENVIRONMENTS[name]
    base, folder = work / f"python-{wanted['python']}", work / name
    stamp = folder / "built"
    if stamp.exists() and stamp.read_text() == repr(wanted):
        return
    print(f"building {folder}", flush=True)
    if not (base / "bin/python").exists():
        conda = next(filter(shutil.which, ["micromamba", "mamba", "conda"]), None)
        if not conda:
            sys.exit("the cases need old Pythons from conda-forge: install micromamba or conda")
        create = [conda, "create", "-qy", "-p", base, "-c", "conda-forge"]
        subprocess.run([*create, f"python={wanted['python']}"], check=True)
    venv = [base / "bin/python", "-m", "venv", "--clear", "--without-pip", folder]
    subprocess.run(venv, check=True)
    if "packages" in wanted:
        _install(folder, "--no-compile", *wanted["packages"])
    stamp.write_text(repr(wanted))


def install_unstuck(source, names, work):
    with tempfile.TemporaryDirectory() as wheels:
        subprocess.run([*PIP, "wheel", "--no-deps", "-w", wheels, source], check=True)
        (wheel,) = Path(wheels).iterdir()
        for name in filter(has_unstuck, names):
            # The version's number does not say whether the code has changed.
            again = (work / name / "bin/unstuck").exists()
            _install(work / name, wheel, *["--force-reinstall", "--no-deps"] * again)


def _install(folder, *arguments):
    subprocess.run([*PIP, "--python", folder / "bin/python", "install", *arguments], check=True)
