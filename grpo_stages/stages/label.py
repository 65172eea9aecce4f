"""Ask the judge about a few chosen rollouts, within the run's budget, and estimate the true score."""

import math
import random
from collections.abc import Collection, Sequence
from itertools import chain, cycle, islice
from typing import Literal

from ...storage import Artifact
from ..algorithms.label_choice import candidates, within_budget
from ..algorithms.true_score import Tally
from ..config import Config, HumanJudge, Section
from ..core.rollouts import Rollouts
from ..data.prompt_table import PromptTable
from ..rewards.judges.questions import question_keys
from ..rewards.outputs import NAN
from ..rewards.verifier import Verifier
from .common.budget import Budget, sizes_of_test_sets
from .common.judging import VERIFIER_LOCATIONS, judge, reward_inputs
from .common.sampling import GroupSettings, sample_groups
from .stage import Stage, StageContext, Summary

_COLUMNS = [
    *("rollout_id", "group_id", "prompt_id", "completion", "completion_ids", "finish_reason", "opens_think")
]


class Settings(Section):
    """The settings of the `label` stage."""

    budget: Budget
    groups: GroupSettings  # The size is that of the sets that are labelled together.
    choice: Literal["random", "favourites"]
    verifier: Verifier


def settings(config: Config) -> Settings:
    """Take this stage's settings from a config that has `labels`."""
    assert config.labels is not None
    verifier, whole = Verifier.of(config), config.sampling.group_size
    size = whole if verifier.ranks else min(config.labels.per_group, whole)
    groups = GroupSettings.of(config, group_size=size)
    return Settings.pick(config.labels, budget=Budget.of(config), groups=groups, verifier=verifier)


def _due(context: StageContext, budget: Budget, prompts: Artifact, before: Summary) -> float:
    """Return how many questions the run may have asked by the end of this stage.

    What is left of the budget is spread evenly over the steps that are left, also after `advance` adds some.
    """
    planned = context.runtime.planned_steps
    total = budget.for_labels(planned, sizes_of_test_sets(prompts), earlier=context.runtime.earlier)
    if not context.address.step:  # These labels are for a reward model that has none yet.
        return before["due"] + budget.initial_share * max(0, total - before["due"])
    steps = context.steps_done(budget.steps_per_round) - before["steps"]
    return before["due"] + max(0, total - before["due"]) * steps / max(steps, planned - before["steps"])


def _first_rollouts(
    context: StageContext, groups: GroupSettings, policy: Artifact, table: PromptTable, count: int
) -> Rollouts:
    """Sample a reward model's first rollouts, outside any step. Only those to be labelled are sampled."""
    size = math.ceil(count / groups.group_size)
    order = random.Random(context.seed).sample(range(len(table)), min(size, len(table)))
    batch = sample_groups(context, policy, table, table.take([*islice(cycle(order), size)]), groups)
    batch.write(context.draft, "rollouts")
    return batch


def _with_scores(rollouts: Artifact, scores: Artifact) -> Rollouts:
    """Read a step's rollouts, with the reward model's score of each if it is a reward."""
    batch = Rollouts.read(rollouts, columns=_COLUMNS)
    for reward in scores.manifest.settings["rewards"]:
        if reward["kind"] == "reward_model":
            batch.score = scores.table("scores")[reward["name"] or reward["kind"]].to_pylist()
    return batch


def _identity(labels: Artifact) -> str:
    return Verifier.model_validate(labels.manifest.settings["verifier"]).identity


def _choose(
    context: StageContext,
    settings: Settings,
    batch: Rollouts,
    table: PromptTable,
    room: int,
    known: Collection[str],
) -> Rollouts:
    """Return the rollouts to label."""
    verifier, members = settings.verifier, dict[str, list[int]]()
    for index, group_id in enumerate(batch.group_id):
        members.setdefault(group_id, []).append(index)
    is_informed = settings.choice == "favourites" and bool(context.address.step)
    scores = [score or 0.0 for score in batch.score] if is_informed else None
    sets = candidates([*members.values()], settings.groups.group_size, scores, random.Random(context.seed))

    def questions_of(indices: list[int]) -> list[str]:
        return question_keys(reward_inputs(batch.take(indices), table), by_text=True, ranks=verifier.ranks)

    steps_done = context.steps_done(verifier.steps_per_round)
    may_cut = steps_done in (0, context.runtime.planned_steps) and not verifier.ranks
    chosen = list(within_budget(sets, room, may_cut, questions_of, known))
    labelled = batch.take(chain.from_iterable(each.indices for each in chosen))
    labelled.is_random = [each.is_random for each in chosen for _ in each.indices]
    labelled.question = [question for each in chosen for question in each.questions]
    return labelled


def run(
    context: StageContext,
    settings: Settings,
    *,
    prompts: Artifact,
    policy: Artifact | None = None,
    rollouts: Sequence[Artifact] = (),
    scores: Sequence[Artifact] = (),
    previous: Artifact | None = None,
) -> Summary:
    """Write the labels of some of the `rollouts`, or else of new rollouts from the `policy`.

    `previous` is this stage's last artifact, whose summary says how much of the budget has been spent.
    """
    table, verifier = context.pinned.prompts(prompts), settings.verifier
    start = context.runtime.earlier.steps
    before: Summary = previous.summary if previous else {"due": 0.0, "spent": 0, "steps": start}
    due = _due(context, settings.budget, prompts, before)
    room = math.floor(round(due, 6)) - before["spent"] if table.has_answers or verifier.judge else 0
    if policy is not None:
        batch = _first_rollouts(context, settings.groups, policy, table, room)
    else:
        batch = Rollouts.concat(list(map(_with_scores, rollouts, scores)))
    is_new_judge = previous is not None and _identity(previous) != verifier.identity
    known = context.labelling.questions(None if is_new_judge else previous)
    labelled = _choose(context, settings, batch, table, room, known)
    judge(context, labelled, table, verifier)
    # A question without a label is not known later on. It has cost a call only if a program answered None.
    answered = labelled.where(label is not None for label in labelled.label)
    has_not_failed = labelled.where(error in (None, NAN.error) for error in labelled.label_error)
    paid = set((answered if isinstance(verifier.judge, HumanJudge) else has_not_failed).question)
    bought = sum(question not in known for question in paid)
    labelled.question = [
        None if label is None else question
        for question, label in zip(labelled.question, labelled.label, strict=True)
    ]
    labelled.write(context.draft, "labels")

    is_same_round = previous is not None and previous.address.round == context.address.round
    tally = Tally(**before["tally"]) if is_same_round else Tally()
    if not verifier.ranks:
        groups = answered.where(answered.is_random).groups()
        tally = tally.plus([label or 0.0 for label in group.label] for group in groups)
    return {
        "is_new_judge": is_new_judge,
        "asked": len(labelled),
        "labelled": len(answered),
        "spent": before["spent"] + bought,
        "due": due,
        "steps": context.steps_done(verifier.steps_per_round),
        "tally": tally._asdict(),
        # The estimate covers the round so far.
        **dict(zip(("true_score", "true_score_low", "true_score_high"), tally.estimate(), strict=True)),
    }


LABEL = Stage(
    "label",
    run,
    settings,
    ("sampler", "tools", "scorer", "labelling"),
    locations=VERIFIER_LOCATIONS,
    runs_in_background=lambda address, _: bool(address.step),  # Before the first step, it samples.
)
