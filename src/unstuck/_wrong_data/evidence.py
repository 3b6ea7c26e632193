"""What a worker tells its parent that it has seen."""

from __future__ import annotations

from typing import NamedTuple, Protocol

from unstuck._core.frames import Frame
from unstuck._core.paths import without_keys
from unstuck._os.stacks import with_its_file


def where_fact(where: Frame | None) -> dict[str, object] | None:
    return vars(with_its_file(where)) if where else None


class Drew(NamedTuple):
    """A generator has moved. Its states are checksums."""

    path: str
    type_name: str  # This is empty for a library's global generator.
    where: Frame | None
    start: int
    states: tuple[int, ...]
    went_on: bool  # whether it is proven to have gone on from `start`, and not been seeded anew
    may_be_seeded: bool  # whether anything suggests that it was

    def facts(self) -> dict[str, object]:
        return {"path": without_keys(self.path), "where": where_fact(self.where)}


class Shared(NamedTuple):
    """A file or connection that was opened before the fork has been used."""

    kind: str  # "shared_offset" or "shared_connection"
    path: str
    target: str  # the file's name, or the address of the connection's other end
    descriptor: int
    where: Frame | None

    def facts(self) -> dict[str, object]:
        target = "file" if self.kind == "shared_offset" else "address"
        return {
            "path": without_keys(self.path),
            target: self.target,
            "where": where_fact(self.where),
        }


class Streamed(NamedTuple):
    """One of the first batches of a loader's stream."""

    may_shard: bool  # whether its code could know which worker it runs in
    digests: list[int] | None  # one for each part, or None at the stream's end
    path: str = ""


Evidence = Drew | Shared
Sighting = Evidence | Streamed  # A later one of the same batch and path replaces an earlier one.


class Watch(Protocol):
    is_done: bool

    def look(self) -> Evidence | None:
        """Called after an item."""
