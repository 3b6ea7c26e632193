"""What a spawned worker takes from the program as it starts."""

from __future__ import annotations

import contextlib
from multiprocessing import spawn
from typing import Any, NamedTuple

from unstuck._os.native import processes


class Surroundings(NamedTuple):
    environment: dict[str, str]
    paths: dict[str, Any]  # the directory and sys.path, as multiprocessing passes them

    @classmethod
    def now(cls) -> Surroundings:
        paths = {}
        with contextlib.suppress(OSError):  # The directory has been deleted.
            stock = spawn.get_preparation_data("Process")
            paths = {key: stock[key] for key in ("dir", "sys_path")}
        return cls(processes.environment(), paths)
