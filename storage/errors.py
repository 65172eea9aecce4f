"""Errors whose message is all that a user needs: what went wrong, and how to fix it."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class GrpoFlowError(Exception):
    """The run cannot go on. The command line prints the message without a traceback."""

    exit_code = 1


class UserError(GrpoFlowError):
    """The user's input is wrong: a config, a file or an argument."""

    exit_code = 2


class RunInUseError(UserError):
    """Another process holds the run's lock."""


class DamagedRunError(GrpoFlowError):
    """A stored file is missing, or is not what its manifest says."""


class BucketDownError(GrpoFlowError):
    """A bucket's server gave no answer, or one that may be different later."""


class PrunedError(UserError):
    """The work needs a reward model that `prune` has deleted."""


def first_line(error: BaseException) -> str:
    """Return the first line of a library's error, or else its type's name, to quote in our messages."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def is_full_disk(error: Exception) -> bool:
    """Whether an error means that the disk is full, or that a quota or a file size limit was reached."""
    # The text is searched, since safetensors and tokenizers raise their own types that quote the OS error.
    return any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG))


@contextmanager
def explain_full_disk(folder: Path) -> Iterator[None]:
    """Turn a full-disk error inside the block into a `GrpoFlowError` that says how to go on."""
    try:
        yield
    except GrpoFlowError:
        raise
    except Exception as error:
        if not is_full_disk(error):
            raise
        raise GrpoFlowError(
            f"The disk is full: could not write to {folder} ({first_line(error)}). "
            "Nothing committed is lost. Free some space and run the same command again."
        ) from error
