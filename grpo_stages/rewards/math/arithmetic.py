"""Working out a short expression exactly, to see whether an "or" only restates it."""

import ast
import math
import operator
import re
from collections.abc import Callable
from fractions import Fraction

_OPERATORS: dict[type, Callable[[Fraction, Fraction], Fraction]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}
_AS_PYTHON = {
    r"\\[dt]?frac\{([^{}]*)\}\{([^{}]*)\}": r"((\1)/(\2))",
    r"\\[dt]?binom\{(\d\d?)\}\{(\d\d?)\}": r"(\1@\2)",
    r"\\times|\\cdot": "*",
    r"\\div|÷": "/",
    r"\^\{?(\d)\}?": r"**\1",
    r"(?<=[\d)]) *(?=[A-Za-z(])": "*",
}


def _value(node: ast.expr, unknown: Fraction | None) -> Fraction:
    match node:
        case ast.Constant(value=int() | float() as number):
            return Fraction(str(number))
        case ast.Name() if unknown is not None:
            return unknown
        case ast.UnaryOp(op=ast.USub()):
            return -_value(node.operand, unknown)
        case ast.BinOp(left=ast.Name() | ast.Constant(), op=ast.Pow(), right=ast.Constant(value=int(power))):
            return _value(node.left, unknown) ** min(power, 99)
        case ast.BinOp(left=ast.Constant(value=int(n)), op=ast.MatMult(), right=ast.Constant(value=int(k))):
            return Fraction(math.comb(n, k))
        case ast.BinOp():
            return _OPERATORS[type(node.op)](_value(node.left, unknown), _value(node.right, unknown))
    raise ValueError


def worked_out(expression: str, unknown: Fraction | None = None) -> Fraction | None:
    """Return an expression's value, with `unknown` for any letter, or None if it is not simple arithmetic."""
    if "@" in expression or "**" in expression:
        return None
    for pattern, replacement in _AS_PYTHON.items():
        expression = re.sub(pattern, replacement, expression)
    try:
        return _value(ast.parse(expression.strip(), mode="eval").body, unknown)
    except (SyntaxError, ValueError, LookupError, ArithmeticError):
        return None
