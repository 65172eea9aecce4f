"""Why a call failed, and whether it is worth making again."""

import sys
import traceback
from pathlib import Path
from typing import Literal, NamedTuple

_OURS = str(Path(__file__).parent)
# These come from a mistake in the code, and not from a service that is having a bad minute.
_MISTAKES = (ArithmeticError, AssertionError, AttributeError, ImportError, NameError, SyntaxError, TypeError)


class Problem(NamedTuple):
    """A failed call. The text is a sentence without its subject, such as "took more than 5 s"."""

    text: str
    # A `passing` failure may be over after a pause, and a `lasting` one will not. A `slow` call has used up
    # its time, and an `unusable` reply has been paid for. A `refused` call, such as one with a wrong key,
    # stops the run whatever `on_error` says.
    kind: Literal["passing", "lasting", "slow", "unusable", "refused"] = "lasting"
    wait_seconds: float = 0.0  # The pause that a server has asked for.

    @classmethod
    def of(cls, error: BaseException) -> "Problem":
        """Describe an exception, with the line of the user's code that raised it."""
        if isinstance(error, SystemExit):
            return cls(f"exited with code {error.code}")
        frames = traceback.extract_tb(error.__traceback__)[:]
        frames = [frame for frame in frames if not frame.filename.startswith((_OURS, "<"))]
        libraries = (sys.prefix, sys.base_prefix)
        own = [frame for frame in frames if not frame.filename.startswith(libraries)] or frames
        place = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
        text = f"raised {type(error).__name__}: {str(error)[:500]}{place}"
        return cls(text, "lasting" if isinstance(error, _MISTAKES) else "passing")
