"""Symbolic equivalence by math-verify. It can hang, so only a worker process imports this."""

import logging
import re
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, parse, verify

logging.getLogger("math_verify").setLevel(logging.ERROR)  # It warns that we must enforce the time limit.


def _parse(text: str) -> Any:
    text = re.sub(r"(?<!\\)\bsqrt\(([^()]*)\)", r"\\sqrt{\1}", text)
    text = re.sub(r"\\sqrt (\d+)", r"\\sqrt{\1}", text)
    text = re.sub(r"(?<![\\A-Za-z])pi\b", r"\\pi ", text)
    # Only the first match is used. It is the whole text, and any other would be only a part of the answer.
    found = parse(
        f"\\boxed{{{text}}}",
        [LatexExtractionConfig(boxed_match_priority=0)],
        fallback_mode="no_fallback",
        extraction_mode="first_match",
        parsing_timeout=None,
    )
    return found[0] if found else None


def _differ_in_value(gold: Any, answer: Any) -> bool:
    """Whether both sides are finite numbers, and differ by more than a small relative tolerance.

    math-verify rounds to six places and compares the absolute difference, which makes all tiny numbers equal.
    """
    if not all(isinstance(side, sympy.Expr) and side.is_number and side.is_finite for side in (gold, answer)):
        return False
    # math-verify represents a percentage with an `UnevaluatedExpr`.
    if gold.has(sympy.UnevaluatedExpr) or answer.has(sympy.UnevaluatedExpr):
        return False
    a, b = sympy.N(gold, 60), sympy.N(answer, 60)
    tolerance = 1e-12 if gold.has(sympy.Float) or answer.has(sympy.Float) else 1e-50
    return bool(abs(a - b) > tolerance * max(abs(a), abs(b)))


def equivalent(gold: str, answer: str) -> bool:
    """Whether an answer is mathematically equal to the reference answer `gold`.

    An answer that cannot be parsed is wrong. A reference answer that cannot be parsed raises `ValueError`.
    """
    expected, given = _parse(gold), _parse(answer)
    if expected is None:  # Artifacts store these words, and an audit compares them, so they must not change.
        raise ValueError("math-verify cannot read the gold")
    if given is None:
        return False
    return verify(expected, given, timeout_seconds=None, raise_on_error=True) and not _differ_in_value(
        expected, given
    )
