"""Lists what one module imports, and the folders that it adds to `sys.path`."""

from __future__ import annotations

import ast
import posixpath
from collections.abc import Iterable, Iterator

from .parsing import Module, dotted_name

_PATH_FUNCTIONS = {
    *("str", "abspath", "realpath", "normpath", "fspath", "resolve", "absolute", "as_posix"),
    *("join", "joinpath", "Path", "getcwd", "cwd"),
}
"""The functions that give their arguments joined as a path, or the working directory if they have none."""
_ADDS = {"sys.path.append", "sys.path.insert", "sys.path.extend"}
_MAX_PATH_LENGTH = 1000

_Paths = dict[str, str | None]
"""The path that each variable holds, or None if that is unknown."""


def statements(
    body: Iterable[ast.AST], is_main: bool, is_certain: bool = True
) -> Iterator[tuple[ast.AST, bool]]:
    """Yield every statement, and whether it surely runs when its module is imported."""
    for node in body:
        yield node, is_certain
        for field in ("body", "handlers", "cases", "orelse", "finalbody"):
            if block := getattr(node, field, None):
                is_sure = is_certain and field == "body" and _always_runs_its_body(node, is_main)
                yield from statements(block, is_main, is_sure)


def _always_runs_its_body(node: ast.AST, is_main: bool) -> bool:
    match node:
        case ast.If(ast.Compare(ast.Name("__name__"), [ast.Eq()], [ast.Constant("__main__")])):
            return is_main
        case ast.With(items):
            return not any("suppress" in dotted_name(item.context_expr) for item in items)
    return isinstance(node, ast.ClassDef)


def added_folders(module: Module) -> Iterator[str | None]:
    """Yield each folder that the module adds to `sys.path`, or None for one that cannot be worked out.

    A folder is a path from the Space's folder, which is the app's working directory.
    """
    if "sys.path" not in module.source:
        return
    paths: _Paths = {"__file__": module.file}
    for node, _ in statements(module.tree.body, is_main=False):
        match node:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                path = _path(value, paths)
                paths[name] = path if len(path or "") < _MAX_PATH_LENGTH else None
            case ast.Expr(ast.Call(args=[*_, added]) as call) if dotted_name(call) in _ADDS:
                yield from (_path(item, paths) for item in getattr(added, "elts", [added]))
            case ast.Assign([target]) | ast.AugAssign(target) if "sys.path" in dotted_name(target):
                yield None


def _path(node: ast.expr, paths: _Paths) -> str | None:
    """Return the path that an expression of `os.path`, `pathlib` and strings computes."""
    match node:
        case ast.Constant(str(text)):
            return text
        case ast.Name(name):
            return paths.get(name)
        case ast.FormattedValue(value):
            return _path(value, paths)
        case ast.JoinedStr(values):
            return _join(values, paths, "")
        case ast.BinOp(left, ast.Add() | ast.Div() as operator, right):
            return _join([left, right], paths, "/" if isinstance(operator, ast.Div) else "")
        case ast.Attribute(value, "parent") | ast.Call(
            ast.Attribute(_, "dirname") | ast.Name("dirname"), [value]
        ):
            return _parent(value, paths, 1)
        case ast.Subscript(ast.Attribute(value, "parents"), ast.Constant(int(index))) if index < 10:
            return _parent(value, paths, index + 1)
        case ast.Call(ast.Attribute(value, "resolve" | "absolute" | "as_posix" | "joinpath"), args):
            return _join([value, *args], paths)
        case ast.Call(ast.Attribute(_, name) | ast.Name(name), args) if name in _PATH_FUNCTIONS:
            return _join(args, paths) if args else "."
    return None


def _join(parts: Iterable[ast.expr], paths: _Paths, separator: str = "/") -> str | None:
    values = [_path(part, paths) for part in parts]
    joined = separator.join(filter(None, values))
    return None if None in values or len(joined) >= _MAX_PATH_LENGTH else joined


def _parent(node: ast.expr, paths: _Paths, levels: int) -> str | None:
    path = _path(node, paths)
    return None if path is None else posixpath.normpath(path + "/.." * levels)
