"""Exact arithmetic, with variables that last as long as the conversation."""

import ast
import operator
import re
from decimal import Context, Decimal
from fractions import Fraction

from langchain_core.messages import AIMessage
from langgraph.graph import START, MessagesState, StateGraph

MAX_MESSAGE = 500
MAX_DIGITS = 1000
MAX_VARIABLES = 100
HELP = "Try `0.1 + 0.2`, `rent = 1450`, `rent * 12`, `ans / 52` or `vars`."
TOO_LARGE = f"I keep to numbers of {MAX_DIGITS} digits."


class State(MessagesState):
    variables: dict[str, str]  # fractions, as text that any checkpointer can store


class Refusal(Exception):
    """Why a line has no answer."""


def calculate(state: State):
    variables = dict(state.get("variables", {}))
    text = state["messages"][-1].text
    answers = []
    try:
        if len(text) > MAX_MESSAGE:
            raise Refusal(f"I read up to {MAX_MESSAGE} characters at a time.")
        for line in filter(str.strip, re.split(r"[;\r\n]", text)):
            answers.append(answer(line, variables))
    except Refusal as refusal:
        answers.append(str(refusal))
    except ZeroDivisionError:
        answers.append("I cannot divide by zero.")
    return {"messages": [AIMessage("\n\n".join(answers) or HELP)], "variables": variables}


def answer(line: str, variables: dict[str, str]) -> str:
    line = re.sub(r"(?i)^(what is|what's|calculate|let)\s+", "", line.strip()).rstrip("?= ")
    if line == "vars":
        listed = [f"{name} = {show(Fraction(value))}" for name, value in variables.items()]
        return ", ".join(listed) or "No variables yet."
    source = line.translate({0xD7: "*", 0xF7: "/", 0x2212: "-", ord("^"): "**"})
    try:
        statements = ast.parse(source).body  # only parsed: nothing here runs the user's text
    except (SyntaxError, ValueError):
        statements = []
    match statements:
        case [ast.Assign([ast.Name(name)], expression)]:
            if name not in variables and len(variables.keys() - {"ans"}) >= MAX_VARIABLES:
                raise Refusal(f"I keep up to {MAX_VARIABLES} variables. Reuse a name.")
            value = evaluate(expression, source, variables)
            variables[name] = str(value)
            return f"{name} = {show(value)}"
        case [ast.Expr(expression)]:
            value = evaluate(expression, source, variables)
            variables["ans"] = str(value)
            return show(value)
    raise Refusal(f"I only read arithmetic. {HELP}")


def evaluate(node: ast.expr, source: str, variables: dict[str, str]) -> Fraction:
    match node:
        case ast.Constant():
            value = number(ast.get_source_segment(source, node))
        case ast.Name(name) if name in variables:
            value = Fraction(variables[name])
        case ast.Name(name):
            raise Refusal(f"`{name}` has no value yet. {HELP}")
        case ast.UnaryOp(op, operand) if type(op) in OPERATORS:
            value = OPERATORS[type(op)](evaluate(operand, source, variables))
        case ast.BinOp(left, op, right) if type(op) in OPERATORS:
            operands = [evaluate(side, source, variables) for side in (left, right)]
            value = Fraction(OPERATORS[type(op)](*operands))
        case _:
            raise Refusal(f"I only read `+ - * / // % ^`, and numbers with no commas. {HELP}")
    if size(value) >= LIMIT:
        raise Refusal(TOO_LARGE)
    return value


def number(text: str) -> Fraction:
    """Reads the digits as written, since a float would already have rounded 0.1."""
    match = re.fullmatch(r"\.?\d[\d_.]*(?:[eE][-+]?(\d+))?", text)
    if not match:
        raise Refusal(f"I only read arithmetic. {HELP}")
    if int(match[1] or 0) > MAX_DIGITS:
        raise Refusal(TOO_LARGE)
    return Fraction(text)


def power(base: Fraction, exponent: Fraction) -> Fraction:
    if exponent.denominator != 1:
        raise Refusal("I only take whole powers, because roots are seldom exact.")
    if (size(base).bit_length() - 1) * abs(exponent) > LIMIT.bit_length():
        raise Refusal(TOO_LARGE)
    return base**exponent


def size(value: Fraction) -> int:
    return max(abs(value.numerator), value.denominator)


def show(value: Fraction) -> str:
    if value.denominator == 1:
        return str(value)
    decimal = Context(prec=20).divide(Decimal(value.numerator), value.denominator)
    return f"{decimal:f}" if decimal == value else f"{value} ≈ {decimal:.10g}"


LIMIT = 10**MAX_DIGITS
OPERATORS = {
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: power,
}

graph = StateGraph(State).add_node(calculate).add_edge(START, "calculate").compile()
