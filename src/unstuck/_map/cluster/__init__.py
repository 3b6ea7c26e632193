"""Runs the chunks of `map` on Dask distributed, which is imported only for a real client."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from unstuck._map.backend import MapJob, Runner
from unstuck._map.cluster import messages
from unstuck.errors import OptionError


def starter(client: Any) -> Callable[[MapJob], Runner]:
    distributed = sys.modules.get("distributed")  # whoever has a client has imported it
    if distributed is None or not isinstance(client, distributed.Client):
        raise OptionError(messages.not_a_client(client))
    if client.asynchronous:
        raise OptionError(messages.ASYNCHRONOUS)
    if client.status != "running":
        raise OptionError(messages.not_running(client.status))
    from unstuck._map.cluster.runner import ClusterRunner

    return functools.partial(ClusterRunner, client)
