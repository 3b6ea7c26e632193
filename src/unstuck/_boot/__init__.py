"""Starts the watching, and on request the engine, in an interpreter of a job under `unstuck run`.

`unstuck.pth` imports this as Python starts, if the launcher has set its variable.
"""

import os
import sys

from unstuck._watch import hooks, originals, shield
from unstuck._watch.patches import Patches

patches = Patches()

# A Python that is told to ignore its environment does not take our variables from there either.
if not sys.flags.ignore_environment:
    has_engine = os.environ.get("UNSTUCK_ENGINE") == "1"
    if not has_engine:  # The engine stands in for stock, which calls the program's replacements.
        originals.keep()
    hooks.start(patches)
    with shield.shielded:
        from unstuck._boot import yama  # noqa: F401
        from unstuck._watchdog import in_job

        in_job.start()
    if has_engine:
        from unstuck._install.install import install

        install()
