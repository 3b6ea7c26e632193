"""Turns a snapshot, or any part of one, into JSON and back. Loading runs no code."""

from __future__ import annotations

import functools
import json
import math
import types
import typing
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, fields, is_dataclass
from typing import Any, Literal, TypeVar, cast

from unstuck._diagnose.snapshot import Snapshot

VERSION = 1
T = TypeVar("T")


class Damaged(ValueError):
    """The data is not of the type that was asked for."""


class UnknownField(Damaged):
    """A later release may have written it."""


def dumps(snapshot: Snapshot) -> str:
    return json.dumps({"version": VERSION, **set_fields(snapshot)}, default=set_fields)


def loads(text: str) -> Snapshot:
    data = json.loads(text)
    if not isinstance(data, dict) or data.get("version") != VERSION:
        raise ValueError(f"this is no snapshot of version {VERSION}")
    return build(Snapshot, data)


def set_fields(part: Any) -> dict[str, Any]:
    """Those that do not have their default."""
    return {f.name: value for f in fields(part) if (value := getattr(part, f.name)) != f.default}


def build(kind: type[T], data: Any, where: str = "") -> T:
    """The inverse of `dataclasses.asdict`. Unknown keys are an error only if `where` names it."""
    return cast(T, _part(kind, data, where))


@functools.cache
def _form(kind: Any) -> tuple[Any, Any]:
    """A generic type's container and parameters, or a dataclass's fields and their types."""
    if isinstance(kind, type) and is_dataclass(kind):
        return fields(kind), typing.get_type_hints(kind)
    return typing.get_origin(kind), typing.get_args(kind)


def _part(kind: Any, data: Any, where: str) -> Any:
    container, parts = _form(kind)
    if container in (types.UnionType, typing.Union):
        return None if data is None and type(None) in parts else _part(parts[0], data, where)
    if isinstance(parts, dict) and isinstance(data, dict):
        for name in data.keys() - parts.keys() if where else ():
            raise UnknownField(f"{where}.{name[:40]} is unknown")
        for field in container:
            if field.name not in data and field.default is field.default_factory is MISSING:
                raise Damaged(f"{where}.{field.name} is missing")
        given = (name for name in parts if name in data)
        return kind(**{n: _part(parts[n], data[n], where and f"{where}.{n}") for n in given})
    if container is Mapping and isinstance(data, dict):
        return {key: _part(parts[1], value, where) for key, value in data.items()}
    if container in (Sequence, tuple) and isinstance(data, list):
        if container is Sequence or parts[-1] is ...:
            return tuple(_part(parts[0], x, where and f"{where}[{i}]") for i, x in enumerate(data))
        if len(data) == len(parts):
            return tuple(_part(*pair, where) for pair in zip(parts, data, strict=True))
    if container is Literal and isinstance(data, str):
        if where and data not in parts:
            raise UnknownField(f"the value of {where} is unknown")
    elif not _is_a(kind, data):
        raise Damaged(f"{where} has a value of the wrong kind")
    return data


def _is_a(kind: Any, data: Any) -> bool:
    if kind is float and type(data) is float:
        return not math.isnan(data)
    if kind in (int, float) and isinstance(data, int):
        return abs(data) < 1e300
    return type(data) is kind
