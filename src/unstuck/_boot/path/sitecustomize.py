"""Reaches the interpreters that `unstuck.pth` does not. `unstuck run` then puts it on PYTHONPATH.

They may be of any environment and version, Python 2 included, so the syntax is old.
"""

import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))
_boot = os.path.dirname(_here)
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _here]
sys.path_importer_cache.pop(_here, None)
_ours = sys.modules.pop("sitecustomize")  # Python 2 clears a module once nothing refers to it.


def _hide_from_the_program():
    # type: () -> None
    """Children still inherit the real variable, until the program sets one of its own."""
    real = os.environ.get("PYTHONPATH", "")
    rest = os.pathsep.join(entry for entry in real.split(os.pathsep) if entry != _here)
    os.environ["PYTHONPATH"] = rest
    if not rest:
        del os.environ["PYTHONPATH"]
    os.putenv("PYTHONPATH", real)


try:
    if os.environ.get("_UNSTUCK_RUN") == str(sys.hexversion) + " " + os.path.realpath(sys.prefix):
        sys.path.append(os.path.dirname(os.path.dirname(_boot)))
        try:
            __import__("unstuck")
        finally:
            sys.path.pop()
        __import__("unstuck._boot")
    else:
        _hide_from_the_program()
        with open(os.path.join(_boot, "yama.py")) as _file:
            exec(compile(_file.read(), _file.name, "exec"), {})
finally:
    # Import the sitecustomize that this file hides. If there is none, `site` ignores the
    # ImportError.
    __import__("sitecustomize")
