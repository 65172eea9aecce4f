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


def _words(script: str, origin: str) -> list[str]:
    script = re.sub(r"(?m)^[ \t]*#.*$", "", script)  # A backslash does not continue a comment.
    script = _ARITHMETIC.sub(lambda found: found[0].replace(" ", ""), re.sub(r"\\[ \t]*\n", " ", script))
    script = re.sub(r"(?m)^([ \t]*\w+\+?)=\((.*)\)[ \t]*$", r"\1=( \2 )", script)
    lexer = shlex.shlex(script, posix=True, punctuation_chars=";")
    lexer.whitespace_split = True
    try:
        return list(lexer)
    except ValueError as error:
        raise UserError(f"{origin} cannot be split into words: {error}. Correct its quotes.") from error


def arguments_in(script: str, origin: str) -> Settings:
    """Return the script's dotted arguments. One that depends on how it runs has a `$` in its value."""
    variables, settings, depth = {"HOME": "~", "PWD": "."}, {}, 0
    for word in _words(script, origin):
        depth += (word in ("if", "case", "for", "while")) - (word in ("fi", "esac", "done"))
        key, equals, text = word.lstrip("+").partition("=")
        if equals and key.isidentifier():
            variables[key] = (
                f"$({key}, which is set in a branch)" if depth > 0 else _expanded(text, variables)
            )
        elif equals and re.fullmatch(r"\w+(?:\.\w+)+", key):
            value = f"$({text}, in a branch)" if depth > 0 else _expanded(text, variables)
            is_text = "$" in value or value.startswith("~")
            settings[key] = value if is_text else parse_yaml(value, f"{origin}, {key}")
    return settings
