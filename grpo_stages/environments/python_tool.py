"""The ready-made `python` tool, which runs the policy's code in the sandbox."""

from collections.abc import Callable

from ..config import CodeLimits
from ..rewards.sandbox.programs import run_program

SHOWN_CHARACTERS = 2000  # Of the output, and of the errors.


def _shortened(text: str) -> str:
    half = SHOWN_CHARACTERS // 2
    return text if len(text) <= SHOWN_CHARACTERS else f"{text[:half]}\n[...]\n{text[-half:]}"


def python_tool(limits: CodeLimits) -> Callable[[str], str]:
    """Return the tool. Its docstring is what the policy is told about it."""

    def python(code: str) -> str:
        """Run a Python program, and return what it prints. Nothing is kept from one call to the next.

        Args:
            code: The program.
        """
        output, errors, failure = run_program(limits, code)
        parts = [_shortened(output), _shortened(errors), f"The program {failure}." if failure else ""]
        return "\n".join(part.rstrip() for part in parts if part.strip()) or "The program printed nothing."

    return python
