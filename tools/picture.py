"""Draws docs/why.svg, the README's picture, from a real run of examples/demo.py in a terminal."""

import os
import pty
import sys
from pathlib import Path

from rich.console import CONSOLE_SVG_FORMAT, Console
from rich.text import Text

ROOT = Path(__file__).parents[1]
WIDTH = 92


def in_a_terminal(*command):
    printed = bytearray()

    def read(descriptor):
        printed.extend(data := os.read(descriptor, 4096))
        return data

    os.environ.update(COLUMNS=str(WIDTH), TERM="xterm", NO_COLOR="")
    if pty.spawn(command, read):
        raise SystemExit("the demo has failed")
    return printed.decode().replace("\r\n", "\n").rstrip()


def main():
    text = Text.from_ansi(in_a_terminal(sys.executable, ROOT / "examples" / "demo.py"))
    text.highlight_regex(r"(?m)^\$ .*", "bold")
    with open(os.devnull, "w") as nowhere:
        console = Console(record=True, width=WIDTH, file=nowhere)
        console.print(text)
    # The picture must not fetch a font from the web.
    head, _, rest = CONSOLE_SVG_FORMAT.partition("@font-face")
    layout = head + rest[rest.index(".{unique_id}-matrix") :]
    picture = console.export_svg(title="", code_format=layout, unique_id="why")
    (ROOT / "docs" / "why.svg").write_text(picture, encoding="utf-8")


if __name__ == "__main__":
    main()
