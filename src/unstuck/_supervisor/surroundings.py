"""What a spawned worker, or a fork server, takes from the program as it starts."""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass
from multiprocessing import spawn
from typing import Any, NamedTuple


class Surroundings(NamedTuple):
    environment: dict[str, str]
    paths: dict[str, Any]  # the directory and sys.path, as multiprocessing passes them

    @classmethod
    def now(cls) -> Surroundings:
        paths = {}
        with contextlib.suppress(OSError):  # The directory has been deleted.
            stock = spawn.get_preparation_data("Process")
            paths = {key: stock[key] for key in ("dir", "sys_path")}
        # Another thread may delete a variable meanwhile.
        values = ((name, os.environ.get(name)) for name in os.environ)
        return cls({name: value for name, value in values if value is not None}, paths)


@dataclass(eq=False)
class ServerSetup:
    """What stock's fork server would be started with."""

    environment: dict[str, str]
    stock: dict[str, Any]  # the part of multiprocessing's preparation that the server gets
    preloads: list[str]

    @property
    def imports_anything(self) -> bool:
        return bool(self.preloads) or "init_main_from_path" in self.stock


def server_setup(stock: dict[str, Any]) -> ServerSetup:
    from multiprocessing import forkserver

    server: Any = forkserver._forkserver
    preloads = list(server._preload_modules)
    # Older Pythons fail to pass these to the server. Each was fixed in patch releases of several
    # versions, so inspect the code rather than the version number.
    main = forkserver.main.__code__
    passed = {
        "sys_path": "path" in main.co_names,
        "sys_argv": "sys_argv" in main.co_varnames,
        "init_main_from_path": "__main__" in preloads
        and "init_main_from_path" in forkserver.ForkServer.ensure_running.__code__.co_consts,
    }
    return ServerSetup(
        _environment(server._forkserver_pid),
        {key: value for key, value in stock.items() if preloads and passed.get(key)},
        [name for name in preloads if name != "__main__"],
    )


def _environment(stock_server: int | None) -> dict[str, str]:
    """The environment of stock's fork server, if a Process has started one, or else ours."""
    if stock_server:
        import psutil

        with contextlib.suppress(psutil.Error):
            return psutil.Process(stock_server).environ() or dict(os.environ)
    return dict(os.environ)
