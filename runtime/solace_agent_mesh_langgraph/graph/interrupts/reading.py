"""Finds out from a node's source how it reads the result of its `interrupt()`.

The answer is followed through variables, and out of a helper that returns it. A use that is not
recognised, like a node with no source, counts as one that may do anything.
"""

import ast
import linecache
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache
from itertools import islice
from types import FrameType
from typing import Any

from ...jsontext import json_or_text
from ..source import around, is_logging, name_of, parents_in, parse
from .consent import BareNo, begins_with_no, consent, is_bare_no
from .kinds import UNCLEAR

_TEXT_METHODS = {*dir(str)} - {*dir(dict), *dir(list)}
_TIDYING_METHODS = ("strip", "lower", "casefold")
_TEXT_READERS = ("loads", "literal_eval", "model_validate_json", "HumanMessage", "AIMessage")
_FRAMEWORK = ("langgraph.", "langchain_core.")
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.Module)


class Purpose(Enum):
    """What the node's code does with the answer."""

    TRUTH = auto()  # as in `if answer:`
    TEXT = auto()  # as in `answer.split()`
    NUMBER = auto()
    KEY = auto()  # as in `answer["city"]`
    TYPE_CHECK = auto()
    WORD = auto()  # as in `answer == "send"`
    OTHER = auto()


@dataclass(frozen=True)
class Use:
    purpose: Purpose
    node: ast.AST | None = None  # where the answer's content is used
    key: str = ""
    if_true: Sequence[ast.AST] = ()  # the code that a test for truth leads to
    if_false: Sequence[ast.AST] = ()


@dataclass(frozen=True)
class Reading:
    """All the uses of one answer."""

    uses: list[Use]

    @property
    def schema(self) -> dict[str, Any]:
        """The `response_schema` that the uses imply. Empty if they imply none."""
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

    @property
    def is_gate(self) -> bool:
        """Whether the answer only lets the node act or not, by its truth or as one certain word."""
        content = [use.purpose for use in self.uses if use.node]
        return self.decides or content == [Purpose.WORD]

    def fit(self, answer: Any) -> Any:
        """The answer in the form in which the node reads it, or else `UNCLEAR`."""
        if self._purposes == {Purpose.TRUTH}:
            agreed = consent(answer) if isinstance(answer, str) else answer
            return agreed if isinstance(agreed, bool) else UNCLEAR
        takes_values = Purpose.TEXT not in self._purposes or Purpose.TYPE_CHECK in self._purposes
        kinds = (dict, list, int, float) if Purpose.NUMBER in self._purposes else (dict, list)
        if (
            isinstance(answer, str)
            and takes_values
            and type(value := json_or_text(answer)) in kinds
        ):
            answer = value
        if isinstance(answer, dict) and self.decides and not self.keys:
            # `{"approved": false}` would test as true.
            return UNCLEAR if any(each is False for each in answer.values()) else answer
        if not isinstance(answer, str):
            return answer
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
        """Whether the test only asks if there is text, as in `if feedback: revise(feedback)`."""
        content = {use.node for use in self.uses}
        steps = (
            each for each in test.if_true if isinstance(each, ast.Expr) and not is_logging(each)
        )
        acts_regardless = any(content.isdisjoint(ast.walk(step)) for step in steps)
        return not (acts_regardless or content.isdisjoint(_within(test.if_true)))


def reading_in(frame: FrameType | None, type_of_key: Callable[[str], Any]) -> Reading:
    """For the call that `frame` is making. `type_of_key` looks a key up in the graph's state."""
    uses = list(_uses_of_call(frame, type_of_key))
    # Where the answer is known to be false, its content does not matter.
    after_a_no = _within(code for use in uses for code in use.if_false)
    return Reading([use for use in uses if use.node not in after_a_no])


def _within(code: Iterable[ast.AST]) -> set[ast.AST]:
    return {node for each in code for node in ast.walk(each)}


def _uses_of_call(frame: FrameType | None, type_of_key: Callable[[str], Any]) -> Iterator[Use]:
    # An answer that a node or a tool returns to the framework cannot be followed.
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
        self._followed: set[ast.AST] = set()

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
            case ast.List() | ast.ListComp() | ast.GeneratorExp():
                holder = self._parents[parent]
                if name_of(holder) in ("all", "any"):
                    yield from self.uses(holder)
                elif isinstance(holder, ast.Dict):
                    yield from self.uses(parent)
                else:
                    yield Use(Purpose.OTHER, node)
            case ast.keyword(arg=str(key)):
                yield from self._stored(node, ast.Constant(key))
            case ast.Await() | ast.IfExp():
                yield from self.uses(parent)
            case ast.Return() | ast.Lambda():
                yield from _uses_of_call(self._frame.f_back, self._type_of_key)
            case ast.NamedExpr(target=target):
                yield from (*self.uses(parent), *self._stored(node, target))
            case ast.Assign(targets=[target]) | ast.AnnAssign(target=target):
                yield from self._stored(node, target)
            case ast.Dict(keys=keys, values=values) if node in values:
                yield from self._stored(node, keys[values.index(node)])
            case ast.Attribute(attr=name) if name in _TIDYING_METHODS:
                yield from (Use(Purpose.TEXT), *self.uses(self._parents[parent]))
            case ast.Expr() | ast.Compare(ops=[ast.Is() | ast.IsNot()]):
                pass
            case _ if not any(map(is_logging, around(node, self._parents))):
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
            case ast.Tuple([ast.Constant("user" | "human"), _]), _:
                yield Use(Purpose.TEXT, node)
            case (ast.BinOp() | ast.Compare(), _) if {int, float} & _constants(parent):
                yield Use(Purpose.NUMBER, node)
            case ast.BinOp(op=ast.Add()), _ if str in _constants(parent):
                yield Use(Purpose.TEXT, node)
            case ast.Compare(
                comparators=[ast.Constant(str()) | ast.Tuple() | ast.List() | ast.Set()]
            ), _:
                yield Use(Purpose.WORD, node)
            case _:
                yield Use(Purpose.OTHER, node)

    def _stored(self, node: ast.AST, place: ast.AST | None) -> Iterator[Use]:
        match place:
            case ast.Name(name):
                yield from self._variable(name, place)
            case ast.Constant("content" | "messages"):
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
        if target in self._followed:
            return
        self._followed.add(target)
        for node in ast.walk(self._scope(target)):
            match node:
                case ast.Name(id=found, ctx=ast.Load()) if found == name:
                    yield from self.uses(node) if self._reaches(target, node) else ()
                case ast.AugAssign(target=ast.Name(found)) if found == name:
                    yield Use(Purpose.OTHER, node)
                case ast.Global(names) | ast.Nonlocal(names) if name in names:
                    yield Use(Purpose.OTHER, node)

    def _test(self, node: ast.AST) -> Use:
        """Climbs to the `if` that the test belongs to, to see what runs for which answer."""
        name, is_negated = name_of(node), False
        while isinstance(parent := self._parents[node], ast.UnaryOp | ast.BoolOp):
            is_negated ^= isinstance(parent, ast.UnaryOp)
            node = parent
        if not isinstance(parent, ast.If | ast.IfExp | ast.While):
            return Use(Purpose.TRUTH, if_true=[node])
        body: list[Any]
        other: list[Any]
        body, other = ([b] if isinstance(b, ast.expr) else b for b in (parent.body, parent.orelse))
        block = list(ast.iter_child_nodes(self._parents[parent]))
        rest = block[block.index(parent) + 1 :]
        match body[-1]:
            case ast.Return() | ast.Raise() | ast.Continue():
                other = [*other, *rest]
            case ast.Assign([ast.Name(given)]) if given == name:  # a default, for no answer
                other = [*other, *rest]
            case ast.Break():  # out of a loop that asks until there is an answer
                body = [*body, self._scope(parent)]
        is_alone = not any(isinstance(each, ast.BoolOp) for each in ast.walk(node))
        if_true, if_false = (other, body) if is_negated else (body, other)
        return Use(Purpose.TRUTH, if_true=[node, *if_true], if_false=if_false if is_alone else [])

    def _scope(self, node: ast.AST) -> ast.AST:
        return next(each for each in around(node, self._parents) if isinstance(each, _SCOPES))

    def _reaches(self, target: ast.AST, use: ast.Name) -> bool:
        """Whether the variable may still hold the answer at `use`. In a loop it always may."""
        statement = next(n for n in around(target, self._parents) if isinstance(n, ast.stmt))
        if any(isinstance(n, ast.For | ast.While) for n in around(statement, self._parents)):
            return True
        ends = (
            each.end_lineno or 0
            for each in ast.iter_child_nodes(self._parents[statement])
            if isinstance(each, ast.Assign) and each.lineno > statement.lineno
            if [ast.unparse(name) for name in each.targets] == [use.id]
        )
        return statement.lineno <= use.lineno <= next(ends, use.lineno)


def _constants(operation: ast.AST) -> set[type]:
    """The types of its operands that are constants."""
    return {type(n.value) for n in ast.iter_child_nodes(operation) if isinstance(n, ast.Constant)}
