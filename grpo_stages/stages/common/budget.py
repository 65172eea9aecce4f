"""How many questions a run with `labels` may ask for its reward model, beside those it must ask anyway."""

import math
from collections.abc import Sequence
from typing import Self

from ....storage import Artifact, UserError
from ...config import Config, Function, LlmJudge, Section, added
from ...config.runtime import EarlierRounds

INITIAL_SHARE, INITIAL_SHARE_IF_FROZEN = 0.2, 0.8
NONE = EarlierRounds()


def sizes_of_test_sets(prompts: Artifact) -> list[int]:
    """Return the number of prompts in each of the run's test sets."""
    return [file.rows or 0 for name, file in prompts.manifest.files.items() if name.startswith("test")]


class Budget(Section):
    """The settings from which the number of questions follows."""

    share: float
    limit: int | None
    initial_share: float
    rollouts_per_step: int
    steps_per_round: int
    paid_rewards: int  # How many of the rewards ask a judge about every rollout.
    max_prompts: int
    questions_per_test_prompt: int
    evaluations_per_round: int = added(1)

    @classmethod
    def of(cls, config: Config) -> Self:
        """Take these settings from a config. Without `labels`, only the fixed questions have a meaning."""
        labels, model, judge = config.labels, config.reward_model, config.acting_judge
        initial = labels.initial_share if labels else None
        if model is None or (initial is None and (model.pairs or not model.initial_prompts)):
            initial = 0.0
        elif initial is None:
            initial = INITIAL_SHARE if model.retrain else INITIAL_SHARE_IF_FROZEN
        evaluates = judge is not None and not (isinstance(judge, Function) and judge.ranks)
        others = [r for r in config.heldout_rewards if isinstance(r, LlmJudge) and not config.is_judge(r)]
        return cls(
            share=labels.effective_share if labels else 1.0,
            limit=labels.limit if labels else None,
            initial_share=initial,
            rollouts_per_step=config.rollouts_per_step,
            steps_per_round=config.steps_per_round,
            paid_rewards=sum(isinstance(each, LlmJudge) or config.is_judge(each) for each in config.rewards),
            max_prompts=config.evaluation.max_prompts,
            questions_per_test_prompt=(1 + config.evaluation.samples) * (evaluates + len(others)),
            evaluations_per_round=1 + sum(map(config.evaluates_after, range(1, config.steps_per_round))),
        )

    def for_evaluation(self, steps: int, test_sizes: Sequence[int], earlier: EarlierRounds = NONE) -> int:
        """Return the questions of all evaluations, in a run of this many steps."""
        prompts = sum(min(size, self.max_prompts) for size in test_sizes)
        rounds = (steps - earlier.steps) // self.steps_per_round
        evaluations = (earlier.next_round == 0) + rounds * self.evaluations_per_round
        return earlier.questions + evaluations * prompts * self.questions_per_test_prompt

    def for_rewards(self, steps: int) -> int:
        """Return the questions of the rewards that are judges."""
        return self.paid_rewards * steps * self.rollouts_per_step

    def for_labels(
        self, steps: int, test_sizes: Sequence[int], spent: int = 0, earlier: EarlierRounds = NONE
    ) -> int:
        """Return how many questions the whole run may choose.

        Raise a `UserError` if the others, with those that it has already `spent`, pass the limit.
        """
        rollouts = earlier.budgeted_rollouts + (steps - earlier.steps) * self.rollouts_per_step
        by_share = math.floor(round(self.share * rollouts, 6))
        if self.limit is None:
            return by_share
        evaluation, rewards = (
            self.for_evaluation(steps, test_sizes, earlier),
            self.for_rewards(steps - earlier.steps),
        )
        if evaluation + rewards > self.limit:
            also = f", and the rewards ask about {rewards:,} more" if rewards else ""
            raise UserError(
                f"labels.limit is {self.limit:,}, but evaluation alone asks about {evaluation:,} "
                f"rollouts{also}. Raise the limit, or lower evaluation.max_prompts, "
                "evaluation.samples or rounds."
            )
        if not rewards and evaluation + spent > self.limit:
            raise UserError(
                f"labels.limit is {self.limit:,}, but the run has bought {spent:,} labels, and evaluation "
                f"asks about {evaluation:,} rollouts in its planned rounds. Nothing is lost: raise "
                f"labels.limit to {evaluation + spent:,}, or further to buy more labels."
            )
        return min(by_share, self.limit - evaluation - rewards)
