"""Reads the source of a job's functions, and finds the statements around a line."""

from __future__ import annotations

import ast
import contextlib
import functools
import importlib.util
import inspect
import tokenize
import warnings

from unstuck._core.frames import Frame
from unstuck._diagnose.collect import paths, process_tree
from unstuck._diagnose.collect.notebooks import Cells
from unstuck._os.stacks import origin

LOOPS = (ast.For, ast.AsyncFor, ast.While)
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_LARGEST_IMPORT = 200  # lines
_LONGEST_LINE = 200
_LARGEST_FILE = 1 << 22


class Sources:
    """The files of one job, each as it was when it was first needed."""

    def __init__(self, pid: int) -> None:
        self._started = process_tree.started_at(pid)
        self._files: dict[str, tuple[list[str], bool]] = {}
        self.cells = Cells()
        self._parsed = functools.lru_cache(maxsize=256)(self._parse)

    def _file(self, pid: int, file: str) -> tuple[list[str], bool]:
        if file not in self._files:
            self._files[file] = self.cells.lines.get(file, []), False
            if file[:1] != "<" and (found := paths.examine(pid, file, _LARGEST_FILE)):
                with contextlib.suppress(SyntaxError, ValueError, LookupError):  # It is no text.
                    lines = importlib.util.decode_source(found.data).split("\n")
                    self._files[file] = lines, found.modified > self._started + 2
        return self._files[file]

    def line(self, pid: int, frame: Frame) -> str:
        lines = self._file(pid, frame.file)[0]
        return "".join(lines[frame.line - 1 : frame.line]).strip()[:_LONGEST_LINE]

    def may_differ(self, file: str) -> bool:
        """Whether the file was written after the job's start, which may be running an older one."""
        return self._files[file][1]

    def definition(self, pid: int, start: Frame) -> ast.AST | None:
        """The function or module that starts there, or None if its source is not to be had."""
        try:
            return self._parsed(start) if self._file(pid, start.file)[0] else None
        except SystemError:  # Python 3.11 may raise it if two threads parse at once.
            raise OSError("the source could not be parsed in this reading") from None

    def _parse(self, start: Frame) -> ast.AST | None:
        lines = self._files[start.file][0]
        if start.function.startswith("<") and start.function != "<module>":
            return ast.Pass()  # Lambdas and comprehensions have no statements.
        failures = SyntaxError, ValueError, RecursionError, tokenize.TokenError, IndexError
        with contextlib.suppress(*failures), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The job has had its own warnings about this file.
            if start.function == "<module>":
                # A library is only being imported, and the tree of a large one takes 30 MB.
                is_skipped = origin(start.file) != "user" and len(lines) > _LARGEST_IMPORT
                return ast.parse("" if is_skipped else "\n".join(lines))
            # A library's file may take a tenth of a second to parse, so take only this function.
            block = inspect.getblock([f"{line}\n" for line in lines[start.line - 1 :]])
            above = "if 1:" + "\n" * (start.line - 1) if block[0][0].isspace() else ""
            tree = ast.parse((above or "\n" * (start.line - 1)) + "".join(block))
            found = (n for n in ast.walk(tree) if isinstance(n, FUNCTIONS))
            return next((n for n in found if n.name == start.function), None)
        return None


@functools.lru_cache(maxsize=1024)
def around(node: ast.AST, line: int) -> tuple[ast.AST, ...]:
    """The statements of a function or module that hold the line, outermost first."""
    found: list[ast.AST] = []
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.match_case):  # It has no lines of its own.
            found += around(child, line)
        elif isinstance(child, ast.stmt | ast.ExceptHandler):
            # The `else` of a loop runs after it.
            last = child.body[-1] if isinstance(child, LOOPS) else child
            if child.lineno <= line <= (last.end_lineno or 0):
                is_a_scope = isinstance(child, (*FUNCTIONS, ast.ClassDef))
                found += (child, *(() if is_a_scope else around(child, line)))
    return tuple(found)
