"""Asking each of the config's reward sources about a batch, in training and in evaluation."""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from ....storage import Artifact
from ...config import Config, Reward
from ...config.sections import rewards as kinds
from ...core.rollouts import Rollouts
from ...environments.protocols import ENVIRONMENT_REWARD
from ...rewards import rules
from ...rewards.functions.function_source import source_id
from ...rewards.judges.questions import Grader
from ...rewards.outputs import RewardInput, RewardValue, TrainerState
from ...rewards.scorer import as_value, environment_values
from ...rewards.verifier import Verifier
from ..stage import StageContext
from .judging import FUNCTION_LOCATIONS, VERIFIER_LOCATIONS
from .model_rewards import learned_values, model_values
from .reasoning_steps import ReasoningStep, steps_of

REWARD_LOCATIONS = VERIFIER_LOCATIONS | {"rewards": {"__all__": FUNCTION_LOCATIONS | {"model": True}}}


def function_sources(config: Config) -> dict[str, str]:
    """Return the name and the current hash of each reward function, by its score column."""
    return {r.score_column: source_id(r) for r in config.rewards if isinstance(r, kinds.FunctionReward)}


class RewardSettings(Protocol):
    """The settings that reward sources read, which `score` and `evaluate` both have."""

    @property
    def verifier(self) -> Verifier:
        """The run's verifier."""

    @property
    def sources(self) -> dict[str, str]:
        """The result of `function_sources`."""

    @property
    def max_new_tokens(self) -> int:
        """The most tokens in a rollout."""

    @property
    def step_delimiter(self) -> str:
        """The text that ends a reasoning step."""


@dataclass
class RewardSources:
    """A batch, with all that any reward source needs to score it."""

    context: StageContext
    settings: RewardSettings
    batch: Rollouts
    outputs: list[RewardInput]
    labels: list[RewardValue] | None  # The verifier's, if it has been asked about the batch.
    progress: TrainerState
    reward_model: Artifact | None
    scoring_models: Artifact | None

    @cached_property
    def steps(self) -> list[list[ReasoningStep]]:
        """The reasoning steps of each rollout."""
        return steps_of(self.context.pinned.tokenizer, self.batch, self.settings.step_delimiter)

    def values_of(self, reward: Reward) -> list[RewardValue]:
        """Return one source's value for each rollout."""
        context, outputs, verifier = self.context, self.outputs, self.settings.verifier
        match reward:
            case kinds.MathAnswerReward() if verifier.kind == reward.kind and self.labels is not None:
                return self.labels
            case kinds.MathAnswerReward() | kinds.ExactMatchReward():
                return context.scorer.by_gold(reward, verifier, outputs)
            case kinds.FormatReward():
                return [as_value(rules.has_format(output)) for output in outputs]
            case kinds.LengthReward():
                return [
                    RewardValue(rules.length_reward(o, reward.target, self.settings.max_new_tokens))
                    for o in outputs
                ]
            case kinds.FunctionReward():
                if reward.per_step:
                    pairs = zip(outputs, self.steps, strict=True)
                    outputs = [o._replace(steps=[step.text for step in own]) for o, own in pairs]
                grader = Grader(reward, self.settings.sources[reward.score_column])
                return context.scorer.ask(grader, verifier, outputs, self.progress)
            case kinds.LlmReward() | kinds.UnitTestsReward():
                return context.scorer.ask(Grader(reward), verifier, outputs, self.progress)
            case kinds.EnvironmentReward():  # A reply from the data set has had no environment.
                return environment_values(outputs, ENVIRONMENT_REWARD) or [RewardValue(None)] * len(outputs)
            case kinds.ClassifierReward():
                classifier = context.reward_models.classifier(reward.score_column, self.scoring_models)
                return model_values(context, classifier, outputs, reward.max_tokens, reward.sigmoid)
            case kinds.LearnedReward():
                assert self.reward_model is not None
                return learned_values(
                    context,
                    self.reward_model,
                    self.batch,
                    outputs,
                    reward.sigmoid,
                    self.settings.step_delimiter,
                )
