"""Reading the `a.b=value` arguments out of a shell script or a command line, without running it."""

import math
import re
import shlex

from ....storage import UserError
from ...config.yaml_text import parse_yaml
from .foreign import Settings

_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::?[-=]([^{}]*))?\})")
_ARITHMETIC = re.compile(r"\$\(\(([^()]*)\)\)")


def _expanded(text: str, variables: dict[str, str]) -> str:
    """Fill in variables, and sums of products. What cannot be known stays as it is written."""

    def variable(found: re.Match[str]) -> str:
        default = found[0] if found[3] is None else found[3]
        return variables.get(found[1] or found[2], default)

    def number(found: re.Match[str]) -> str:
        terms = re.sub(r"[A-Za-z_]\w*", lambda name: variables.get(name[0], name[0]), found[1])
        if not re.fullmatch(r"\d{1,18}(?:[+*]\d{1,18})*", terms):
            return found[0]
        return str(sum(math.prod(map(int, term.split("*"))) for term in terms.split("+")))

    for _ in range(3):  # A default may name another variable.
        text = _VARIABLE.sub(variable, text)[:10_000]
    return _ARITHMETIC.sub(number, text)


def arguments_in(script: str, origin: str) -> Settings:
    """Return the script's dotted arguments. Raise a `UserError` if one depends on what it does not say."""
    script = _ARITHMETIC.sub(lambda found: found[0].replace(" ", ""), re.sub(r"\\[ \t]*\n", " ", script))
    try:
        words = shlex.split(script, comments=True)
    except ValueError as error:
        raise UserError(f"{origin} cannot be split into words: {error}. Correct its quotes.") from error
    variables, settings = {"HOME": "~", "PWD": "."}, {}
    for key, equals, text in (word.lstrip("+").partition("=") for word in words):
        if equals and key.isidentifier():
            variables[key] = _expanded(text, variables)
        elif equals and re.fullmatch(r"\w+(?:\.\w+)+", key):
            value = _expanded(text, variables)
            settings[
                key.replace("reward.custom_", "custom_").replace("reward.reward_model", "reward_model")
            ] = value if "$" in value or value.startswith("~") else parse_yaml(value, f"{origin}, {key}")
    return settings
