"""What the turns of a conversation ask of tools, whether those really run or an audit has their results."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Protocol

from ..rewards.outputs import RewardInput, TrainerState

# `lost` means that the call ended its environment's process, so the rollout cannot go on.
Status = Literal["ok", "error", "timeout", "unknown_tool", "bad_arguments", "long_result", "lost"]
StoredRewards = dict[str, tuple[float | None, str | None]]  # A source's name -> its number and its error.
ENVIRONMENT_REWARD = "get_reward()"  # No score column can have this name.


class Start(NamedTuple):
    """A rollout that begins. `row` has the arguments of its environment's `reset`."""

    rollout_id: str
    environment: str  # Its name among several, or else empty.
    row: dict[str, Any]
    seed: int


class ToolCall(NamedTuple):
    """One call that the policy makes. `number` counts the calls of its rollout."""

    rollout_id: str
    number: int
    name: str
    arguments: Any
    seed: int


class Result(NamedTuple):
    """What the policy is told about a call, and how the call went."""

    text: str
    status: Status

    @classmethod
    def failed(cls, status: Status, text: str) -> "Result":
        """Word a failure as TRL does."""
        return cls(str({"error": text}), status)


class Tools(Protocol):
    """Runs tools and environments, for one set of rollouts at a time."""

    @property
    def max_rollouts(self) -> int | None:
        """The most rollouts that one set may have."""

    def begin(self, policy_id: str, starts: Sequence[Start]) -> list[str | None]:
        """Begin a set of rollouts, and return what each one's environment adds to its prompt."""

    def call(self, calls: Sequence[ToolCall]) -> list[Result]:
        """Make calls side by side. No two of them belong to the same rollout."""

    def finish(self, outputs: Sequence[RewardInput], progress: TrainerState) -> list[StoredRewards]:
        """End the set, and return the rewards that need each rollout's environment."""
