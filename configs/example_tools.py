"""The tool of the bundled `calculator` config, which you can copy."""

import ast
import operator

_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


def _value(node: ast.expr) -> float:
    """Evaluate arithmetic. The policy wrote it, so it must never be given to `eval`."""
    match node:
        case ast.Constant(value=int() | float() as number):
            return number
        case ast.UnaryOp(op=ast.USub()):
            return -_value(node.operand)
        case ast.BinOp() if type(node.op) in _OPERATORS:
            return _OPERATORS[type(node.op)](_value(node.left), _value(node.right))
    raise ValueError("Use only numbers, brackets and + - * /.")


def calculate(expression: str) -> str:
    """Do arithmetic.

    Args:
        expression: Such as 2*3.
    """
    return str(_value(ast.parse(expression.strip(), mode="eval").body)).removesuffix(".0")
