"""Rewording a message for someone who filled in a form. A form has fields, and takes runs by name."""

import re

from .run_names import runs_folder

_FORMS = "train|advance|rerun|fork|evaluate|audit"
_PHRASES = {
    "Another --run folder starts afresh": "Another name in `run` starts afresh",
    "Give a new folder": "Give another name in `into`",
    "With --set KEY=VALUE, that": "With KEY=VALUE in `overrides`, that",
    "which --json lists": "which the table of findings lists",
    "un the same command again": "un it again",
    "un the same command": "un it again",
}
_FIELDS = {"set": "overrides"} | {
    flag: flag.replace("-", "_")
    for flag in ("rounds", "at", "data", "config", "new-prompts", "trust-code", "processes")
}


def for_form(message: str) -> str:
    """Return the message on one line, with the forms' names for commands, options and runs.

    A command that has no form, such as `grpo-flow labels import`, keeps its paths and options.
    """
    text = re.sub(
        rf"`grpo-flow ({_FORMS})\b[^`]*`", r"the `\1` form", re.sub(r":?\n\s*", _joint, message.strip())
    )
    parts = re.split(r"(`(?:grpo-flow|prune) [^`]*`)", text)
    parts[::2] = map(_reworded, parts[::2])
    return "".join(parts)


def _joint(found: re.Match[str]) -> str:
    return ": " if found[0][0] == ":" else " " if found.string[found.start() - 1] in ".?" else ". "


def _reworded(text: str) -> str:
    for old, new in _PHRASES.items():
        text = text.replace(old, new)
    text = re.sub(
        rf"(?<![\w'\"=-])--({'|'.join(_FIELDS)})(?![\w-])", lambda found: f"`{_FIELDS[found[1]]}`", text
    )
    return re.sub(r"(?<=\. )the `", "The `", text.replace(f"{runs_folder()}/", ""))
