"""Reads from the source of a node or an edge what the graph's shape does not show."""

import ast
import inspect
import re
import sysconfig
import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from types import CodeType
from typing import Any

from langchain_core.runnables import RunnableLambda

_LIBRARIES = (
    sysconfig.get_path("stdlib"),
    sysconfig.get_path("purelib"),
    str(Path(__file__).parents[1]),
)
_MAX_HELPERS = 3  # how many calls deep the functions that a node calls are read
_NEVER_STREAMS = re.compile(r"(?i)nostream|with_structured_output")
# The calls and attributes that hand a reply on as it is, and those that make no use of its text.
_HANDS_ON = re.compile(
    r"AIMessage|Command|\w*State|add_messages|cast|content|dict|gather|str|strip|text"
)
_IGNORES = re.compile(r"hasattr|id|isinstance|name|\w*(metadata|print|tool_calls)")
_TEXT_KEYS = ("messages", "content")
_MAKES_PROMPTS = re.compile(r"(\w*PromptTemplate|trim_messages)[.(][^|]*")
_SEND = re.compile(r"Send\('(.*?)',")
_LISTS = ast.List | ast.ListComp
_HOLDERS = _LISTS | ast.Tuple | ast.Starred | ast.GeneratorExp | ast.BinOp | ast.Await | ast.keyword
_FUNCTIONS = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_LOGGING = ("print", "debug", "info", "warning", "error")
_parsing = threading.Lock()  # on Python 3.11, two threads that parse at once can both fail


class Source:
    """The source of one function. It is empty if Python cannot find the text."""

    def __init__(self, function: Any) -> None:
        while isinstance(function, partial):
            function = function.func
        if callable(function) and not inspect.isroutine(function):
            function = function.__call__
        self._function = inspect.unwrap(function)
        wrapper = getattr(function, "__code__", None) if self._function is not function else None
        self.is_decorated = bool(wrapper and not wrapper.co_filename.startswith(_LIBRARIES))
        code = getattr(self._function, "__code__", None)
        self._parents = _parents(code) if code else {}

    def value(self, name: str, unknown: Any = None) -> Any:
        """The value of a variable that the function takes from its closure or its module."""
        function = self._function
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        with suppress(KeyError, ValueError):  # ValueError: the variable was never set
            return cells[name].cell_contents if name in cells else function.__globals__[name]
        return unknown

    def mentions(self, word: str) -> bool:
        return word in map(name_of, self._parents)

    def switches_on(self, key: str) -> bool:
        """Whether it reads the key as a label, and does not measure it or have it graded."""
        uses = (node for node in self._parents if name_of(node) == key)
        return any(
            not {"len", "invoke", "ainvoke", "Send"} & {*map(name_of, around(use, self._parents))}
            for use in uses
        )

    def adds_user_message(self) -> bool:
        """Whether it returns a message in the user's role."""
        roles = ("user", "human", "HumanMessage")
        made = (to for node, to in self._parents.items() if name_of(node) in roles)
        return any(
            any(self._uses(to)) for to in made if isinstance(to, ast.Call | ast.Dict | ast.Tuple)
        )

    def words(self, text: str) -> bool:
        """Whether the function has the text as a constant, and calls no model."""
        return self.mentions(text) and not [*self.replies()]

    def may_judge_messages(self) -> bool:
        """False only if it has no branch, and uses its state just to look up other keys."""
        if any(isinstance(node, ast.If | ast.IfExp | ast.Match) for node in self._parents):
            return True
        parameters = [node for node in self._parents if isinstance(node, ast.arg)]
        first = next(iter(parameters[inspect.ismethod(self._function) :]), None)
        uses = (n for n in self._parents if isinstance(n, ast.Name) and first and n.id == first.arg)
        return not first or any(self._key_read(use) in ("", "messages") for use in uses)

    def _key_read(self, state: ast.AST) -> str:
        parent = self._parents[state]
        match parent, self._parents.get(parent):
            case ast.Subscript(slice=ast.Constant(str(key))), _:
                return key
            case ast.Attribute(attr="get"), ast.Call(args=[ast.Constant(str(key)), *_]):
                return key
            case ast.Attribute(attr=key), outer if not isinstance(outer, ast.Call):
                return key
        return ""

    def only_answers_tool_calls(self) -> bool:
        """Whether it is a tool node written by hand, which touches no text that is there."""
        attributes = {node.attr for node in self._parents if isinstance(node, ast.Attribute)}
        others = ("AIMessage", "RemoveMessage", "ai", "assistant", "Command")
        return (
            self.mentions("tool_calls")
            and (self.mentions("ToolMessage") or self.mentions("tool_call_id"))
            and not (attributes & {"content", "text", "id"} or any(map(self.mentions, others)))
        )

    def jumps(self) -> list[bool]:
        """For each `goto` of a `Command`, whether it is to several nodes."""
        given = (n.value for n in self._parents if isinstance(n, ast.keyword) and n.arg == "goto")
        return [_is_several(ends) for ends in given if name_of(ends) != "END"]

    def chooses_several(self) -> bool:
        made = (n for n, to in self._parents.items() if not isinstance(to, ast.Compare | ast.Call))
        return any(map(_is_several, made))

    def replies(self, depth: int = 0) -> Iterator[bool]:
        """For each model call, whether its reply is returned in `messages` and used no further."""
        for call in self._parents:
            match call:
                case ast.Call(ast.Attribute(receiver, "invoke" | "ainvoke" | "stream" | "astream")):
                    called = self.value(ast.unparse(receiver))
                    made = self._assigned(receiver)
                    is_silent = _is_no_model(called) or _MAKES_PROMPTS.fullmatch(ast.unparse(made))
                    if not (is_silent or _NEVER_STREAMS.search(ast.unparse(call))):
                        is_edited = self._edits() or self._ends_in_a_function(made)
                        yield not is_edited and {*self._uses(call)} == {True}
                case ast.Call(ast.Name(name)) if depth < _MAX_HELPERS:
                    helper = self._function.__globals__.get(name)
                    if inspect.isfunction(helper) and not str(helper.__module__).startswith("lang"):
                        for is_plain in Source(helper).replies(depth + 1):
                            yield is_plain and {*self._uses(call)} == {True}

    def _assigned(self, node: ast.expr) -> ast.expr:
        """The expression that a local variable was given, or else the node itself."""
        for each in self._parents:
            if isinstance(each, ast.Assign) and ast.unparse(each.targets[0]) == ast.unparse(node):
                return each.value
        return node

    def _ends_in_a_function(self, chain: ast.expr) -> bool:
        """Whether a chain ends as `model | parser | redact` does. Stock parsers do not count."""
        while isinstance(chain, ast.BinOp):
            if not name_of(chain.right).endswith("OutputParser"):
                chain = chain.right
                break
            chain = chain.left
        value = self.value(ast.unparse(chain))
        steps = [s for s in getattr(value, "steps", [value]) if not _is_a(s, "BaseOutputParser")]
        is_function = inspect.isfunction(steps[-1]) or isinstance(steps[-1], RunnableLambda)
        return is_function or isinstance(chain, ast.Lambda) or name_of(chain) == "RunnableLambda"

    def _edits(self) -> bool:
        """Whether it sets some message's content, or returns through a function of its own."""
        for node in self._parents:
            match node:
                case ast.Attribute(attr="content", ctx=ast.Store()):
                    return True
                case ast.Return(ast.Call(ast.Name(name), [ast.Name(), *_])) if self._stores():
                    return inspect.isfunction(self.value(name))
        return False

    def _stores(self) -> bool:
        return any(isinstance(n, ast.Subscript) and type(n.ctx) is ast.Store for n in self._parents)

    def _uses(self, node: ast.AST, followed: tuple[str, ...] = ()) -> Iterator[bool]:
        """Follows a value. Gives True where it is returned, and False where it is worked on."""
        if any(map(is_logging, around(node, self._parents))):
            return
        match parent := self._parents[node]:
            case ast.Return() | ast.Lambda():
                yield True
            case (
                ast.Assign([ast.Name(name)])
                | ast.AnnAssign(ast.Name(name))
                | ast.AugAssign(ast.Name(name))
                | ast.For(ast.Name(name))
                | ast.AsyncFor(ast.Name(name))
            ):
                for use in () if name in followed else self._parents:
                    if isinstance(use, ast.Name) and use.id == name and type(use.ctx) is ast.Load:
                        yield from self._uses(use, (*followed, name))
            case ast.Call(ast.Attribute(ast.Name(name), "append")) if name != "messages":
                dicts = (each for each in self._parents if isinstance(each, ast.Dict))
                yield any(f"'messages': {name}" in ast.unparse(each) for each in dicts)
            case ast.Assign([to]) | ast.AugAssign(to) | ast.Call(ast.Attribute(to, "append")):
                yield name_of(to) == "messages"
            case ast.Dict(keys, values):
                if node not in values or name_of(keys[values.index(node)]) in _TEXT_KEYS:
                    yield from self._uses(parent, followed)
            case ast.FormattedValue() | ast.JoinedStr():
                yield from self._uses(parent, followed)
            case _ if isinstance(parent, _HOLDERS) or _HANDS_ON.fullmatch(name_of(parent)):
                yield from self._uses(parent, followed)
            case _ if not _IGNORES.fullmatch(name_of(parent)):
                yield False


def _is_no_model(runnable: Any) -> bool:
    is_trimmer = isinstance(runnable, RunnableLambda) and runnable.name == "trim_messages"
    return is_trimmer or _is_a(runnable, "BasePromptTemplate", "BaseRetriever")


def _is_a(value: object, *names: str) -> bool:
    """`isinstance` for LangChain's classes by name, since importing them slows every start."""
    return any(
        base.__name__ in names and base.__module__.startswith("langchain_core.")
        for base in type(value).__mro__
    )


def _is_several(node: ast.AST) -> bool:
    """Whether it is a list, unless all its items are a `Send` to one node."""
    if not isinstance(node, _LISTS):
        return False
    items = node.elts if isinstance(node, ast.List) else [node.elt]
    ends = {(found := _SEND.match(ast.unparse(item))) and found[1] for item in items}
    return len(ends) != 1 or None in ends


@lru_cache(maxsize=1024)  # by code, which the graphs of one factory share
def _parents(code: CodeType) -> dict[ast.AST, ast.AST]:
    """Each node of the function's syntax tree, with the node that holds it."""
    try:
        text = inspect.getsource(code)
    except OSError:
        return {}
    tree = parse(f"if True:\n{text}" if text[0].isspace() else text)
    return parents_in(next((node for node in ast.walk(tree) if isinstance(node, _FUNCTIONS)), tree))


# Syntax trees, which `interrupts/reading.py` works on too


def parse(source: str) -> ast.Module:
    """Gives an empty tree for invalid Python, such as a lambda cut out of its line."""
    try:
        with _parsing:
            return ast.parse(source)
    except SyntaxError:
        return ast.Module([], [])


def parents_in(tree: ast.AST) -> dict[ast.AST, ast.AST]:
    """Each node below the tree's root, with the node that holds it."""
    return {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}


def around(node: ast.AST, parents: dict[ast.AST, ast.AST]) -> Iterator[ast.AST]:
    """The nodes that hold `node`, from the inside out."""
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
