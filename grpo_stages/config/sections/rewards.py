"""The kinds of reward. A new kind is a class here and a case in `stages/common/reward_values.py`."""

from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field

from ..fields import CountOrZero, Location, Section
from ..paths import function_path
from .judges import Function, LlmJudge
from .models import ModelOrName
from .sandbox import UnitTests

SCORE_COLUMNS = ("rollout_id", "reward", "correct", "label", "step", "end_token", "text")


class RewardSource(Section):
    """Every entry of `rewards` has these settings. See docs/reference/rewards.md."""

    is_learned: ClassVar[bool] = False  # A model computes it, so it may be hacked and may differ by rounding.

    kind: str
    """The kind of reward."""
    name: Annotated[str, Field(pattern=r"^\w+$")] | None = None
    """The name of its column among the scores. The default is the kind, or the function's name."""
    weight: float = 1.0
    """Its factor in the total reward."""

    @property
    def score_column(self) -> str:
        """The name of its column among the scores."""
        return self.name or self.kind


class MathAnswerReward(RewardSource):
    """Gives 1 if the rollout's final answer equals the reference answer as mathematics, and otherwise 0."""

    kind: Literal["math_answer"] = "math_answer"
    """The kind of reward."""


class ExactMatchReward(RewardSource):
    """Gives 1 if the rollout's answer is the same text as the reference answer, and otherwise 0."""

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
    """Calls one of your own functions. It also takes the settings of a function as `judge`."""

    kind: Literal["function"]
    """The kind of reward."""
    per_step: bool = False
    """Whether the function returns a reward for each reasoning step, and not one for the whole rollout."""

    @property
    def score_column(self) -> str:
        """The name of its column among the scores."""
        is_taken = self.function_name in SCORE_COLUMNS
        return self.name or (f"{self.function_name}_function" if is_taken else self.function_name)


class LlmReward(RewardSource, LlmJudge):
    """Gives a language model's grade, from 0 to 1. It also takes the settings of a `judge` of this kind."""

    kind: Literal["llm"]
    """The kind of reward."""


class UnitTestsReward(RewardSource, UnitTests):
    """Gives 1 if the rollout's code passes its tests. It takes the settings of a `judge` of this kind."""

    kind: Literal["unit_tests"]
    """The kind of reward."""


class EnvironmentReward(RewardSource):
    """Gives what the environment's `get_reward` returns. List it only to change its weight."""

    kind: Literal["environment"]
    """The kind of reward."""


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
    | LlmReward
    | UnitTestsReward
    | EnvironmentReward
    | LearnedReward
    | ClassifierReward,
    Field(discriminator="kind"),
]


def _of_function(entry: object) -> object:
    is_function = callable(entry) or (isinstance(entry, str) and (":" in entry or entry.endswith(".py")))
    return {"kind": "function", "path": entry} if is_function else entry


RewardOrFunction = Annotated[Reward, BeforeValidator(_of_function), Location(function_path)]
