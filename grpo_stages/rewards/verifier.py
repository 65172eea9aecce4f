"""The verifier: what says whether an output is right. It labels reward-model data and measures accuracy."""

from typing import Literal, Self

from ..config import Config, Function, Section
from ..config.sections.rewards import ExactMatchReward, MathAnswerReward
from .functions.function_source import source_id


class Verifier(Section):
    kind: Literal["judge", "math_answer", "exact_match"]
    steps_per_round: int  # For the step count that a function is told.
    ignore_case: bool = False
    judge: Function | None = None
    judge_source: str | None = None

    @classmethod
    def of(cls, config: Config) -> Self:
        """The judge if there is one, else exact match if it is the only answer reward, else the checker."""
        steps = config.steps_per_round
        if config.judge is not None:
            return cls(
                kind="judge", steps_per_round=steps, judge=config.judge, judge_source=source_id(config.judge)
            )
        exact = [reward for reward in config.rewards if isinstance(reward, ExactMatchReward)]
        if exact and not any(isinstance(reward, MathAnswerReward) for reward in config.rewards):
            return cls(kind="exact_match", steps_per_round=steps, ignore_case=exact[0].ignore_case)
        return cls(kind="math_answer", steps_per_round=steps)
