"""The kinds of reward. A new kind is a class here and a case in `stages/score.py`."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field, JsonValue

from ..fields import CountOrZero, MayChange, Positive, Section, Shorthand
from ..paths import FunctionPath
from .models import ModelOrName

SCORE_COLUMNS = ("rollout_id", "reward", "correct", "label", "step", "end_token", "text")


class Function(Shorthand):
    """One of your own functions, and the limits on one call of it. One string stands for its `path`."""

    path: FunctionPath
    """The function, as `file.py:name` or `module:name`. A file alone stands for its `compute_score`."""
    kwargs: dict[str, JsonValue] = {}
    """Further arguments that every call is given."""
    timeout_seconds: MayChange[Positive] = 120.0
    """The most time that one call may take."""
    memory_mb: MayChange[Annotated[int, Field(ge=128)]] = 4096
    """The most memory that the function's process may use."""
    on_error: MayChange[Literal["stop", "skip"]] = "stop"
    """What a failure does: `stop` the run, or `skip` the rollout and leave it unscored."""

    @property
    def location(self) -> str:
        """The file or module that holds the function."""
        return self.path if self.path.endswith(".py") else self.path.rpartition(":")[0]

    @property
    def function_name(self) -> str:
        """The function's name in that file or module."""
        return "compute_score" if self.path.endswith(".py") else self.path.rpartition(":")[2]


class RewardSource(Section):
    """Every entry of `rewards` has these settings. See docs/rewards.md."""

    is_learned: ClassVar[bool] = False  # A model computes it, so it may be hacked and may differ by rounding.

    kind: str
    """The kind of reward."""
    name: Annotated[str, Field(pattern=r"^\w+$")] | None = None
    """The name of its column among the scores. The default is the kind, or the function's name."""
    weight: float = 1.0
    """Its factor in the total reward."""

    @property
    def column(self) -> str:
        """The name of its column among the scores."""
        return self.name or self.kind


class MathAnswerReward(RewardSource):
    """Gives 1 if the rollout's final answer equals the gold answer as mathematics, and otherwise 0."""

    kind: Literal["math_answer"] = "math_answer"
    """The kind of reward."""


class ExactMatchReward(RewardSource):
    """Gives 1 if the rollout's answer is the same text as the gold answer, and otherwise 0."""

    kind: Literal["exact_match"]
    """The kind of reward."""
    ignore_case: bool = False
    """Whether upper and lower case count as the same."""


class FormatReward(RewardSource):
    """Gives 1 if the rollout is one `<think>` block and then one `<answer>` block, and otherwise 0."""

    kind: Literal["format"]
    """The kind of reward."""


class LengthReward(RewardSource):
    """Gives minus the rollout's distance from a target length, as a share of `sampling.max_new_tokens`."""

    kind: Literal["length"]
    """The kind of reward."""
    target: CountOrZero = 0
    """The length, in tokens, that gets the highest reward."""


class FunctionReward(RewardSource, Function):
    """Calls one of your own functions. It also takes the same settings as `judge`."""

    kind: Literal["function"]
    """The kind of reward."""
    per_step: bool = False
    """Whether the function returns a reward for each reasoning step, and not one for the whole rollout."""

    @property
    def column(self) -> str:
        """The name of its column among the scores."""
        is_taken = self.function_name in SCORE_COLUMNS
        return self.name or (f"{self.function_name}_function" if is_taken else self.function_name)


class LearnedReward(RewardSource):
    """Gives the score of the run's own reward model, which the `reward_model` section describes."""

    is_learned = True

    kind: Literal["reward_model"]
    """The kind of reward."""
    sigmoid: bool = False
    """Whether the score is squeezed between 0 and 1."""


class ClassifierReward(RewardSource):
    """Gives the score of a pretrained sequence classifier, which is never trained."""

    is_learned = True

    kind: Literal["classifier"]
    """The kind of reward."""
    model: ModelOrName
    """The classifier."""
    label: str | None = None
    """The class to reward. The default is the second of two."""
    sigmoid: bool = False
    """Whether the reward is that class's probability, and not its log-odds."""
    max_tokens: Annotated[int, Field(ge=8)] = 2048
    """The most tokens that it reads. A longer input loses its start."""


Reward = Annotated[
    MathAnswerReward
    | ExactMatchReward
    | FormatReward
    | LengthReward
    | FunctionReward
    | LearnedReward
    | ClassifierReward,
    Field(discriminator="kind"),
]
