"""The settings for running code that the policy wrote."""

from typing import Annotated, Any, Literal

from pydantic import Field

from ..fields import Count, MayChange, Name, Positive, Section


class CodeLimits(Section):
    """Whatever runs the policy's code has these settings. See docs/reference/code.md."""

    sandbox: MayChange[bool] = True
    """Whether the code runs inside bubblewrap. Without it, the code can do whatever you can."""
    cpu_seconds: Annotated[Positive, Field(le=86400)] = 5.0
    """The most processor time that one program may use, rounded up. A program that waits is stopped after
    three times as long."""
    program_memory_mb: Annotated[int, Field(ge=64, le=2**20)] = 1024
    """The most memory that one program may use, with all its processes."""
    max_processes: Annotated[Count, Field(le=2**16)] = 32
    """The most processes and threads that one program may have at once."""
    max_output_mb: Annotated[Positive, Field(le=2**20)] = 16.0
    """The most that one program may print, and the largest file that it may write."""
    max_concurrency: MayChange[Count | None] = None
    """How many programs run at once. The default is the number of cores."""


class UnitTests(CodeLimits):
    """Runs the rollout's Python code against its row's tests. See docs/reference/code.md."""

    kind: Literal["unit_tests"]
    """The kind of judge."""
    column: Name = "tests"
    """The column that holds the tests: a list of statements, a test file, or pairs of input and output."""
    partial_credit: bool = False
    """Whether the value is the share of the tests that pass. Otherwise it is 1 if all pass, and else 0."""

    @property
    def deciding(self) -> dict[str, Any]:
        """The settings on which a verdict depends."""
        return self.model_dump(include=UnitTests.model_fields.keys() - {"sandbox", "max_concurrency"})

    @property
    def ranks(self) -> bool:
        """Each rollout is tested by itself."""
        return False
