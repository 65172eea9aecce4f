"""Build the reward model's training mix from newly labelled rollouts and a replay of earlier examples."""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, chain, islice, pairwise
from typing import Literal

from ...storage import Artifact, Row
from ...storage.disk_list import DiskList
from ..algorithms.label_choice import is_held_out
from ..algorithms.replay import draw_evenly, replay_count
from ..config import Config, Section, added
from ..config.sections.reward_model import HELDOUT_SHARE
from ..core.rollouts import Rollouts
from ..data.preference_pairs import as_labels
from ..data.prompt_table import PromptTable
from .common.judging import RIGHT_FROM
from .common.reward_examples import Reply, example, given_examples, group_examples
from .common.reward_samples import (
    SAMPLE_LOCATIONS,
    SampleSettings,
    gather_samples,
    heldout_count,
    is_labelled,
    with_prompts,
)
from .protocols import Corrections
from .stage import Stage, StageContext, Summary


class Settings(Section):
    """The settings of the `reward_data` stage."""

    sampling: SampleSettings
    loss: str
    step_labels: Literal["hard", "soft"]
    replay_fraction: float
    replay_of: Literal["mix", "history"]
    history: Literal["replay", "all"] = added("replay")
    targets: Literal["verdicts", "grades"] = added("verdicts")
    heldout_share: float = added(HELDOUT_SHARE)


def settings(config: Config) -> Settings:
    """Take this stage's settings from a config that has a reward model. Some defaults depend on `labels`."""
    model = config.reward_model
    assert model is not None
    return Settings.pick(
        model,
        sampling=SampleSettings.of(config),
        step_labels=config.process.labels,
        history=model.history or ("all" if config.labels else "replay"),
        targets=model.targets or ("grades" if config.labels else "verdicts"),
    )


def _hold_out(batch: Rollouts, is_held: Callable[[str], bool]) -> tuple[Rollouts, Rollouts]:
    """Split the rollouts that have labels, by prompt id, into those to train on and those to measure on."""
    batch = batch.where(label is not None for label in batch.label)
    held = list(map(is_held, batch.prompt_id))
    return batch.where(not each for each in held), batch.where(held)


def _held_prompts(settings: Settings, table: PromptTable, prompt_ids: Sequence[str]) -> Callable[[str], bool]:
    """Return the test of whether one of these prompts is held out.

    Without a budget, the verifier's labels train on every prompt but `heldout_prompts`, so only those can be.
    """
    sampling = settings.sampling
    is_sampled = not sampling.verifier.has_budget and is_labelled(sampling, table)
    own = table.by_id(prompt_ids) if is_sampled else {}
    held = {row["prompt_id"] for row in table.shuffled(0, heldout_count(sampling, table))} if own else set()
    return lambda each: each in held if each in own else is_held_out(each, settings.heldout_share)


def _corrected(batch: Rollouts, corrections: Corrections) -> Rollouts:
    """Give each text the label that was last imported for it, in place of the one that it has."""
    found = [corrections.get(text) for text in zip(batch.prompt_id, batch.completion, strict=True)]
    if any(found):
        batch.label = [new.label if new else old for new, old in zip(found, batch.label, strict=True)]
        batch.correct = [
            new.label >= RIGHT_FROM if new else old for new, old in zip(found, batch.correct, strict=True)
        ]
    return batch


def _given_pairs(
    context: StageContext, settings: Settings, policy: Artifact, prompts: Artifact
) -> tuple[Iterator[Row], Rollouts]:
    """Return the examples of the config's preference pairs, and the pairs that are held out."""
    sampled_ids: set[str] = set()
    if not settings.sampling.verifier.has_budget:
        sampling, table = (
            settings.sampling.model_copy(update={"initial_prompts": 0}),
            context.pinned.prompts(prompts),
        )
        sampled_ids = set(
            gather_samples(context, sampling, policy, table, (), (), is_first=True)[1].prompt_id
        )
    share = settings.heldout_share * (context.version > 2)  # Earlier versions held no pair out.
    if all(is_held_out(pair["prompt_id"], share) for pair in prompts.stream("pairs")):
        share = 0
    numbered = enumerate(prompts.stream("pairs"))
    held = [
        label
        for number, pair in numbered
        if is_held_out(pair["prompt_id"], share)
        for label in as_labels(pair, f"pair-{number}")
    ]
    pairs = (
        pair
        for pair in prompts.stream("pairs")
        if pair["prompt_id"] not in sampled_ids and not is_held_out(pair["prompt_id"], share)
    )
    return given_examples(pairs, settings.loss), Rollouts.of_rows(held)


def _step_examples(context: StageContext, labels: Artifact, table: PromptTable, kind: str) -> list[Row]:
    """Make an example of each rollout up to the end of a labelled step. Held-out ones are stored apart."""
    steps = [step for step in labels.rows("labels") if step["hard_label"] is not None]
    held = [step for step in steps if step["heldout"]]
    heldout = Rollouts.read(labels, "heldout").by_id([step["rollout_id"] for step in held])
    heldout.completion = [step["prefix"] for step in held]
    heldout.correct = [step["hard_label"] for step in held]
    heldout.label = [float(step["hard_label"]) for step in held]
    heldout.write(context.draft, "heldout")
    rows = table.by_id(step["prompt_id"] for step in steps)
    return [
        rows[step["prompt_id"]]
        | example(Reply(step["rollout_id"], step["prefix"], step["hard_label"]))
        | {"target": float(step[f"{kind}_label"])}
        for step in steps
        if not step["heldout"]
    ]


def _replayed(
    context: StageContext, settings: Settings, history: Sequence[Artifact], fresh: int, is_new_model: bool
) -> Iterator[Row]:
    """Yield all or a random draw of the earlier fresh examples, which come first in their tables."""
    sizes = [artifact.summary["fresh"] for artifact in history]
    if settings.history == "all" or is_new_model:
        for artifact, size in zip(history if fresh or is_new_model else (), sizes, strict=False):
            yield from (row | {"replayed": True} for row in islice(artifact.stream("examples"), size))
        return
    wanted = replay_count(fresh, sum(sizes), settings.replay_fraction, settings.replay_of)
    starts = [0, *accumulate(sizes)]
    drawn = draw_evenly([range(*span) for span in pairwise(starts)], wanted, random.Random(context.seed))
    places = dict.fromkeys(drawn, 0)  # An example's number among all earlier ones -> its index in `stored`.
    with DiskList[Row](context.draft.path) as stored:
        for artifact, span in zip(history if drawn else (), pairwise(starts), strict=False):
            for number, row in zip(range(*span), artifact.stream("examples"), strict=False):
                if number in places:
                    places[number] = stored.append(row)
        yield from (stored[place] | {"replayed": True} for place in places.values())


def _write(
    context: StageContext,
    settings: Settings,
    examples: Iterable[Row],
    history: Sequence[Artifact],
    corrections: Corrections,
    is_new_model: bool,
) -> Summary:
    counts, place = {"fresh": 0, "replayed": 0}, str(context.address).rpartition("/")[0]

    def is_current(row: Row) -> bool:
        """Say whether no label was imported for an example's texts after it was made."""
        found = (
            corrections.get((row["prompt_id"], row[side])) for side in ("completion", "rejected_completion")
        )
        return all(each.round <= row["source_round"] for each in found if each)

    def mix() -> Iterator[Row]:
        for number, fresh in enumerate(examples):
            counts["fresh"] += 1
            yield fresh | {
                "example_id": f"{place}:{number}",
                "source_round": context.address.round,
                "replayed": False,
            }
        for replayed in filter(
            is_current, _replayed(context, settings, history, counts["fresh"], is_new_model)
        ):
            counts["replayed"] += 1
            yield replayed

    context.draft.stream_table("examples", mix())
    return counts


def run(
    context: StageContext,
    settings: Settings,
    *,
    policy: Artifact,
    prompts: Artifact,
    rollouts: Sequence[Artifact] = (),
    scores: Sequence[Artifact] = (),
    history: Sequence[Artifact] = (),
    labels: Artifact | None = None,
    chosen: Sequence[Artifact] = (),
    imported: Artifact | None = None,
    new_model: Artifact | None = None,
) -> Summary:
    """Write the fresh examples, then the replayed ones, and what the reward model is measured on.

    The fresh examples come from step `labels`, from `imported` labels, from the rollouts that were `chosen`
    for the judge, or else from all `rollouts`. `history` holds this stage's earlier artifacts. Without any,
    the user's preference pairs take the place of the last. A `new_model` gets the whole history.
    """
    table, generator = context.pinned.prompts(prompts), random.Random(context.seed)
    held = [
        Rollouts.read(last, "heldout_labels") for last in history[-1:] if "heldout_labels" in last.table_names
    ]
    given: Iterable[Row] = ()
    corrections = context.labelling.corrections(context.address.round)
    batches: Iterable[Rollouts] = ()
    is_sampled = not (chosen or settings.sampling.verifier.has_budget or (imported and history))
    if labels is not None:
        given = _step_examples(context, labels, table, settings.step_labels)
    elif not history and "pairs" in prompts.table_names:
        given, pairs = _given_pairs(context, settings, policy, prompts)
        held.append(pairs)
    elif is_sampled:
        steps, _ = gather_samples(
            context, settings.sampling, policy, table, rollouts, scores, is_first=not history
        )
        batches = (with_prompts(step, table) for step in steps)
    if imported is not None:
        batch = Rollouts.read(imported, "labels")
        batch.correct = [(label or 0) >= RIGHT_FROM for label in batch.label]
        batch = batch.by_id([*dict.fromkeys(batch.rollout_id)])  # The last label of each rollout counts.
        replaced = set(zip(batch.prompt_id, batch.completion, strict=True))
        held = [
            each.where(text not in replaced for text in zip(each.prompt_id, each.completion, strict=True))
            for each in held
        ]
        trained, measured = _hold_out(batch, _held_prompts(settings, table, batch.prompt_id))
        batches, held = chain(batches, [trained or batch]), [*held, measured] if trained else held
    if chosen:
        batch = with_prompts(Rollouts.concat([Rollouts.read(each, "labels") for each in chosen]), table)
        trained, measured = _hold_out(batch, _held_prompts(settings, table, ()))
        batches, held = chain(batches, [trained]), [*held, measured]
    if heldout := Rollouts.concat(held):
        _corrected(heldout, corrections).write(context.draft, "heldout_labels")
    groups = (group for batch in batches for group in _corrected(batch, corrections).groups())
    sampled = (
        each for group in groups for each in group_examples(group, settings.loss, settings.targets, generator)
    )
    # After a fork has changed the loss, the parent's examples have the wrong form.
    alike = [
        each for each in history if each.manifest.settings["loss"] == settings.loss or context.version < 3
    ]
    return _write(context, settings, chain(given, sampled), alike, corrections, new_model is not None)


REWARD_DATA = Stage(
    "reward_data",
    run,
    settings,
    ("sampler", "tools", "scorer", "labelling"),
    version=3,
    locations=SAMPLE_LOCATIONS,
)
