"""What the source says about the work around a line: the loops, and what precedes and follows."""

from __future__ import annotations

import ast
import io
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import cast

from unstuck._diagnose import known
from unstuck._diagnose.collect import source
from unstuck._diagnose.collect.flow import Body, Definitions, path_of, targets
from unstuck._diagnose.collect.names import Names
from unstuck._os.stacks import origin

_COMPREHENSIONS = ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp
_EXITS = ("sys", "exit"), ("os", "_exit"), ("exit",), ("quit",)
_MOST_MENTIONS = 24
_REPEATS = *source.LOOPS, *_COMPREHENSIONS
# An object that is yet to be made has no class, so only a method's name can tell what it does.
_QUICK_METHODS = {name for kind in (str, list, dict, set, io.TextIOWrapper) for name in dir(kind)}
_LONG_METHODS = {name for r in known.TABLE if r.role == "long" for name in r.functions.split()}
_LONG_METHODS -= _QUICK_METHODS
Loop = ast.For | ast.AsyncFor | ast.While


@dataclass(eq=False)
class Stretch:
    """The statements of one turn, or of a function, around the one that is being run."""

    before: list[ast.stmt] = field(default_factory=list)
    after: list[ast.stmt] = field(default_factory=list)  # the nearest first
    is_guarded: bool = False  # An `if` stands over it.
    inside: ast.AST | None = None  # a loop, or in the last stretch a plain statement


def stretches(definition: ast.AST, line: int) -> list[Stretch]:
    """One for each loop around the line, outermost first, and one more."""
    found, parent = [Stretch()], definition
    for node in source.around(definition, line):
        for block in (getattr(parent, name, []) for name in ("body", "orelse", "finalbody")):
            if node in block:
                found[-1].before += block[: block.index(node)]
                returns = any(isinstance(s, ast.Return) for s in block[block.index(node) :])
                found[-1].after[: None if returns else 0] = block[block.index(node) + 1 :]
        found[-1].is_guarded |= isinstance(parent, ast.If)
        found[-1].inside = parent = node
        found += [Stretch()] if isinstance(node, source.LOOPS) else []
    return found


def name_of_a_step(loop: ast.AST) -> str:
    """A loop's variable, for the answer's words alone."""
    names = [path_of(name)[-1:] for name in targets(getattr(loop, "target", loop))]
    words = (name[0].strip("_") for name in names if name)
    good = (word for word in words if len(word) > 2 and word not in ("idx", "index"))
    return next(good, "item").removesuffix("_idx").removesuffix("_index")


class Work:
    """Finds the statements that may take long: loops that call something, and known long calls."""

    def __init__(self, names: Names, definitions: Definitions) -> None:
        self._names, self._definitions = names, definitions

    def within(self, statements: list[ast.stmt]) -> Iterator[ast.stmt]:
        for statement in statements:
            if any(isinstance(node, ast.Call) for node in _run_by(statement)):
                body = Body(ast.Module([statement], []), self._names, self._definitions)
                if self._takes_long(body):
                    yield statement

    def around_a_call(self, statement: ast.stmt, function: str) -> Stretch:
        """The statement's other calls, as statements around its first call of that function."""
        calls = [node for node in _expressions(statement) if isinstance(node, ast.Call)]
        calls.sort(key=lambda call: (call.end_lineno or 0, call.end_col_offset or 0))
        # Each stands alone, as if its arguments were ready and its result were stored.
        bare = [
            ast.Assign([], ast.Call(_last_name(c.func), [], []), lineno=c.lineno) for c in calls
        ]
        long = [each for each in self.within(list(bare)) if isinstance(each, ast.Assign)]
        called = (cast(ast.Call, each.value).func for each in long)
        names = [getattr(name, "attr", None) or getattr(name, "id", "") for name in called]
        at = names.index(function) if function in names else 0
        return Stretch(list(long[:at]), list(long[at + 1 :]))

    def _takes_long(self, body: Body, is_repeated: bool = False) -> bool:
        for call, callee in body.callees.items():
            # A comprehension's own call is most often a conversion, unless it is the user's.
            kinds = _REPEATS if isinstance(callee, Body) else source.LOOPS
            holders = (p for p, part in body.above(call) if part is not getattr(p, "iter", None))
            repeats = is_repeated or any(isinstance(holder, kinds) for holder in holders)
            if isinstance(callee, Body) and _is_only_made(body, call, callee):
                continue
            if isinstance(callee, Body):
                is_long = self._takes_long(callee, repeats) or (repeats and _computes(callee))
            else:
                is_long = callee in ("pause", "takes") or (
                    callee is None and self._is_long(body, call, repeats)
                )
            if is_long:
                return True
        return False

    def _is_long(self, body: Body, call: ast.AST, repeats: bool) -> bool:
        function = getattr(call, "func", call)
        ref = body.ref(path_of(function))
        identities = self._names.callee(ref).identities if ref else ()
        if ref is None or not identities:
            method = getattr(function, "attr", "")
            return method in _LONG_METHODS or (repeats and method not in _QUICK_METHODS)
        heap, value = self._names.heap, self._names.find(ref)
        for _ in range(4):  # A decorator such as `torch.no_grad()` hides the user's function.
            if heap.type_name(value := heap.attribute(value, "__wrapped__")) == "function":
                identities = (*identities, heap.definition(heap.function(value)[0]))
        file = identities[-1].file
        if known.find(identities, "long") or (file[0] != "<" and origin(file) == "user"):
            return True
        is_plain = file in ("<builtins>", "<_io.TextIOWrapper>") or origin(file) == "stdlib"
        return (repeats and not is_plain) or self._has_a_loop(self._names.find(ref))

    def _has_a_loop(self, kind: int) -> bool:
        """Whether it is a class of the user's with a loop in some method."""
        heap = self._names.heap
        tables = heap.namespaces(kind) if kind and heap.is_class(kind) else ()
        methods = (v for table in tables for v in table.values() if heap.type_name(v) == "function")
        starts = (heap.definition(heap.function(method)[0]) for method in methods)
        sources = filter(None, (self._definitions(s) for s in starts if known.is_users(s)))
        return any(isinstance(n, source.LOOPS) for each in sources for n in ast.walk(each))


def _last_name(function: ast.expr) -> ast.expr:
    """What is called, without the calls that it comes from."""
    unknown = ast.Attribute(ast.Name("?"), getattr(function, "attr", "?"))
    return function if path_of(function) else unknown


def _is_only_made(body: Body, call: ast.AST, function: Body) -> bool:
    """A generator that is stored does its work later, in the loop that draws from it."""
    is_stored = isinstance(body.parents[call], ast.Assign)
    return is_stored and any(isinstance(n, ast.Yield | ast.YieldFrom) for n in function.parents)


def _computes(function: Body) -> bool:
    return any(isinstance(node, _REPEATS) for node in function.parents)


def _run_by(statement: ast.stmt) -> Iterator[ast.AST]:
    is_a_definition = isinstance(statement, (*source.FUNCTIONS, ast.ClassDef))
    return iter(()) if is_a_definition else ast.walk(statement)


def yields(statements: list[ast.stmt]) -> Iterator[ast.stmt]:
    kinds = ast.Yield | ast.YieldFrom
    return (s for s in statements if any(isinstance(node, kinds) for node in _run_by(s)))


def is_called_in(loop: ast.AST, statement: ast.stmt) -> bool:
    """Whether the statement only makes once more a call that each turn makes."""
    calls = {ast.dump(node.func) for node in ast.walk(loop) if isinstance(node, ast.Call)}
    value = getattr(statement, "value", None)
    return isinstance(value, ast.Call) and ast.dump(value.func) in calls


def _expressions(statement: ast.AST | None) -> Iterator[ast.AST]:
    """Those of a plain statement, or of the head of a compound one."""
    parts = ast.iter_child_nodes(statement or ast.Pass())
    heads = (part for part in parts if not isinstance(part, ast.stmt | ast.ExceptHandler))
    return (node for head in heads for node in ast.walk(head))


def calls_next(statement: ast.AST | None) -> bool:
    return any(path_of(node) == ("next",) for node in _expressions(statement))


def has_two_calls(statement: ast.AST) -> bool:
    return sum(isinstance(node, ast.Call) for node in _expressions(statement)) > 1


def hands_over(statement: ast.AST | None, function: str) -> bool:
    """Whether it passes the function to a call, as in `min(options, key=train)`."""
    calls = [node for node in _expressions(statement) if isinstance(node, ast.Call)]
    given = (
        getattr(w, "value", w) if isinstance(w, ast.keyword) else w
        for c in calls
        for w in (*c.args, *c.keywords)
    )
    return any(
        path_of(word)[-1:] == (function,)
        or (isinstance(word, ast.Lambda) and function == "<lambda>")
        for word in given
    )


def may_leave(node: ast.AST) -> bool:
    """A `break`, a `return`, or an exit that is no failure."""
    if isinstance(node, ast.Call) and path_of(node.func) in _EXITS:
        return not any(getattr(code, "value", True) for code in node.args)
    return isinstance(node, ast.Break | ast.Return)


def caught_around(definition: ast.AST, loop: Loop) -> set[str]:
    """The names of the exceptions that end the loop, and not the job."""
    tries = (n for n in source.around(definition, loop.lineno) if isinstance(n, ast.Try))
    kinds = (h.type for node in tries for h in node.handlers if h.type and h.lineno > loop.lineno)
    return {path[-1] for kind in kinds for name in targets(kind) if (path := path_of(name))}


def inlined_loops(statement: ast.AST | None) -> int:
    """Those of its comprehensions, which from Python 3.12 have no frames of their own."""
    inlined = (n for n in _expressions(statement) if not isinstance(n, ast.GeneratorExp))
    return sum(len(getattr(node, "generators", ())) for node in inlined)


def calls_an_item(statement: ast.AST | None, loop: ast.AST | None) -> bool:
    """Whether it calls a method of a loop's item, as `future.result()` does."""
    nodes = list(_expressions(statement))
    loops = [n for n in (loop, *nodes) if isinstance(n, ast.For | ast.comprehension)]
    items = {path_of(name) for each in loops for name in targets(each.target)} - {()}
    return any(path_of(n.func)[:-1] in items for n in nodes if isinstance(n, ast.Call))


def lasting_names(loop: Loop) -> list[ast.AST]:
    """The variables and attributes that a loop uses, and that no turn makes anew or resets."""
    nodes = [n for part in (getattr(loop, "test", ast.Pass()), *loop.body) for n in ast.walk(part)]
    paths = [(path_of(node), node) for node in nodes if path_of(node)]
    stored = {path for path, node in paths if isinstance(getattr(node, "ctx", None), ast.Store)}
    stored |= {path[:-1] for path, _ in paths if path[-1] in ("reset", "seek")}
    lasting = {p: n for p, n in paths if not any(p[:i] in stored for i in range(1, len(p) + 1))}
    return list(lasting.values())[-_MOST_MENTIONS:]
