"""Reads the cases' labels, and the environments that they name."""

from dataclasses import dataclass
from pathlib import Path

import tomllib

HERE = Path(__file__).resolve().parent
ENVIRONMENTS = tomllib.loads((HERE / "environments.toml").read_text())


@dataclass(frozen=True)
class Case:
    """One table of labels.toml, which says what the fields mean."""

    name: str
    kind: str
    report: str
    bug: str
    cause: str
    lines: list[str]
    facts: list[str]
    control: str | None = None
    ranks: int = 0
    server: bool = False

    @property
    def program(self):
        return HERE / "cases" / f"{self.name}.py"

    def line_numbers(self):
        source = [line.strip() for line in self.program.read_text().splitlines()]
        for line in self.lines:
            if source.count(line) != 1:
                raise ValueError(f"{self.program.name} must have this line just once: {line}")
        return [source.index(line) + 1 for line in self.lines]


def cases():
    tables = tomllib.loads((HERE / "labels.toml").read_text())
    return [Case(name, **table) for name, table in tables.items()]
