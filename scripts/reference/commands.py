"""The reference of the command line, from the same signatures and docstrings as `--help`."""

import inspect
from typing import Any, Literal, get_args, get_origin

from grpo_flow.flows.cli import commands
from grpo_flow.flows.cli.app import command_line


def _spelt(argument: Any) -> str:
    if not argument.name.startswith("--"):
        return argument.name + " ..." * argument.is_var_positional()
    choices = get_args(argument.hint) if get_origin(argument.hint) is Literal else ["VALUE"]
    return argument.name if argument.is_flag() else f"{argument.name} {' or '.join(choices)}"


def _block(name: str, function: Any) -> str:
    app = command_line()
    for word in name.split():
        app = app[word]
    arguments = app.assemble_argument_collection(parse_docstring=True)
    about = (inspect.getdoc(function) or "").partition("\n\nArgs:")[0]
    needed = (_spelt(each) for each in arguments if each.required or each.is_var_positional())
    rows = "".join(
        f"| `{_spelt(each)}` | {' '.join((each.parameter.help or '').split())} |\n" for each in arguments
    )
    table = f"\n| argument | meaning |\n| --- | --- |\n{rows}" if rows else ""
    return f"\n## {name}\n\n`{' '.join(['grpo-flow', name, *needed])}`\n\n{about}\n{table}"


def written() -> str:
    """Return a section for each command."""
    named = {function.__name__: function for function in commands.COMMANDS}
    named |= {f"labels {name}": function for name, function in commands.LABEL_COMMANDS.items()}
    return "".join(_block(*each) for each in named.items())
