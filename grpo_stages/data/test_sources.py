"""Finding the tests in Python source, as HumanEval, pytest and unittest do, without running it."""

import ast
import re
import warnings
from collections.abc import Iterator

from .columns import RowError

FORMS = 'Give a list of assert statements, a test file, or a list of {"input": ..., "output": ...}'
_Function = ast.FunctionDef | ast.AsyncFunctionDef
_ONLY_DEFINE = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Import, ast.ImportFrom, ast.Assign)
_RUNNER = re.compile(r"\b(?:unittest|pytest)\.main\(|TextTestRunner")


def parsed(source: str) -> ast.Module:
    """Parse a test's source, or raise a `RowError`."""
    try:
        with warnings.catch_warnings(action="ignore"):  # Old data sets have escapes such as "\d".
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError) as error:
        raise RowError(f"has a test that is not Python ({error}): {source[:80]!r}. {FORMS}") from error


def can_fail(source: str) -> bool:
    """Say whether the source may test something, as definitions and docstrings do not."""
    return any(
        any(isinstance(node, ast.Call) for node in ast.walk(statement))
        if isinstance(statement, ast.Expr)
        else not isinstance(statement, _ONLY_DEFINE)
        for statement in parsed(source).body
    )


def _is_test(node: ast.stmt, own_arguments: int) -> bool:
    if not isinstance(node, _Function) or not node.name.startswith("test"):
        return False
    decorators = " ".join(map(ast.unparse, node.decorator_list))
    if re.search(r"\b(?:skip|xfail|expectedFailure)\b", decorators):
        return False
    if len(node.args.args) - len(node.args.defaults) > own_arguments and "patch" not in decorators:
        raise RowError(f"has the test {node.name}, which takes arguments. Write it without any")
    return True


def _lineage(node: ast.ClassDef, earlier: dict[str, list[ast.ClassDef]]) -> list[ast.ClassDef]:
    return [node, *(each for base in node.bases for each in earlier.get(ast.unparse(base), ()))]


def _calls(tree: ast.Module, entry_point: str | None) -> Iterator[str]:
    """Yield a statement that runs each test which the file leaves to its runner."""
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    classes: dict[str, list[ast.ClassDef]] = {}
    for node in tree.body:
        if isinstance(node, ast.ClassDef):
            lineage = classes[node.name] = _lineage(node, classes)
            bases = " ".join(ast.unparse(base) for each in lineage for base in each.bases)
            if node.name.startswith("Test") or "TestCase" in bases:
                methods = (each for owner in lineage for each in owner.body if isinstance(each, _Function))
                names = dict.fromkeys(each.name for each in methods if _is_test(each, 1))
                yield from (f"__run_test__({node.name}, {name!r})" for name in names)
        elif not isinstance(node, _Function) or node.name in used:
            continue
        elif node.name == "check" and node.args.args:
            if not entry_point:
                raise RowError(
                    "has a `check` function, but no `entry_point` that names what to check. Add it"
                )
            yield f"check({entry_point})"
        elif _is_test(node, 0):
            yield f"__run_test__({node.name})"


def cases_in(source: str, entry_point: str | None) -> list[str]:
    """Return a source for each test in a file. Statements that are not in a test are returned as they are.

    The file's own call of a runner is dropped, since it may not report a failure.
    """
    tree = parsed(source)
    if not (calls := list(_calls(tree, entry_point))):
        return [source]
    tree.body = [each for each in tree.body if not _RUNNER.search(ast.unparse(each))]
    return [f"{ast.unparse(tree)}\n{call}\n" for call in calls]
