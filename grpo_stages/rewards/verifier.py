"""The verifier, which says whether a rollout is right. It labels reward-model data and measures accuracy."""

from functools import partial
from typing import Literal, Self

from ..config import Config, Function, Judge, Section, added
from ..config.sections.rewards import ExactMatchReward, MathAnswerReward
from .functions.function_source import source_id
from .judges.questions import Grader

# Increase it when `math_answer` or `exact_match` would give another verdict. An audit takes the verdicts of
# earlier versions as they were stored.
RULES_VERSION = 2


class Verifier(Section):
    """The settings that say which check is the verifier. `Scorer.labels` applies it."""

    kind: Literal["judge", "math_answer", "exact_match"]
    steps_per_round: int  # This is needed to compute the `global_step` that a judge is given.
    ignore_case: bool = False
    judge: Judge | None = None
    judge_source: str | None = None
    has_budget: bool = added(False)  # The config has `labels`.
    rules_version: int = added(1)

    @classmethod
    def of(cls, config: Config) -> Self:
        """Choose a config's verifier.

        It is the judge if there is one, else exact match if that is the only answer reward, and else the
        answer checker.
        """
        judge = config.acting_judge
        pick = partial(cls.pick, config, has_budget=config.labels is not None, rules_version=RULES_VERSION)
        if judge is not None:
            source = source_id(judge) if isinstance(judge, Function) else None
            return pick(kind="judge", judge=judge, judge_source=source)
        exact = [reward for reward in config.rewards if isinstance(reward, ExactMatchReward)]
        if exact and not any(isinstance(reward, MathAnswerReward) for reward in config.rewards):
            return pick(exact[0], kind="exact_match")
        return pick(kind="math_answer")

    @property
    def grader(self) -> Grader | None:
        """The judge, or None if the verifier checks reference answers."""
        return Grader(self.judge, self.judge_source) if self.judge else None

    @property
    def identity(self) -> str:
        """What decides its verdicts. It changes with a judge's code, and not with its limits."""
        return self.grader.identity if self.grader else f"{self.kind} {self.ignore_case}"

    def is_judge(self, grader: Grader) -> bool:
        """Say whether a function or a language model is this judge, whatever its role."""
        return self.grader is not None and self.grader.identity == grader.identity

    @property
    def ranks(self) -> bool:
        """Whether its labels only order the rollouts of a group, and do not say which are right."""
        return self.judge is not None and self.judge.ranks
