"""The verifier, which says whether a rollout is right. It labels reward-model data and measures accuracy."""

from typing import Literal, Self

from ..config import Config, Function, Section
from ..config.sections.rewards import ExactMatchReward, MathAnswerReward
from .functions.function_source import source_id


class Verifier(Section):
    """The settings that say which check is the verifier. `Scorer.labels` applies it."""

    kind: Literal["judge", "math_answer", "exact_match"]
    steps_per_round: int  # This is needed to compute the `global_step` that a judge is given.
    ignore_case: bool = False
    judge: Function | None = None
    judge_source: str | None = None

    @classmethod
    def of(cls, config: Config) -> Self:
        """Choose a config's verifier.

        It is the judge if there is one, else exact match if that is the only answer reward, and else the
        answer checker.
        """
        steps = config.steps_per_round
        if config.judge is not None:
            return cls(
                kind="judge", steps_per_round=steps, judge=config.judge, judge_source=source_id(config.judge)
            )
        exact = [reward for reward in config.rewards if isinstance(reward, ExactMatchReward)]
        if exact and not any(isinstance(reward, MathAnswerReward) for reward in config.rewards):
            return cls(kind="exact_match", steps_per_round=steps, ignore_case=exact[0].ignore_case)
        return cls(kind="math_answer", steps_per_round=steps)
