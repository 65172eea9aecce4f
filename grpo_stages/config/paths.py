"""Making a config's paths absolute. A name that could be a hub id is a path only if that path exists."""

import os
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, Field

from ...storage import UserError
from ...storage.buckets.locations import BucketPath
from .fields import Location, Name
from .inline import INLINE, as_path


def file_path(text: str, base: Path) -> str:
    """Return the absolute form of a path that is relative to `base`. A bucket's address stays as it is."""
    if place := BucketPath.parse(text):
        return str(place)
    return os.path.normpath(base / os.path.expanduser(text))  # noqa: PTH111 (Path's raises on ~nobody)


def path_or_name(text: str, base: Path) -> str:
    """Return an absolute path if the text is one, and otherwise the text, which is then a hub id."""
    path = file_path(text, base)
    is_path = text.startswith((".", "~")) or ":/" in text or os.path.exists(path)  # noqa: PTH110 (Path's raises on a long name)
    return path if is_path else text


def function_path(text: str, base: Path) -> str:
    """Make the file in `file.py:name` absolute. A module that lies under `base` becomes its file."""
    location, colon, name = (text, "", "") if text.endswith(".py") else text.rpartition(":")
    if INLINE.fullmatch(location):
        return text
    if BucketPath.parse(location):
        raise UserError(
            f"Code is not loaded from a bucket. Install {text} on each machine, and name it there."
        )
    if location.endswith(".py"):
        return f"{file_path(location, base)}{colon}{name}"
    module = base / f"{location.replace('.', '/')}.py"
    return f"{module}:{name}" if module.is_file() else text


AS_PATH = BeforeValidator(as_path)
ModelName = Annotated[Name, Location(path_or_name)]
FunctionPath = Annotated[
    str, Field(pattern=r"^(.+\.py(:\w+)?|[\w.]+:\w+)$"), AS_PATH, Location(function_path)
]
