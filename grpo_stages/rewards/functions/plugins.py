"""A user's advantage function, loss or stage. It runs in the training process, with no worker."""

import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, Self

from ....storage import UserError, first_line
from ...config import Function, Section
from ...core.errors import UntrustedCodeError
from .function_host import import_location
from .function_source import source_id

_loaded_sources: dict[str, str] = {}


@lru_cache(maxsize=8)
def _load(path: str, source: str) -> Callable[..., Any]:
    function = Function(path=path)
    module = import_location(function.location)
    if _loaded_sources.get(path, source) != source and not function.location.endswith(".py"):
        importlib.reload(module)  # Python keeps an imported module, although its file has been edited.
    _loaded_sources[path] = source
    return getattr(module, function.function_name)


class Plugin(Section):
    """Such a function, as a stage's settings record it. Calling it calls the function."""

    path: str
    source: str  # The function's name and its file's hash, from `source_id`.

    @classmethod
    def of(cls, path: str | None) -> Self | None:
        """Find and hash the function at `path` without running it. Return None if there is no path."""
        return None if path is None else cls(path=path, source=source_id(Function(path=path)))

    def is_unchanged(self) -> bool:
        """Whether the function's file can still be found, and still has the recorded hash."""
        try:
            return source_id(Function(path=self.path)) == self.source
        except UserError:
            return False

    def loaded(self) -> Callable[..., Any]:
        """Return the function itself. An exception from loading it becomes a `UserError`."""
        with self._explained():
            return _load(self.path, source_id(Function(path=self.path)))

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        """Call the function, loading it if need be. An exception from it becomes a `UserError`."""
        with self._explained():
            return self.loaded()(*arguments, **named)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except Exception as error:
            raise self.mistake(f"raised {type(error).__name__}: {first_line(error)}") from error

    def mistake(self, problem: str) -> UserError:
        """Return the error for a fault of the function. `problem` continues a sentence after its path."""
        return UserError(
            f"{self.path} {problem}. Fix it and run the same command again: nothing committed is lost."
        )


def require_trust(is_trusted: bool, plugin: Plugin) -> None:
    """Refuse to run a run's own code for a command that only reads the run, unless the user allows it."""
    if not is_trusted:
        raise UntrustedCodeError(f"This would run the code in {plugin.path}, which needs --trust-code.")
