"""Reads the user's modules for the known libraries that they import before all else."""

from __future__ import annotations

import ast
import contextlib
import functools
import importlib.util
import sys
import warnings
from dataclasses import dataclass, field
from typing import Any

from unstuck._worker.libraries import Import, find_spec, is_users

_PLAIN_DECORATORS = {"staticmethod", "classmethod", "property", "dataclass", "abstractmethod"}
# Python calls these for statements that look harmless.
_HOOKS = {"__init_subclass__", "__class_getitem__", "__set_name__"}
_IMPORT_SETTINGS = "__path__", "__package__", "__lazy_modules__"
_CATCH_MISSING = {"ImportError", "ModuleNotFoundError", "Exception", "BaseException"}
_PLAIN = (ast.Constant, ast.Name, ast.Tuple, ast.List, ast.Set, ast.Dict, ast.UnaryOp, ast.BinOp)


class _Stop(Exception):
    """The next statement could affect an import, or could depend on one that comes later."""


class _Missing(_Stop):
    pass


@dataclass
class _Module:
    package: str
    path: list[str] | None = None
    # Each name maps to the library import that bound it, if any.
    names: dict[str, Import | None] = field(default_factory=dict)
    reads_annotations: bool = sys.version_info < (3, 14)


def leading_imports(stock: dict[str, Any], modules: list[str]) -> list[Import]:
    """The imports, in order, of a worker that loads the main script and then `modules`."""
    if getattr(sys, "get_lazy_imports", str)() == "all":
        return []
    reader = _Reader()
    # Whatever cannot be read is left to the workers, and so is all that comes after it.
    with contextlib.suppress(Exception):
        if name := stock.get("init_main_from_name"):
            package = name.rpartition(".")[0]
            if package:
                reader.load(package)
            reader.read(str(sys.modules["__main__"].__file__), _Module(package))
        elif file := stock.get("init_main_from_path"):
            reader.read(file, _Module(""))
        for name in modules:
            reader.load(name)
    return list(dict.fromkeys(reader.imports))


@functools.lru_cache(256)
def parse(source: bytes) -> list[ast.stmt]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The real import has shown these warnings already.
        return ast.parse(source).body


class _Reader:
    def __init__(self) -> None:
        self.imports: list[Import] = []
        self._modules: dict[str, _Module | None] = {}

    def read(self, file: str, module: _Module) -> None:
        with open(file, "rb") as source:
            statements = parse(source.read())
        self._run(statements, module)
        if "__getattr__" in module.names:
            raise _Stop

    def load(self, name: str) -> _Module | None:
        """Follow the import of a module of the user's. For a library, record it and return None."""
        if name in self._modules:
            return self._modules[name]
        above = name.rpartition(".")[0]
        parent = self.load(above) if above else None
        if name in self._modules:  # Its package has imported it.
            return self._modules[name]
        if parent or not above:
            if parent and parent.path is None:
                raise _Stop
            spec = find_spec(name, parent.path if parent else None)
            if spec is None:
                raise _Missing
            if is_users(spec):
                path = spec.submodule_search_locations
                module = self._modules[name] = _Module(spec.parent or "", path and list(path))
                if spec.has_location:
                    try:
                        self.read(str(spec.origin), module)
                    except _Missing:
                        del self._modules[name]
                        raise
                return module
        if not Import(name).may_be_shared:
            raise _Stop
        self._modules[name] = None
        self.imports.append(Import(name))
        return None

    def _run(self, statements: list[ast.stmt], module: _Module) -> None:
        for node in statements:
            match node:
                case ast.Import() | ast.ImportFrom() if getattr(node, "is_lazy", False):
                    raise _Stop
                case ast.Import():
                    for alias in node.names:
                        bound = alias.name if alias.asname else alias.name.partition(".")[0]
                        self.load(alias.name)
                        library = None if self.load(bound) else Import(bound)
                        module.names[alias.asname or bound] = library
                case ast.ImportFrom():
                    self._import_from(node, module)
                case ast.If() if _is_false_in_workers(node.test):
                    self._run(node.orelse, module)
                case ast.Try():
                    self._try(node, module)
                case ast.FunctionDef() | ast.AsyncFunctionDef() if node.name not in _HOOKS:
                    given = node.args
                    self._evaluate(module, *given.defaults, *given.kw_defaults)
                    hints = [a.annotation for a in ast.walk(given) if isinstance(a, ast.arg)]
                    self._annotate(module, *hints, node.returns)
                    _define(node, module)
                case ast.ClassDef() if not node.keywords:
                    self._evaluate(module, *node.bases, as_type=True)
                    inside = _Module(module.package, None, dict(module.names))
                    inside.reads_annotations = module.reads_annotations
                    self._run(node.body, inside)
                    _define(node, module)
                case ast.Assign():
                    self._assign(node.targets, node.value, module)
                case ast.AnnAssign():
                    self._annotate(module, node.annotation)
                    self._assign([node.target], node.value, module)
                case ast.Pass() | ast.Expr(ast.Constant()):
                    pass
                case _:
                    raise _Stop

    def _import_from(self, node: ast.ImportFrom, module: _Module) -> None:
        name = importlib.util.resolve_name("." * node.level + (node.module or ""), module.package)
        source = self.load(name)
        for alias in node.names:
            library = None
            if source is None:
                self.imports.append(library := Import(name, alias.name))
            elif alias.name == "*":
                if source.path and "__all__" in source.names:  # `__all__` may name submodules.
                    raise _Stop
                module.names |= source.names
                continue
            elif alias.name in source.names:
                library = source.names[alias.name]
            else:
                try:
                    self.load(f"{name}.{alias.name}")
                except _Missing:  # A star import may have bound the name.
                    raise _Stop from None
            module.names[alias.asname or alias.name] = library
            if (name, alias.name) == ("__future__", "annotations"):
                module.reads_annotations = False

    def _try(self, node: ast.Try, module: _Module) -> None:
        """Assume that libraries import: if one fails, the keeper stops there in any case."""
        try:
            self._run(node.body, module)
        except _Missing:
            if not node.handlers:
                raise _Stop from None
            first = node.handlers[0]
            caught = map(ast.unparse, ast.walk(first.type)) if first.type else ["BaseException"]
            if _CATCH_MISSING.isdisjoint(caught):
                raise _Stop from None
            self._run(first.body, module)
        else:
            self._run(node.orelse, module)
        self._run(node.finalbody, module)

    def _assign(self, targets: list[ast.expr], value: ast.expr | None, module: _Module) -> None:
        self._evaluate(module, value)
        for target in targets:
            if isinstance(target, ast.Tuple):
                self._assign(target.elts, None, module)
            elif isinstance(target, ast.Name) and target.id not in _IMPORT_SETTINGS:
                module.names[target.id] = None
            else:
                raise _Stop

    def _annotate(self, module: _Module, *nodes: ast.expr | None) -> None:
        if module.reads_annotations:
            self._evaluate(module, *nodes, as_type=True)

    def _evaluate(self, module: _Module, *nodes: ast.AST | None, as_type: bool = False) -> None:
        for node in filter(None, nodes):
            attributes: list[str] = []
            while isinstance(node, ast.Attribute):
                attributes.insert(0, node.attr)
                node = node.value
            if not (isinstance(node, _PLAIN) or (as_type and isinstance(node, ast.Subscript))):
                raise _Stop
            if attributes and isinstance(node, ast.Name) and (root := module.names.get(node.id)):
                self.imports.append(root._replace(attributes=tuple(attributes)))
            parts = [part for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr)]
            self._evaluate(module, *parts, as_type=as_type)


def _define(node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef, module: _Module) -> None:
    for decorator in map(ast.unparse, node.decorator_list):
        root = decorator.partition(".")[0]
        is_own = root in module.names and module.names[root] is None
        if is_own or decorator.rpartition(".")[2] not in _PLAIN_DECORATORS:
            raise _Stop
    module.names[node.name] = None


def _is_false_in_workers(test: ast.expr) -> bool:
    return ast.unparse(test) in (
        "__name__ == '__main__'",
        "'__main__' == __name__",
        "TYPE_CHECKING",
        "typing.TYPE_CHECKING",
    )
