"""The warnings that loaders and pools have in common. `stock` names what does the same."""

from __future__ import annotations

from unstuck._core.frames import Frame
from unstuck._os.stacks import with_its_file
from unstuck._report.text import place
from unstuck._wrong_data.evidence import Drew, Shared


def line(where: Frame | None) -> str:
    return place(with_its_file(where)) if where else ""


def generator(drew: Drew, user: str) -> str:
    if drew.type_name:
        return f"{drew.path}, a {drew.type_name} used by {user},"
    return f"{drew.path}'s global generator, used by {user},"


def shared(used: Shared, user: str, stock: str, set_up: str) -> list[str]:
    opening = f"help: open it in {set_up} or at first use in the worker"
    if used.kind == "shared_offset":
        return [
            f"{used.path} ({used.target}), used by {user}, was opened before the fork, so all"
            f" workers share one file offset and can read each other's data (as with {stock})",
            line(used.where),
            f"{opening}, or read with os.pread",
        ]
    return [
        f"{used.path}, a connection to {used.target} used by {user}, was opened before the fork, so"
        f" all workers talk through it and can get each other's answers (as with {stock})",
        line(used.where),
        opening,
    ]


def same_draws_in_pool(drew: Drew, function: str) -> list[str]:
    return [
        f"{generator(drew, function)} draws the same random numbers in every worker, so tasks"
        " repeat each other (as with Python's own pools)",
        line(drew.where),
        "help: give each task a seed of its own, and draw from numpy.random.default_rng(seed)",
    ]
