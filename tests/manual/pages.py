"""Finds the samples of the README and the manual, and compares what they show with real output.

A `console` block is a command and what it prints. A last line `^C` says that it never ends. A `sh`,
`python` or `ipython` block is code, and a `text` block straight after it is what that prints.
Before a `console` block, the comment `<!-- fails -->` says that its exit code is not 0, and
`<!-- timings -->` that only the words before each line's first colon are stable.
"""

import re
from dataclasses import dataclass, field
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MEASURED = ("benchmarks.md", "score.md")  # Their commands take hours, and write those pages.
# Lines of `sh` blocks that a test cannot run, and the script that does.
RUN_ELSEWHERE = {
    "python3 -m venv .venv && . .venv/bin/activate && pip install -q .": "tools/check-package",
    "tools/venv pytest -n 3": ".ci/run",
}
_VARIES = re.compile(
    r"\d\d:\d\d:\d\d"
    r"|[\d.]+(?: to [\d.]+)?(?: (?:ms|s|min|h)\b|%)"
    r'|(?:(?<=process )|(?<=Pool worker )|(?<=pid )|(?<="pid": )|(?<=why ))\d+'
    r"|(?<=\()[\w.-]+(?=, pid )"
)


@dataclass(frozen=True)
class Sample:
    language: str
    code: str
    shown: tuple[str, ...] = ()
    never_ends: bool = False
    note: str = ""
    place: str = field(default="", compare=False)


def samples_in(text, name=""):
    """Raises ValueError for a block that no test would run."""
    found, tokens = [], MarkdownIt().parse(text)
    for before, token, after in zip([None, *tokens], tokens, [*tokens[1:], None], strict=False):
        if token.type not in ("fence", "code_block") or token.info == "diagram":
            continue
        place, lines = f"{name}:{token.map[0] + 1}", token.content.splitlines()
        if token.info == "text" and before and before.info in ("sh", "python", "ipython"):
            continue
        if token.info == "console" and lines[0].startswith("$ ") and lines[1:]:
            note = before.content.strip("<!-> \n") if before and before.type == "html_block" else ""
            shown = tuple(line for line in lines[1:] if line != "^C")
            found.append(Sample("sh", lines[0][2:], shown, lines[-1] == "^C", note, place))
        elif token.info in ("sh", "python", "ipython"):
            shown = after.content.splitlines() if after and after.info == "text" else ()
            if code := "\n".join(line for line in lines if line not in RUN_ELSEWHERE):
                found.append(Sample(token.info, code, tuple(shown), place=place))
        else:
            raise ValueError(f"no test would run the block at {place}: see {__file__}")
    return found


def samples():
    """Each one once, though the README repeats some."""
    pages = [page for page in PAGES if page.name not in MEASURED]
    found = (samples_in(page.read_text("utf-8"), page.stem) for page in pages)
    return list(dict.fromkeys(sample for of_a_page in found for sample in of_a_page))


def stable(text):
    """Without the times, shares, pids and host names."""
    return _VARIES.sub("#", text)


def first_missing(sample, printed):
    """The first shown line that was not printed in its turn, or None. `...` stands for anything."""
    lines = iter(stable(printed).splitlines())
    for shown in sample.shown:
        wanted = stable(shown)
        if wanted.strip() in ("", "..."):
            continue
        if sample.note == "timings":
            if wanted.lstrip().startswith("#"):  # A line whose share is small is left out.
                continue
            wanted = wanted.partition(":")[0] + ":..."
        pattern = re.compile(".*".join(map(re.escape, wanted.split("..."))))
        if not any(pattern.fullmatch(line.rstrip()) for line in lines):
            return shown
    return None
