"""Finds out from a node's source how it reads the result of its `interrupt()`.

The answer is followed through variables, and out of a helper that returns it. A use that is not
recognised, like a node with no source, counts as one that may do anything.
"""

import ast
import linecache
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache
from itertools import islice
from types import FrameType
from typing import Any

from ...jsontext import json_or_text
from ..syntax import name_of, parents_in, parse
from .consent import BareNo, begins_with_no, consent, is_bare_no
from .kinds import UNCLEAR

_TEXT_METHODS = {*dir(str)} - {*dir(dict), *dir(list)}
_TIDYING_METHODS = ("strip", "lower", "casefold")
_TEXT_READERS = ("loads", "literal_eval", "model_validate_json", "HumanMessage")
_LOGGING = ("print", "debug", "info", "warning", "error")
_FRAMEWORK = ("langgraph.", "langchain_core.")
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.Module)


class Purpose(Enum):
    TRUTH = auto()  # as in `if answer:`
    TEXT = auto()  # which only a string can serve
    NUMBER = auto()
    KEY = auto()  # as in `answer["city"]`
    TYPE_CHECK = auto()
    OTHER = auto()


@dataclass(frozen=True)
class Use:
    purpose: Purpose
    node: ast.AST | None = None  # where the answer's content is used
    key: str = ""
    if_true: tuple[ast.AST, ...] = ()  # the code that a test for truth leads to


@dataclass(frozen=True)
class Reading:
    uses: list[Use]

    @property
    def schema(self) -> dict[str, Any]:
        """What the node would have named as its `response_schema`, if that is plain."""
        if self._purposes == {Purpose.TRUTH}:
            return {"type": "boolean"}
        if self.keys and Purpose.TEXT not in self._purposes:
            return {"type": "object", "properties": {key: {} for key in self.keys}}
        return {}

    @property
    def keys(self) -> list[str]:
        return list(dict.fromkeys(use.key for use in self.uses if use.key))

    @property
    def decides(self) -> bool:
        """Whether the answer's truth alone decides what the node does."""
        return not all(map(self._leads_to_text, self._tests))

    def fit(self, answer: Any) -> Any:
        """The answer in the form in which the node reads it, or else `UNCLEAR`."""
        if self._purposes == {Purpose.TRUTH}:
            agreed = consent(answer) if isinstance(answer, str) else answer
            return agreed if isinstance(agreed, bool) else UNCLEAR
        if not isinstance(answer, str):
            return answer
        if Purpose.TEXT not in self._purposes or Purpose.TYPE_CHECK in self._purposes:
            kinds = (dict, list, int, float) if Purpose.NUMBER in self._purposes else (dict, list)
            if type(value := json_or_text(answer)) in kinds:
                return value
        is_feedback = self._tests and not self.decides
        is_no = is_bare_no(answer) or (begins_with_no(answer) and not is_feedback)
        return BareNo(answer) if is_no else answer

    @property
    def _purposes(self) -> set[Purpose]:
        return {use.purpose for use in self.uses}

    @property
    def _tests(self) -> list[Use]:
        return [use for use in self.uses if use.purpose is Purpose.TRUTH]

    def _leads_to_text(self, test: Use) -> bool:
        """`if feedback: revise(feedback)` asks only whether there is any."""
        reached = {node for code in test.if_true for node in ast.walk(code)}
        return any(use.node in reached for use in self.uses if use.purpose is not Purpose.TRUTH)


def reading_in(frame: FrameType | None, type_of_key: Callable[[str], Any]) -> Reading:
    """For the call that `frame` is making. `type_of_key` looks a key up in the graph's state."""
    return Reading(list(_uses_of_call(frame, type_of_key)))


def _uses_of_call(frame: FrameType | None, type_of_key: Callable[[str], Any]) -> Iterator[Use]:
    # What a node or a tool returns to the framework goes out of sight.
    if frame and not frame.f_globals.get("__name__", "").startswith(_FRAMEWORK):
        code = frame.f_code
        _, line, _, column = next(islice(code.co_positions(), frame.f_lasti // 2, None))
        parents, calls = _parsed("".join(linecache.getlines(code.co_filename, frame.f_globals)))
        if call := calls.get((line, column)):
            yield from _Follower(parents, frame, type_of_key).uses(call)
            return
    yield Use(Purpose.OTHER)


@lru_cache(maxsize=16)
def _parsed(source: str) -> tuple[dict[ast.AST, ast.AST], dict[Any, ast.Call]]:
    """Each node's parent, and each call by where it ends."""
    parents = parents_in(parse(source))
    calls = {(n.end_lineno, n.end_col_offset): n for n in parents if isinstance(n, ast.Call)}
    return parents, calls


class _Follower:
    """Follows one value through the function of one frame."""

    def __init__(
        self, parents: dict[ast.AST, ast.AST], frame: FrameType, type_of_key: Callable[[str], Any]
    ) -> None:
        self._parents, self._frame, self._type_of_key = parents, frame, type_of_key
        self._followed: set[str] = set()

    def uses(self, node: ast.AST) -> Iterator[Use]:
        match parent := self._parents[node]:
            case ast.If(test=test) | ast.IfExp(test=test) | ast.While(test=test) if test is node:
                yield self._test(node)
            case ast.UnaryOp(op=ast.Not()) | ast.Call(func=ast.Name("bool")) | ast.Assert():
                yield self._test(node)
            case ast.comprehension(ifs=tests) if node in tests:
                yield self._test(node)
            case ast.Compare(comparators=[ast.Constant(True | False)]):
                yield self._test(node)
            case ast.BoolOp(values=[*tested, _]):
                yield from [self._test(node)] if node in tested else []
                yield from self.uses(parent)
            case ast.Await() | ast.IfExp():
                yield from self.uses(parent)
            case ast.Return() | ast.Lambda():
                yield from _uses_of_call(self._frame.f_back, self._type_of_key)
            case ast.NamedExpr(target=target):
                yield from (*self.uses(parent), *self._stored(node, target))
            case ast.AnnAssign(annotation=ast.Name("str"), target=target):
                yield from (Use(Purpose.TEXT, node), *self._stored(node, target))
            case ast.Assign(targets=[target]) | ast.AnnAssign(target=target):
                yield from self._stored(node, target)
            case ast.Dict(keys=keys, values=values) if node in values:
                yield from self._stored(node, keys[values.index(node)])
            case ast.Attribute(attr=name) if name in _TIDYING_METHODS:
                yield from (Use(Purpose.TEXT), *self.uses(self._parents[parent]))
            case ast.Expr() | ast.Compare(ops=[ast.Is() | ast.IsNot()]):
                pass
            case _ if not self._is_logged(node):
                yield from self._operand(node, parent)

    def _operand(self, node: ast.AST, parent: ast.AST) -> Iterator[Use]:
        match parent, self._parents.get(parent):
            case (ast.Subscript(slice=ast.Constant(str(key))), _) | (
                ast.Attribute(attr="get"),
                ast.Call(args=[ast.Constant(str(key)), *_]),
            ):
                yield Use(Purpose.KEY, node, key)
            case ast.Attribute(attr=name), _ if name in _TEXT_METHODS:
                yield Use(Purpose.TEXT, node)
            case ast.Call(func=ast.Name("isinstance"), args=[_, kinds]), _:
                yield Use(Purpose.TYPE_CHECK, node)
                if {"int", "float"} & {getattr(each, "id", "") for each in ast.walk(kinds)}:
                    yield Use(Purpose.NUMBER, node)
            case ast.Call(), _ if name_of(parent) in _TEXT_READERS:
                yield Use(Purpose.TEXT, node)
            case (ast.keyword(arg="content") | ast.Tuple([ast.Constant("user" | "human"), _]), _):
                yield Use(Purpose.TEXT, node)
            case (ast.BinOp() | ast.Compare(), _) if _has_number(parent):
                yield Use(Purpose.NUMBER, node)
            case _:
                yield Use(Purpose.OTHER, node)

    def _stored(self, node: ast.AST, place: ast.AST | None) -> Iterator[Use]:
        match place:
            case ast.Name(name):
                yield from self._variable(name, place)
            case ast.Constant("content"):  # of a message
                yield Use(Purpose.TEXT, node)
            case (
                ast.Constant(str(key))
                | ast.Subscript(slice=ast.Constant(str(key)))
                | ast.Attribute(attr=key)
            ):
                purposes = {bool: Purpose.TRUTH, str: Purpose.TEXT, int: Purpose.NUMBER}
                yield Use(purposes.get(self._type_of_key(key), Purpose.OTHER), node)
            case _:
                yield Use(Purpose.OTHER, node)

    def _variable(self, name: str, target: ast.AST) -> Iterator[Use]:
        if name in self._followed:
            return
        self._followed.add(name)
        for node in ast.walk(next(n for n in self._around(target) if isinstance(n, _SCOPES))):
            match node:
                case ast.Name(id=found, ctx=ast.Load()) if found == name:
                    yield from self.uses(node)
                case ast.AugAssign(target=ast.Name(found)) if found == name:
                    yield Use(Purpose.OTHER, node)
                case ast.Global(names) | ast.Nonlocal(names) if name in names:
                    yield Use(Purpose.OTHER, node)

    def _test(self, node: ast.AST) -> Use:
        """Climbs to the `if` that the test belongs to, to see what runs if the answer is true."""
        is_negated = False
        while isinstance(parent := self._parents[node], ast.UnaryOp | ast.BoolOp):
            is_negated ^= isinstance(parent, ast.UnaryOp)
            node = parent
        if_true: list[Any] = [node]
        match parent:
            case ast.IfExp():
                if_true.append(parent.orelse if is_negated else parent.body)
            case ast.If() | ast.While() if not is_negated:
                if_true += parent.body
            case ast.If(body=[*_, ast.Return() | ast.Raise() | ast.Continue() | ast.Break()]):
                block = list(ast.iter_child_nodes(self._parents[parent]))
                if_true += (*parent.orelse, *block[block.index(parent) + 1 :])
            case ast.If():
                if_true += parent.orelse
        return Use(Purpose.TRUTH, if_true=tuple(if_true))

    def _is_logged(self, node: ast.AST) -> bool:
        return any(
            isinstance(each, ast.Expr) and name_of(each.value) in _LOGGING
            for each in self._around(node)
        )

    def _around(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self._parents:
            yield (node := self._parents[node])


def _has_number(operation: ast.AST) -> bool:
    operands = ast.iter_child_nodes(operation)
    return any(isinstance(n, ast.Constant) and type(n.value) in (int, float) for n in operands)
