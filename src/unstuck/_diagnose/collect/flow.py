"""Follows a value in a loop back to the variables and calls that it comes from.

Only structure is taken from the source. What a call does comes from the object that its name stands
for: the user's own function is read in turn, and any other is looked up in the table of known code.
"""

from __future__ import annotations

import ast
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import get_args

from unstuck._core.frames import Frame
from unstuck._diagnose import known
from unstuck._diagnose.collect.names import Callee, Names, Path, Ref
from unstuck._diagnose.collect.source import FUNCTIONS, LOOPS
from unstuck._diagnose.known import Role
from unstuck._os.stacks import origin

_ROLES: tuple[Role, ...] = get_args(known.CallRole)
_DEEPEST = 3
_MOST_FUNCTIONS = 24
_SCOPES = (*FUNCTIONS, ast.ClassDef, ast.Lambda)
_TRIES = (ast.Try, getattr(ast, "TryStar", ast.Try))
Definitions = Callable[[Frame], "ast.AST | None"]


@dataclass
class Flow:
    """Where a value comes from."""

    refs: set[Ref] = field(default_factory=set)
    answers: set[Ref] = field(default_factory=set)  # those that hold what an unknown call returned
    behind: set[Ref] = field(default_factory=set)  # what went into such a call
    # The roles of the calls on the way. "fetch" is an unknown call whose answer no variable holds.
    marks: set[str] = field(default_factory=set)
    calls: set[ast.AST] = field(default_factory=set)


Seen = dict[Path, Flow]  # Each variable is followed once.


def merged(flows: Iterable[Flow]) -> Flow:
    whole = Flow()
    for flow in flows:
        for name, part in vars(flow).items():
            getattr(whole, name).update(part)
    return whole


def path_of(node: ast.AST) -> Path:
    """("a", "b") for `a.b`, and () for any other kind of expression."""
    if isinstance(node, ast.Attribute) and (before := path_of(node.value)):
        return (*before, node.attr)
    return (node.id,) if isinstance(node, ast.Name) else ()


def targets(node: ast.AST) -> list[ast.AST]:
    if isinstance(node, ast.Tuple | ast.List):
        return [target for part in node.elts for target in targets(part)]
    return targets(node.value) if isinstance(node, ast.Starred) else [node]


def operands(test: ast.AST, operator: type = ast.boolop) -> list[ast.AST]:
    """The parts of `a and b and c`, or the test itself."""
    if isinstance(test, ast.BoolOp) and isinstance(test.op, operator):
        return [part for value in test.values for part in operands(value, operator)]
    return [test]


def step_of(statement: ast.AST) -> tuple[ast.AST | None, ast.AST]:
    """The operator and the operand of `x += 1` or of `x = x + 1`."""
    value = getattr(statement, "value", statement)
    if isinstance(statement, ast.AugAssign):
        return statement.op, value
    return getattr(value, "op", None), getattr(value, "right", value)


class Body:
    """The statements of a loop, or of a function that it calls."""

    def __init__(
        self,
        top: ast.AST,
        names: Names,
        definitions: Definitions,
        caller: Body | None = None,
        function: int = 0,
        arguments: dict[str, Ref | None] | None = None,
    ) -> None:
        self.top, self._names, self._definitions = top, names, definitions
        self._function, self._arguments = function, arguments or {}
        self._depth: int = caller._depth + 1 if caller else 0
        self.family: list[Body] = caller.family if caller else []  # the loop's, and all it calls
        self.family.append(self)
        self.parents: dict[ast.AST, ast.AST] = {}
        self._enter(top)
        self.assigned: dict[Path, list[ast.AST]] = defaultdict(list)  # with what, and on what terms
        self.updated: dict[Path, list[ast.AST]] = defaultdict(list)  # in place, by these statements
        self.passing: set[Path] = set()  # the variables of inner loops, and exceptions
        for node in self.parents:
            self._note(node)
        shared = (n for n in self.parents if isinstance(n, ast.Global | ast.Nonlocal))
        own = {path[0] for path in (*self.assigned, *self.updated, *self.passing) if not path[1:]}
        self._locals = own - {name for node in shared for name in node.names} if caller else set()
        self.callees = {n: self._callee(n) for n in self.parents if self._is_call(n)}

    def _enter(self, node: ast.AST) -> None:
        children: Iterable[ast.AST] = ast.iter_child_nodes(node)
        if node is self.top:
            test = [node.test] if isinstance(node, ast.While) else []
            children = [*test, *getattr(node, "body", ())]
        for child in children:
            self.parents[child] = node
            if not isinstance(child, _SCOPES):
                self._enter(child)

    def above(self, node: ast.AST) -> Iterator[tuple[ast.AST, ast.AST]]:
        """Each node that holds this one, with its child on the way."""
        while (parent := self.parents.get(node)) is not None:
            yield parent, node
            node = parent

    def conditions(self, node: ast.AST) -> list[ast.AST]:
        """The expressions that decide whether a statement is reached."""
        found: list[ast.AST] = []
        for parent, child in self.above(node):
            if isinstance(parent, ast.If | ast.While) and parent is not self.top:
                found += [parent.test] if child is not parent.test else []
            elif isinstance(parent, ast.Match):
                found.append(parent.subject)
            elif isinstance(parent, _TRIES) and isinstance(child, ast.ExceptHandler):
                found += (n for step in parent.body for n in ast.walk(step) if is_stored(n))
        return found

    def _note(self, node: ast.AST) -> None:
        value: ast.AST | None
        match node:
            case ast.Assign(targets=stored, value=value):
                names = [name for target in stored for name in targets(target)]
            case (
                ast.AnnAssign(target=target, value=value)
                | ast.NamedExpr(target=target, value=value)
            ):
                names = [target]
            case ast.withitem(optional_vars=ast.AST() as target, context_expr=value):
                names = targets(target)
            case ast.For() | ast.AsyncFor() | ast.comprehension():
                names, value = targets(node.target), node.iter
                self.passing.update(map(path_of, names))
            case ast.ExceptHandler(name=str(caught)):
                self.passing.add((caught,))
                return
            case ast.AugAssign(target=target):
                changed = target.value if isinstance(target, ast.Subscript) else target
                self.updated[path_of(changed)].append(node)
                self.updated.pop((), None)
                return
            case _:
                return
        for name in names if value else ():
            path = path_of(name)
            if isinstance(value, ast.BinOp) and path and path_of(value.left) == path:
                self.updated[path].append(node)
            elif path and value:
                # The parts of one answer go together, as in `state, reward, done = step()`.
                others = (other for other in names if other is not name)
                self.assigned[path] += [value, *others, *self.conditions(node)]

    def ref(self, path: Path) -> Ref | None:
        """None for a local variable of a function that is called, since that does not last."""
        if not path or path[0] in self._locals:
            return None
        if path[0] not in self._arguments:
            return Ref(self._function, path)
        given = self._arguments[path[0]]
        return given and Ref(given.function, given.path + path[1:])

    def is_module(self, ref: Ref) -> bool:
        return self._names.heap.type_name(self._names.find(ref)) == "module"

    def _is_call(self, node: ast.AST) -> bool:
        """A property is a call too."""
        if isinstance(node, ast.Attribute):
            ref = self.ref(path_of(node))
            return bool(ref and self._names.heap.type_name(self._names.find(ref)) == "property")
        return isinstance(node, ast.Call)

    def _callee(self, node: ast.AST) -> Role | Body | None:
        """None for a call of which nothing is known."""
        name = node.func if isinstance(node, ast.Call) else node
        if is_stored(name):  # It runs a property's setter.
            return None
        ref, callee = self.ref(path_of(name)), Callee()
        if ref:
            callee = self._names.callee(ref)
        elif isinstance(name, ast.Attribute):
            # In `Path(x).exists()` and `(folder / x).exists()`, the first name gives the class.
            made = getattr(name.value, "func", None) or getattr(name.value, "left", name)
            if start := self.ref(path_of(made)):
                callee = self._names.callee(Ref(start.function, (*start.path, name.attr)))
            is_used = not isinstance(self.parents[node], ast.Expr)
            is_plain = isinstance(name.value, ast.Constant | ast.JoinedStr) or (
                isinstance(name.value, ast.Call) and self._callee(name.value) in ("pure", "clock")
            )
            if is_used and is_plain and not callee.identities:
                return "pure"
        if row := known.find(callee.identities, *_ROLES):
            return row.role if row.role != "log" or self._is_to_a_log(node) else None
        if isinstance(name, ast.Attribute) and self._is_standard_stream(name.value):
            return "log"
        return self._inlined(node, callee) if callee.function else None

    def _is_to_a_log(self, call: ast.AST) -> bool:
        files = (word.value for word in getattr(call, "keywords", ()) if word.arg == "file")
        return all(map(self._is_standard_stream, files))

    def _is_standard_stream(self, node: ast.AST) -> bool:
        ref, heap = self.ref(path_of(node)), self._names.heap
        module = self._names.find(Ref(ref.function, ref.path[:1])) if ref and ref.path[1:] else 0
        return (
            bool(ref and ref.path[-1] != "stdin")
            and heap.text(heap.attribute(module, "__name__")) == "sys"
        )

    def _inlined(self, call: ast.AST, callee: Callee) -> Body | None:
        start = callee.identities[0]
        if origin(start.file) != "user" or self._depth >= _DEEPEST or self.family[_MOST_FUNCTIONS:]:
            return None
        if not isinstance(function := self._definitions(start), FUNCTIONS):
            return None
        name = call.func if isinstance(call, ast.Call) else call
        given = [getattr(name, "value", name)] * callee.is_bound + getattr(call, "args", [])
        parameters = [n.arg for n in (*function.args.posonlyargs, *function.args.args)]
        values = dict(zip(parameters, given, strict=False))
        values |= {word.arg: word.value for word in getattr(call, "keywords", ())}
        every = (n.arg for n in ast.walk(function.args) if isinstance(n, ast.arg))
        arguments = {n: self.ref(path_of(values[n])) if n in values else None for n in every}
        return Body(function, self._names, self._definitions, self, callee.function, arguments)

    def flow(self, node: ast.AST, seen: Seen | None = None) -> Flow:
        seen = {} if seen is None else seen
        if node in self.callees:
            return self._flow_of_call(node, seen)
        if path := path_of(node):
            return self.flow_of_variable(path, seen)
        return merged(self.flow(child, seen) for child in ast.iter_child_nodes(node))

    def flow_of_variable(self, path: Path, seen: Seen) -> Flow:
        prefixes = (path[:length] for length in range(1, len(path) + 1))
        whole = next((prefix for prefix in prefixes if prefix in self.assigned), path)
        own = set(filter(None, [self.ref(whole)]))
        # What goes into a sum or a list is not followed: `done += len(chunk)` has its own value.
        if whole in self.updated or whole not in self.assigned:
            return Flow(own)
        if whole in seen:
            return seen[whole]
        seen[whole], values = Flow(), self.assigned[whole]
        seen[whole] = flow = merged(self.flow(value, seen) for value in values)
        keeps = any(path_of(n) == whole for value in values for n in ast.walk(value))
        is_fresh = flow.marks & {"clock", "draw"} and not (keeps or flow.marks & {"fetch", "takes"})
        if is_fresh or whole in self.passing or not own:
            return flow
        if "fetch" in flow.marks or flow.answers:
            flow.marks.discard("fetch")
            flow.answers |= own
        flow.refs |= own
        return flow

    @functools.cached_property
    def returned(self) -> Flow:
        returns = (node for node in self.parents if isinstance(node, ast.Return))
        return merged(self.flow(part) for n in returns for part in (n, *self.conditions(n)))

    def _flow_of_call(self, call: ast.AST, seen: Seen) -> Flow:
        callee = self.callees[call]
        if callee in ("clock", "draw"):
            return Flow(marks={str(callee)})
        name = call.func if isinstance(call, ast.Call) else call
        words = [*getattr(call, "args", ()), *getattr(call, "keywords", ())]
        given = merged(self.flow(word, seen) for word in words if callee != "pause")
        owner = self.flow(name.value, seen) if isinstance(name, ast.Attribute) else Flow()
        if isinstance(callee, str):
            flow = merged([given, owner, Flow(marks={callee})])
            flow.calls |= {call} if callee != "pure" else set()
            return flow
        if callee:
            flow = merged([callee.returned])
        else:
            # A client that outlasts the turns may well count its requests.
            is_answer = owner.calls or "fetch" in owner.marks
            flow = merged([owner if is_answer else Flow(), Flow(marks={"fetch"})])
        flow.behind |= given.refs | given.behind
        flow.calls |= {call, *given.calls}
        return flow


def is_stored(node: ast.AST) -> bool:
    return isinstance(getattr(node, "ctx", None), ast.Store)


def is_exit(body: Body, node: ast.AST) -> bool:
    if isinstance(node, ast.Break):
        return (
            next(parent for parent, _ in body.above(node) if isinstance(parent, LOOPS)) is body.top
        )
    if isinstance(node, ast.Raise):  # The loop's own `except` may take it.
        return not any(
            isinstance(p, _TRIES) and p.handlers and c in p.body for p, c in body.above(node)
        )
    return isinstance(node, ast.Return)
