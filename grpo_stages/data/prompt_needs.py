"""What the rest of a config asks of its prompts."""

from typing import Literal, Self

from ..config import Config, Section, added


class PromptNeeds(Section):
    """What the rest of the config asks of the prompts."""

    gold: Literal["math_answer", "exact_match"]  # The reward whose check reads the reference answers.
    needs_gold: bool  # Whether there must be a column of reference answers.
    keeps_unreadable: bool  # Whether some reward can score a prompt whose reference answer is unreadable.
    needs_solutions: bool
    max_new_tokens: int
    evaluation_prompts: int
    tests_columns: tuple[str, ...] = added(())  # The columns that hold unit tests.
    has_environment: bool = added(False)  # Its `reset` reads the whole row, and may supply the prompt.
    is_evaluation: bool = added(False)  # Only the test sets are read, as nothing is trained.

    @classmethod
    def of(cls, config: Config) -> Self:
        """Work out the needs from a config's rewards, reward model, method, warm start and evaluation."""
        kinds = {reward.kind for reward in config.rewards}
        by_gold = kinds & {"math_answer", "exact_match"}
        needs_labels = config.reward_model and config.reward_model.pairs is None
        unlabelled = config.acting_judge is None and (needs_labels or config.algorithm.recipe.needs_verdicts)
        return cls(
            gold="exact_match" if by_gold == {"exact_match"} else "math_answer",
            needs_gold=bool(by_gold or unlabelled),
            keeps_unreadable=not by_gold
            or bool(kinds & {"function", "unit_tests", "environment"})
            or len(by_gold) > 1,
            needs_solutions=config.sft is not None or config.algorithm.recipe.data == "solutions",
            max_new_tokens=config.sampling.max_new_tokens,
            evaluation_prompts=config.evaluation.max_prompts,
            tests_columns=tuple(dict.fromkeys(each.column for each in config.unit_tests)),
            has_environment=config.environment is not None,
        )
