"""The stored form of a StatefulDataLoader's state. docs/formats.md describes it."""

from __future__ import annotations

import copy
import pickle
import zlib
from typing import Any

from unstuck._inspect.generators import load_plain
from unstuck._loader.resume.epoch_position import Own
from unstuck.errors import ResumeError

FORMAT = "unstuck.StatefulDataLoader"
VERSION = 2
_NAMES = {
    "iterable": "the kind of dataset (iterable or not)",
    "length": "the dataset's length",
    "batch_size": "batch_size",
    "drop_last": "drop_last",
    "sampler": "the sampler",
    "seed_per_item": "seed_per_item",
    "workers": "num_workers",
    "threads": "the use of threads",
    "persistent": "persistent_workers",
    "skip": 'on_error="skip"',
    "prefetch": "prefetch_factor",
}
_MAY_NOT_MATTER = ("workers", "prefetch")  # Where they do not matter, they are stored as None.


def encode(content: dict[str, Any]) -> dict[str, Any]:
    own: list[Any] = []

    def set_aside(value: Any) -> Any:
        if isinstance(value, Own):
            own.append(copy.deepcopy(value.state))
            return {"own": len(own) - 1}
        if isinstance(value, dict):
            return {key: set_aside(part) for key, part in value.items()}
        return [set_aside(part) for part in value] if isinstance(value, list) else value

    data = pickle.dumps(set_aside(content), 4)
    return {
        "format": FORMAT,
        "version": VERSION,
        "data": data,
        "checksum": zlib.crc32(data),
        "own": own,
    }


def decode(state: Any, config: dict[str, Any]) -> dict[str, Any]:
    """The content, if it is whole and fits a loader with this `config`."""
    if (
        not hasattr(state, "get")
        or not isinstance(state.get("format"), str)
        or state["format"] != FORMAT
    ):
        raise ResumeError(
            "this is not the state of an unstuck.StatefulDataLoader\n"
            "  help: pass what its state_dict() returned, or {} to start from the beginning"
        )
    version, data, own = state.get("version"), state.get("data"), state.get("own")
    if type(version) is int and version > VERSION:
        raise ResumeError(
            f"this state has the newer format {version}, and this unstuck reads up to {VERSION}\n"
            "  help: upgrade unstuck"
        )

    def put_back(value: Any) -> Any:
        if isinstance(value, dict):
            if value.keys() == {"own"} and type(value["own"]) is int:
                return Own(copy.deepcopy(own[value["own"]]))
            return {key: put_back(part) for key, part in value.items()}
        return [put_back(part) for part in value] if isinstance(value, list) else value

    try:
        is_whole = zlib.crc32(data) == state["checksum"] and isinstance(own, list)
        if version not in (1, VERSION) or not is_whole:
            raise ValueError("its checksum or version is wrong")
        content: dict[str, Any] = put_back(load_plain(data))
        if version == 1:
            from unstuck._loader.resume.format_1 import upgrade

            upgrade(content)
        found = {name: content["config"].get(name) for name in config}
    except Exception as error:
        raise ResumeError(
            f"this state is damaged: {error}\n  help: use another checkpoint"
        ) from None
    if differences := [
        f"{_NAMES[name]} was {found[name]} and is now {now}"
        for name, now in config.items()
        if found[name] != now and not (name in _MAY_NOT_MATTER and None in (found[name], now))
    ]:
        raise ResumeError(
            f"this state does not fit the loader: {'; '.join(differences)}\n"
            "  help: build the loader as it was. With seed_per_item=True, num_workers may change"
        )
    return content
