"""Asking each of the config's reward sources about a batch, in training and in evaluation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Protocol, Self

from ....storage import Artifact, Difference
from ...config import Config, Reward, Section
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
from .scores import weighted_sum
from .stored_rewards import model_score_keys

ModelReward = kinds.ClassifierReward | kinds.LearnedReward
REWARD_LOCATIONS = VERIFIER_LOCATIONS | {"rewards": {"__all__": FUNCTION_LOCATIONS | {"model": True}}}


def function_sources(config: Config) -> dict[str, str]:
    """Return the name and the current hash of each reward function, by its score column."""
    return {r.score_column: source_id(r) for r in config.rewards if isinstance(r, kinds.FunctionReward)}


class Scoring(Section):
    """The settings with which a step's rollouts get their rewards."""

    rewards: tuple[Reward, ...]
    sources: dict[str, str]  # Score column -> name and hash of its function.
    verifier: Verifier
    max_new_tokens: int
    step_delimiter: str

    @classmethod
    def of(cls, config: Config) -> Self:
        """Take these settings from a config, with the current hash of each reward function's file."""
        return cls(
            rewards=config.rewards,
            sources=function_sources(config),
            verifier=Verifier.of(config),
            max_new_tokens=config.sampling.max_new_tokens,
            step_delimiter=config.process.delimiter,
        )


def may_round_scores(artifact: Artifact, difference: Difference) -> bool:
    """Allow rounding in a model's own column, and in the total if it is the sum of the stored columns."""
    rewards = Scoring.model_validate(
        artifact.manifest.settings.get("scoring", artifact.manifest.settings)
    ).rewards
    if difference.column != "reward":
        return any(reward.is_learned and reward.score_column == difference.column for reward in rewards)
    return all(row["reward"] in (None, weighted_sum(rewards, row)) for row in artifact.rows("scores"))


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
    model_scores: Mapping[str, float] = field(default_factory=dict)  # What the models have scored before.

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
            case kinds.ClassifierReward() | kinds.LearnedReward():
                return self._of_model(reward)

    def _score(self, reward: ModelReward, places: Sequence[int]) -> list[RewardValue]:
        context, outputs = self.context, [self.outputs[place] for place in places]
        if isinstance(reward, kinds.ClassifierReward):
            classifier = context.reward_models.classifier(reward.score_column, self.scoring_models)
            return model_values(context, classifier, outputs, reward.max_tokens, reward.sigmoid)
        assert self.reward_model is not None
        batch, delimiter = self.batch.take(places), self.settings.step_delimiter
        return learned_values(context, self.reward_model, batch, outputs, reward.sigmoid, delimiter)

    def _of_model(self, reward: ModelReward) -> list[RewardValue]:
        """Return a model's scores. It is run only on the texts that it has not scored before."""
        model = self.scoring_models if isinstance(reward, kinds.ClassifierReward) else self.reward_model
        keys = model_score_keys(reward.model_dump(mode="json"), model.id if model else None, self.batch)
        by_step = model is not None and model.manifest.settings.get("step_delimiter") is not None
        known = {} if by_step else self.model_scores  # The rewards of reasoning steps are not remembered.
        new = [place for place, key in enumerate(keys) if key not in known]
        values = iter(self.context.with_models(partial(self._score, reward, new)) if new else ())
        return [RewardValue(known[key]) if key in known else next(values) for key in keys]

    def columns(self, rewards: Sequence[Reward]) -> dict[str, list[RewardValue]]:
        """Return each source's values, by its score column.

        The models come last, since they must wait until the stage beside this one leaves the device.
        """
        in_order = sorted(rewards, key=lambda reward: reward.is_learned)
        values = {reward.score_column: self.values_of(reward) for reward in in_order}
        return {reward.score_column: values[reward.score_column] for reward in rewards}
