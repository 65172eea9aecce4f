"""What a sandboxed process can be: a program by itself, a solution that answers calls, or its tests."""

import ast
import builtins
import json
import linecache
import os
import sys
import traceback
from contextlib import suppress
from importlib import import_module
from types import CoroutineType, ModuleType
from typing import Any

from .remote import ANY_USE, LIMITED_USE, Lost, Peer

SOLUTION = "solution"
_MODULES = {name: name for name in (*sys.stdlib_module_names, "numpy", "pandas", "pytest", "torch")}
_MODULES |= {"np": "numpy", "pd": "pandas"}


def _new_module(name: str) -> dict[str, Any]:
    sys.modules[name] = ModuleType(name)
    return vars(sys.modules[name])


def program(code: str) -> None:
    """Run the code as a script. A traceback shows only the script's own lines."""
    linecache.cache["program.py"] = (len(code), None, code.splitlines(keepends=True), "program.py")
    sys.argv = ["program.py"]
    try:
        exec(compile(code, "program.py", "exec"), _new_module("__main__"))
    except Exception as error:
        sys.stdout.flush()
        traceback.print_exception(type(error), error, error.__traceback__ and error.__traceback__.tb_next)
        sys.exit(1)


def solution(code: str, channel: int) -> None:
    """Run the code as a module, and then answer the tests until they end."""
    names = _new_module(SOLUTION)
    tests = Peer(channel, {**ANY_USE, "get": names.__getitem__})
    try:
        exec(compile(code, "solution.py", "exec"), names)
    except Exception as error:
        return tests.send_error(error)
    with suppress(Lost):
        tests.send("returned", list(names))
        tests.answer()


def _bound_name(node: ast.AST) -> str | None:
    match node:
        case ast.Name(name, ast.Store()) | ast.arg(name) | ast.FunctionDef(name) | ast.ClassDef(name):
            return name
        case ast.alias(name, alias):
            return alias or name.partition(".")[0]
    return None


def _solution_names(sources: list[str], names: dict[str, Any], entry_point: str | None) -> set[str]:
    """Return the names that the tests use and leave to the solution. Import the modules that they assume.

    A name such as `sum` or `set` is Python's own, unless the tests use no other.
    """
    nodes = [node for source in sources for node in ast.walk(ast.parse(source))]
    free = {node.id for node in nodes if isinstance(node, ast.Name)} - set(map(_bound_name, nodes))
    free -= names.keys()
    for node in nodes:
        match node:
            case ast.Attribute(ast.Name(name)) if name in free and name in _MODULES:
                names[name] = import_module(_MODULES[name])
                free.remove(name)
    imported = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    imports_it = SOLUTION in imported | {node.name for node in nodes if isinstance(node, ast.alias)}
    wanted = free - vars(builtins).keys() | ({entry_point} if entry_point else set())
    return wanted if wanted or imports_it else free


def _run_test(test: Any, method: str | None = None) -> None:
    """Run a test function, or a method of a class in the style of unittest or of pytest."""
    if method and hasattr(test, "assertEqual"):
        return import_module("unittest").TestSuite([test(method)]).debug()
    if method:
        getattr(test, "setup_class", lambda: None)()
        owner = test()
        test = getattr(owner, method)
        if set_up := getattr(owner, "setup_method", None):
            set_up(*[test] * (set_up.__code__.co_argcount - 1))
    if isinstance(result := test(), CoroutineType):
        import_module("asyncio").run(result)
    return None


def _failure(source: str, names: dict[str, Any]) -> str | None:
    try:
        exec(source, names)
    except SystemExit as error:
        return "the tests failed" if error.code else None
    except Lost:
        raise
    except BaseException as error:  # pytest's failures are no `Exception`.
        return f"{type(error).__name__}: {error}"[:200].removesuffix(": ")
    return None


def tests(helpers: str, setup: str, cases: list[str], entry_point: str | None, channel: int) -> None:
    """Run each case against the solution. Print a JSON list with each one's failure, or null if it passed.

    Nothing is printed if the solution ends before the tests do.
    """
    verdicts = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # What a test prints must not be taken for the verdict.
    names, peer = _new_module("__main__"), Peer(channel, LIMITED_USE)
    names["__run_test__"] = _run_test
    exec(helpers, names)
    wanted = _solution_names([setup, *cases], names, entry_point)
    try:
        defined = peer.answer()
        _new_module(SOLUTION)["__getattr__"] = lambda name: _imported(peer, defined, wanted, name)
        names |= {name: peer.ask("get", name) for name in sorted(wanted) if name in defined}
        exec(setup, names)
    except Exception as error:
        failures = [f"{type(error).__name__}: {error}"[:200]] * len(cases)
        return print(json.dumps(failures), file=verdicts, flush=True)
    print(json.dumps([_failure(case, names) for case in cases]), file=verdicts, flush=True)


def _imported(peer: Peer, defined: list[str], wanted: set[str], name: str) -> Any:
    """Answer `from solution import name`. A star imports only what the tests have left to the solution."""
    if name == "__all__":
        return sorted(wanted.intersection(defined))
    if name.startswith("__") or name not in defined:
        raise AttributeError(name)
    return peer.ask("get", name)
