"""Measure the policy on held-out prompts, by the verifier and by every reward source.

Each prompt gets one greedy rollout, and `evaluation.samples` more for Pass@K and similar rates.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ...storage import Artifact, Difference, PrunedError, Row, UserError, first_line
from ..algorithms.means import mean
from ..config import Config, LlmJudge, Reward, added
from ..core.log import log
from ..core.rollouts import Rollouts
from ..data.prompt_table import PromptTable
from ..rewards.outputs import RewardValue
from ..rewards.verifier import Verifier
from .common.conversations import TurnSettings
from .common.judging import judge, report_errors, reward_inputs, trainer_state
from .common.model_rewards import learned_values
from .common.rates import rate_rows
from .common.reward_values import REWARD_LOCATIONS, RewardSources, function_sources
from .common.sampling import DecodingSettings, GroupSettings, length_summary, sample_groups
from .common.scores import score_rows, weighted_sum
from .stage import Stage, StageContext, Summary

MIN_JUDGED_SHARE = 0.5  # With values for fewer of the rollouts, no accuracy or reward is given.


class Settings(DecodingSettings):
    """The settings of the `evaluate` stage."""

    max_prompts: int
    samples: int
    temperature: float
    max_new_tokens: int
    verifier: Verifier
    turns: TurnSettings | None = added(None)
    rewards: tuple[Reward, ...] = added(())
    sources: dict[str, str] = added({})  # Score column -> name and hash of its function.
    step_delimiter: str = added("\n")
    is_frozen: bool = added(False)  # The policy will not be trained, so it is loaded without its optimizer.


def settings(config: Config) -> Settings:
    """Take this stage's settings from the config. The temperature defaults to that of training."""
    temperature = config.evaluation.temperature or config.sampling.temperature
    if isinstance(config.judge, LlmJudge):  # Accuracy needs each rollout's own grade, and not its rank.
        config = config.model_copy(update={"judge": config.judge.model_copy(update={"ranks": False})})
    return Settings.pick(
        config.evaluation,
        config.sampling,
        temperature=temperature,
        verifier=Verifier.of(config),
        turns=TurnSettings.of(config, repeats_tasks=True),
        rewards=config.heldout_rewards,
        sources=function_sources(config),
        step_delimiter=config.process.delimiter,
    )


@dataclass
class _Measurement:
    """Samples and scores the rollouts of one evaluation."""

    context: StageContext
    settings: Settings
    policy: Artifact
    reward_model: Artifact | None
    scoring_models: Artifact | None
    scores: dict[str, Row] = field(default_factory=dict)  # By rollout id.
    errors: list[Row] = field(default_factory=list)

    @property
    def rewards(self) -> list[Reward]:
        return [each for each in self.settings.rewards if each.kind != "reward_model" or self.reward_model]

    def _values(self, sources: RewardSources, reward: Reward) -> list[RewardValue]:
        """Ask a source. A test set may lack what a reward function needs, which must not stop the run."""
        try:
            return sources.values_of(reward)
        except UserError as error:
            if reward.kind != "function" or isinstance(error, PrunedError):
                raise
            return [RewardValue(None, f"failed ({first_line(error)[:300]})")] * len(sources.outputs)

    def _score(self, batch: Rollouts, table: PromptTable, labels: list[RewardValue] | None) -> None:
        context, verifier, outputs = self.context, self.settings.verifier, reward_inputs(batch, table)
        progress = trainer_state(context, context.steps_done(verifier.steps_per_round))
        sources = RewardSources(
            context, self.settings, batch, outputs, labels, progress, self.reward_model, self.scoring_models
        )
        columns = {reward.score_column: self._values(sources, reward) for reward in self.rewards}
        for name, values in columns.items():
            self.errors += [] if values is labels else report_errors(name, outputs, values)
        self.scores |= {row["rollout_id"]: row for row in score_rows(batch, self.rewards, columns)}

    def _sample(self, table: PromptTable, name: str, size: int, temperature: float, tag: str) -> Rollouts:
        settings = self.settings
        groups = GroupSettings.pick(settings, group_size=size, temperature=temperature)
        prompts = table.shuffled(0, settings.max_prompts) if size else []
        tag = tag if name == "test" else f"{name}-{tag}"
        return sample_groups(self.context, self.policy, table, prompts, groups, tag, settings.is_frozen)

    def sample(self, table: PromptTable, name: str) -> tuple[Rollouts, Rollouts]:
        """Return the greedy rollouts and the sampled rollouts of one test set, the latter with any scores."""
        greedy = self._sample(table, name, 1, 0, "g")
        samples = self._sample(table, name, self.settings.samples, self.settings.temperature, "s")
        if self.reward_model is not None and self.settings.samples:
            values = learned_values(self.context, self.reward_model, samples, reward_inputs(samples, table))
            samples.score = [value.number for value in values]
        return greedy, samples

    def judge(self, batch: Rollouts, table: PromptTable, name: str) -> None:
        """Give a test set's rollouts their verdicts, and note their rewards."""
        context, verifier = self.context, self.settings.verifier
        labels = None if verifier.ranks else judge(context, batch, table, verifier)
        self.errors += [
            {"rollout_id": rollout_id, "source": verifier.kind, "error": error}
            for rollout_id, error in zip(batch.rollout_id, batch.label_error, strict=True)
            if error
        ]
        batch.test_set = [name] * len(batch)
        if batch and self.rewards:
            self._score(batch, table, labels)

    def _rows(self, batch: Rollouts) -> list[Row]:
        return [self.scores[name] for name in batch.rollout_id] if self.rewards else []

    def figures(self, greedy: Rollouts, samples: Rollouts) -> Summary:
        """Return a test set's accuracies and rewards.

        `fixed_reward` leaves out the run's own reward model, which changes from round to round.
        """
        rows, fixed = self._rows(greedy), [each for each in self.rewards if each.kind != "reward_model"]
        scored = self._rows(samples or greedy)
        return {
            "prompts": len(greedy) - greedy.correct.count(None) or len(greedy),
            "accuracy": _mean_of_most(greedy.correct),
            "sampled_accuracy": _mean_of_most(samples.correct),
            "reward": _mean_of_most([row["reward"] for row in rows]),
            "fixed_reward": _mean_of_most(
                [None if row["reward"] is None else weighted_sum(fixed, row) for row in scored]
            ),
            "sources": {
                each.score_column: mean(row[each.score_column] for row in rows) for each in self.rewards
            },
        }


def _mean_of_most(values: Sequence[float | None]) -> float | None:
    return mean(values) if len(values) - values.count(None) >= MIN_JUDGED_SHARE * len(values) else None


def run(
    context: StageContext,
    settings: Settings,
    *,
    policy: Artifact,
    prompts: Artifact,
    reward_model: Artifact | None = None,
    scoring_models: Artifact | None = None,
) -> Summary:
    """Write the rollouts, rewards and rates of every test set. A `reward_model` also ranks for best-of-K."""
    measurement = _Measurement(context, settings, policy, reward_model, scoring_models)
    splits = {"test": "test"} | {name: f"test_{name}" for name in prompts.summary["named_tests"]}
    tables = {name: context.pinned.prompts(prompts, split) for name, split in splits.items()}
    results = context.with_models(lambda: {name: measurement.sample(tables[name], name) for name in tables})
    for name, batches in results.items():  # Training goes on meanwhile.
        for batch in batches:
            measurement.judge(batch, tables[name], name)
    parts = dict(results)  # Prompts that were held out of several sources are also measured source by source.
    places = [tables["test"].sources(batch.prompt_id) for batch in results["test"]]
    for source in places[0]:
        greedy, samples = (
            batch.take(own.get(source, [])) for batch, own in zip(results["test"], places, strict=True)
        )
        parts[f"test/{source}"] = greedy, samples
    verifier, main = settings.verifier, results["test"][0]
    rates = [
        row for name, part in parts.items() for row in rate_rows(name, *part, settings.samples, verifier)
    ]
    if any(not 0 <= (label or 0) <= 1 for label in main.label):
        log.warning("The judge grades outside 0 to 1. Accuracy counts every grade from 0.5 up as correct.")
    greedy, samples = (Rollouts.concat(batches) for batches in zip(*results.values(), strict=True))
    figures = {name: measurement.figures(*part) for name, part in parts.items()}
    summary = figures.pop("test") | length_summary(main) | {"test_sets": figures}
    verdicts = [*greedy.correct, *samples.correct]
    if context.version < 3:  # Those versions counted prompts without a verdict too.
        sampled = mean(results["test"][1].correct)
        summary |= {"accuracy": mean(main.correct), "sampled_accuracy": sampled, "prompts": len(main)}
    elif (verifier.judge and not verifier.ranks) or any(each is not None for each in verdicts):
        judged = len(main) - main.correct.count(None)
        summary |= {"prompts": judged, "rollouts": len(verdicts), "unjudged": verdicts.count(None)}
    greedy.write(context.draft, "rollouts")
    samples.write(context.draft, "samples")
    if columns := [each.score_column for each in measurement.rewards]:
        context.draft.write_table("scores", list(measurement.scores.values()), columns)
        context.draft.write_table("errors", measurement.errors)
    context.draft.write_table("rates", rates)
    context.draft.write_table("metrics", [summary])
    return summary


def _may_round(artifact: Artifact, difference: Difference) -> bool:
    """Allow rounding in the models' scores, and in the totals and rates that depend on them."""
    if difference.file == "scores.parquet":
        rewards = Settings.model_validate(artifact.manifest.settings).rewards
        return any(each.is_learned and difference.column in (each.score_column, "reward") for each in rewards)
    is_ranked = "reward_model" in artifact.manifest.inputs
    return is_ranked and (difference.column == "score" or difference.file == "rates.parquet")


EVALUATE = Stage(
    "evaluate",
    run,
    settings,
    ("sampler", "tools", "scorer", "reward_models"),
    version=4,
    locations=REWARD_LOCATIONS,
    is_optional=True,
    may_round=_may_round,
    files_of_answers=("rates.parquet",),  # The majority vote.
    trims_memory=True,
    runs_in_background=lambda address, _: address.round > 0,  # A judge must work before training begins.
)
