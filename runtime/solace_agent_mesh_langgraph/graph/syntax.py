"""Parses the source of a graph's functions."""

import ast
import threading
from collections.abc import Iterator

_LOGGING = ("print", "debug", "info", "warning", "error")
_parsing = threading.Lock()  # on Python 3.11, two threads that parse at once can both fail


def parse(source: str) -> ast.Module:
    """Empty if it is no valid Python, like a lambda cut out of its line, or a file in mid-edit."""
    try:
        with _parsing:
            return ast.parse(source)
    except SyntaxError:
        return ast.Module([], [])


def parents_in(tree: ast.AST) -> dict[ast.AST, ast.AST]:
    """Each node below the tree's root, with the node that holds it."""
    return {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}


def around(node: ast.AST, parents: dict[ast.AST, ast.AST]) -> Iterator[ast.AST]:
    """The nodes that hold it, from the inside out."""
    while node in parents:
        yield (node := parents[node])


def is_logging(statement: ast.AST) -> bool:
    return isinstance(statement, ast.Expr) and name_of(statement.value) in _LOGGING


def name_of(node: ast.AST | None) -> str:
    """The last word of `a`, `"a"`, `a.b`, `a["b"]` or `a.b()`."""
    match node:
        case ast.Call(inner) | ast.Subscript(_, inner):
            return name_of(inner)
        case ast.Name(name) | ast.Attribute(_, name) | ast.Constant(str(name)):
            return name
    return ""
