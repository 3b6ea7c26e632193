"""What stock's fork server would start with. It is settled once, as the first worker starts."""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass
from typing import Any


@dataclass(eq=False)
class ServerSetup:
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
    # Older Pythons mean to pass these on, and do not. Each was mended in patch releases of
    # several versions, so the code is a better guide than its number.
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
    """A Process or a Manager may have started stock's own server already."""
    if stock_server:
        import psutil

        with contextlib.suppress(psutil.Error):
            return psutil.Process(stock_server).environ() or dict(os.environ)
    return dict(os.environ)
