"""The labelled rollouts from which a reward model learns, and those on which it is measured."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Self

from ....storage import Artifact
from ...config import Config, Section
from ...core.rollouts import Rollouts
from ...data.prompt_table import PromptTable
from ...rewards.verifier import Verifier
from ..stage import StageContext
from .judging import VERIFIER_LOCATIONS, judge
from .sampling import GroupSettings, sample_groups

MAX_HELDOUT_SHARE = 0.25
SAMPLE_LOCATIONS = {"sampling": VERIFIER_LOCATIONS}


class SampleSettings(Section):
    """The settings for rollouts that no training step provides: the held-out ones, and those of round 0."""

    groups: GroupSettings
    verifier: Verifier
    initial_prompts: int
    heldout_prompts: int

    @classmethod
    def of(cls, config: Config) -> Self:
        """Take these settings from a config that has a reward model."""
        groups = GroupSettings.of(config)
        return cls.pick(config.reward_model, groups=groups, verifier=Verifier.of(config))


def is_labelled(settings: SampleSettings, table: PromptTable) -> bool:
    """Say whether the verifier can label the rollouts of these prompts."""
    return table.has_answers or settings.verifier.kind == "judge"


def heldout_count(settings: SampleSettings, table: PromptTable) -> int:
    """Return how many prompts are held out in a run without a budget. They are the first by id."""
    return min(settings.heldout_prompts, int(MAX_HELDOUT_SHARE * len(table)))


def gather_samples(
    context: StageContext,
    settings: SampleSettings,
    policy: Artifact,
    table: PromptTable,
    rollouts: Sequence[Artifact],
    scores: Sequence[Artifact],
    more_columns: Sequence[str] = (),
    *,
    is_first: bool,
) -> tuple[Iterator[Rollouts], Rollouts]:
    """Return the labelled rollouts to train on, which are read a step at a time, and the held-out ones.

    For a reward model's first examples it samples rollouts itself, and stores them.
    From a step's stored rollouts it reads only the ids, the
    text, the labels and any `more_columns`.
    """

    def sample(start: int, stop: int, name: str, tag: str) -> Rollouts:
        chosen = table.shuffled(start, stop) if is_labelled(settings, table) else []
        batch = sample_groups(context, policy, table, chosen, settings.groups, tag)
        judge(context, batch, table, settings.verifier)
        batch.write(context.draft, name)
        return batch

    # The same prompts are held out in every round, so no reward model of the run has trained on them.
    count = heldout_count(settings, table)
    heldout = sample(0, count, "heldout", "heldout")
    columns = ["rollout_id", "group_id", "prompt_id", "completion", *more_columns]
    steps: Iterable[Rollouts] = (
        Rollouts.read(sampled, "rollouts", columns).join(scored, "scores", ["label", "correct"])
        for sampled, scored in zip(rollouts, scores, strict=True)
    )
    if is_first:
        steps = [sample(count, count + settings.initial_prompts, "rollouts", "g")]
    heldout_ids = set(heldout.prompt_id)
    return (batch.where(each not in heldout_ids for each in batch.prompt_id) for batch in steps), heldout


def with_prompts(batch: Rollouts, table: PromptTable) -> Rollouts:
    """Add the text of each rollout's prompt to a batch, and return it."""
    rows = table.by_id(batch.prompt_id)
    batch.prompt = [rows[prompt_id]["prompt"] for prompt_id in batch.prompt_id]
    batch.is_chat = [rows[prompt_id]["is_chat"] for prompt_id in batch.prompt_id]
    return batch
