"""`unstuck run` puts this folder on PYTHONPATH, so each interpreter of the job starts here.

That includes other environments and Python 2, so the syntax is old and there are no functions.
"""

import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _here]
sys.path_importer_cache.pop(_here, None)
_ours = sys.modules.pop("sitecustomize")  # Python 2 clears a module once nothing refers to it.

_launcher, _, _environment = os.environ.get("_UNSTUCK_RUN", "").partition(" ")
try:
    if _environment == " ".join([str(sys.hexversion), os.path.realpath(sys.prefix)]):
        sys.path.append(os.path.dirname(os.path.dirname(os.path.dirname(_here))))
        try:
            import unstuck
        finally:
            sys.path.pop()
        unstuck.install()
    elif _launcher == str(os.getpid()) or os.environ.get("UNSTUCK_VERBOSE") == "1":
        sys.stderr.write(
            "unstuck: " + sys.executable + " is left to stock: it is another environment\n"
            "  help: install unstuck there, and start the job with its `python -m unstuck run`\n"
        )
finally:
    # Import the sitecustomize that this file hides. If there is none, `site` ignores the
    # ImportError.
    __import__("sitecustomize")
