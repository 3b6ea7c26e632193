"""Reads the cells of an IPython shell or kernel, whose source is in its memory and in no file."""

from __future__ import annotations

import re
import zlib
from dataclasses import replace

from unstuck._core.frames import Frame
from unstuck._diagnose import known
from unstuck._diagnose.collect.cpython import LiveFrame
from unstuck._diagnose.collect.objects import Objects
from unstuck._report.text import cell_number

_MOST = 1 << 16
_TIMED = "<timed exec>", "<timed eval>"


class Cells:
    """Those of one job. Its forked workers run them too."""

    def __init__(self) -> None:
        self.names: dict[str, str] = {}  # ours, by the file's name that the code has
        self.lines: dict[str, list[str]] = {}  # by our name
        self._known: set[tuple[int, int]] = set()
        self._linecaches: dict[int, int] = {}  # the module that each shell keeps its cells in

    def learn(self, heap: Objects, frames: list[LiveFrame]) -> bool:
        """Reads the new cells, if this thread runs a shell. Returns whether there were any."""
        frame = next((f for f in frames if known.plays(f.place, "kernel", "cell")), None)
        if frame is None:
            return False
        shell = heap.variables(frame).get("self", 0)
        if known.plays(frame.place, "kernel"):
            shell = heap.by_name(heap.attribute(shell, "_trait_values")).get("shell", 0)
        numbers = heap.attribute(shell, "compile", "_filename_map")
        if shell not in self._linecaches:
            modules = heap.attribute(heap.globals(frame).get("sys", 0), "modules")
            self._linecaches[shell] = heap.by_name(modules).get("linecache", 0)
        linecache = self._linecaches[shell]
        # IPython 7, which Colab has, keeps the cells but not their numbers.
        cells = heap.entries(numbers or heap.attribute(linecache, "_ipython_cache"), _MOST)
        if not (new := [pair for pair in cells if pair not in self._known]):
            return False
        cache = heap.entries(heap.attribute(linecache, "cache"), _MOST)
        entries = {heap.text(file): entry for file, entry in cache}
        for key, number in new:
            file = heap.text(key)
            texts = heap.items(entries.get(file, 0))[2:3]
            lines = [heap.text(line).rstrip("\n") for text in texts for line in heap.items(text)]
            in_name = "".join(re.findall(r"^<ipython-input-(\d+)-", file))
            self.names[file] = self._add(heap.integer(number) or in_name, lines)
        self._known.update(new)
        return True

    def _add(self, number: int | str, lines: list[str]) -> str:
        """Cells that are not kept in the history share a number, and so do those of two kernels."""
        name = f"<Cell In[{number or '?'}] {zlib.crc32(ascii(lines).encode()):08x}>"
        self.lines[name] = lines
        return name

    def as_a_script(self, heap: Objects, frames: list[LiveFrame]) -> list[LiveFrame]:
        """The frames of a cell without the shell's around them."""
        if any(known.plays(frame.place, "thread wrapper") for frame in frames[2:3]):
            frames = frames[:2] + frames[3:]
        if not known.find((frame.place for frame in frames), "blocking cell"):
            return frames
        frames = inside_the_cell(frames)
        timer = next((f for f in frames if known.plays(f.place, "timed cell")), None)
        if timer is None:
            return frames
        # `%%time` compiles the rest of its cell anew, under one name for all such cells.
        variables = heap.variables(timer)
        above = 1 if heap.text(variables.get("cell", 0)) else frames[0].place.line - 1
        lines = [""] * above + heap.text(variables.get("expr", 0)).split("\n")
        file = self._add(cell_number(frames[0].place.file), lines)
        return [
            replace(f, place=Frame(file, f.place.line + above, f.place.function))
            if f.place.file in _TIMED and f.place.function.startswith("<")
            else f
            for f in frames
        ]


def inside_the_cell(frames: list[LiveFrame]) -> list[LiveFrame]:
    start = next((i + 1 for i, frame in enumerate(frames) if known.plays(frame.place, "cell")), 0)
    return frames[start:] or frames
