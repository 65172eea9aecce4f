"""Functions that are given as Python objects, as in a notebook.

Workers, resumes and audits need a file. One that has none is pickled into `inline/HASH.py`, which lies in the
cache and in each run that uses it.
"""

import base64
import hashlib
import inspect
import io
import re
import sys
import textwrap
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import CodeType
from typing import Any

from ...storage import RunFolder, UserError, first_line, flatten
from ...storage.buckets.locations import cache_folder
from ...storage.files import hash_file
from ...storage.record import Phase

UNNAMED = "function"  # The name of every lambda.
INLINE = re.compile(r"inline/([0-9a-f]{32})\.py")
_FILE = '''\
"""A function that was given to grpo-flow as a Python object, pickled with the values that it uses."""

{source}import base64, os, pickle, sys

assert sys.version_info[:2] == {version}, "it was defined in Python {version[0]}.{version[1]}, and needs that"
sys.path.append(os.getcwd())
globals()[{name!r}] = pickle.loads(base64.b64decode({pickled!r}))
'''


def _pickled(function: object) -> bytes:
    import cloudpickle

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            # A cell has another file name in each kernel, which must not make its function a new one.
            if isinstance(value, CodeType):
                return self.dispatch_table[CodeType](value.replace(co_filename="<inline>", co_firstlineno=1))
            return super().reducer_override(value)

    Pickler(buffer := io.BytesIO()).dump(function)
    return buffer.getvalue()


def path_of(function: Callable[..., Any]) -> str:
    """Return the `file.py:name` under which a worker finds this function or class."""
    named = getattr(function, "func", function)  # A `partial` has its function's name.
    name = re.sub(r"\W", "", getattr(named, "__name__", type(named).__name__).replace("<lambda>", UNNAMED))
    module = sys.modules.get(getattr(function, "__module__", ""))
    file = getattr(module, "__file__", None) or ""
    if (
        module
        and module.__name__ != "__main__"
        and getattr(module, name, None) is function
        and file.endswith(".py")
    ):
        return f"{Path(file).absolute()}:{name}"
    try:
        pickled = base64.b64encode(_pickled(function)).decode()
    except Exception as error:  # Any object may refuse in its own way.
        raise UserError(
            f"The function {name} uses something that cannot be sent to a worker ({first_line(error)}). "
            "Create that inside the function, or put the function in a file and give it as file.py:name."
        ) from error
    source = ""
    with suppress(OSError, TypeError):
        source = (
            "".join(f"# {line}\n" for line in textwrap.dedent(inspect.getsource(named)).splitlines()) + "\n"
        )
    text = _FILE.format(
        source=source, version=tuple(sys.version_info[:2]), name=name, pickled=pickled
    ).encode()
    location = f"inline/{hashlib.sha256(text).hexdigest()[:32]}.py"
    _keep(location, text)
    return f"{location}:{name}"


def as_path(value: Any) -> Any:
    """Turn a function into its path, and leave any other value as it is."""
    return path_of(value) if callable(value) else value


def _keep(location: str, text: bytes) -> None:
    target = cache_folder() / location
    target.parent.mkdir(parents=True, exist_ok=True)
    (new := target.with_name(uuid.uuid4().hex)).write_bytes(text)
    new.replace(target)


def file_of(location: str) -> str:
    """Return the real place of a function's file, which for an inline one is in the cache."""
    return str(cache_folder() / location) if INLINE.fullmatch(location) else location


def store_functions(folder: RunFolder, phase: Phase) -> None:
    """Copy the inline functions that a phase's config names into the run."""
    paths = (value for _, value in flatten(phase.config) if isinstance(value, str))
    for location in {match[0] for path in paths if (match := INLINE.match(path))}:
        if not (folder.path / location).exists() and Path(file_of(location)).exists():
            folder.copy_in(Path(file_of(location)), folder.path / location)


def restore_functions(folder: RunFolder) -> None:
    """Copy the run's inline functions to the cache. Each is taken only if its name is its hash."""
    for path in folder.path.glob("inline/*.py"):
        location = f"inline/{path.name}"
        if not Path(file_of(location)).exists() and hash_file(path)[:32] == path.stem:
            _keep(location, path.read_bytes())
    if folder.inheritance:
        restore_functions(folder.inheritance.parent)
