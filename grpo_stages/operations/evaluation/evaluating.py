"""Running an evaluation. It is a small run of its own, which for a run's policy is a fork of that run."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import pyarrow.compute as pc

from ....storage import Artifact, RunFolder, RunRecord, UserError
from ....storage.buckets.locations import cache_folder
from ....storage.files import hash_value
from ....storage.labelling import Waiting
from ....storage.manifest import phase_fields
from ...config import Config
from ...config.loading import ConfigSource, Overrides, override_texts
from ...data.local_files import contents_digest, is_at_hand
from ...plan import Run
from ...stages import evaluate as evaluate_stage
from ...stages import model, prompts
from ...stages.scoring_models import SCORING_MODELS
from ..opening import OpenRun
from ..phases import phase_of, start_of
from .results import Evaluation, PerPrompt, evaluation_of, paired_difference, per_prompt
from .subjects import Subject, configs_of, subjects_of


def _prompt_settings(config: Config) -> prompts.Settings:
    settings = prompts.settings(config)
    by_gold = any(each.kind in ("math_answer", "exact_match") for each in config.rewards)
    needs = settings.needs.model_copy(update={"is_evaluation": True, "needs_gold": by_gold})
    return settings.model_copy(update={"needs": needs, "pairs": None})


PROMPTS = replace(prompts.PROMPTS, settings=_prompt_settings)
# A frozen policy needs no optimizer state.
EVALUATE = replace(
    evaluate_stage.EVALUATE,
    settings=lambda config: evaluate_stage.settings(config).model_copy(update={"is_frozen": True}),
)


def _of_model(run: Run) -> None:
    policy = run(model.MODEL, 0)
    run(EVALUATE, 0, policy=policy, prompts=run(PROMPTS, 0, model=policy))


def _of_run(subject: Subject, config: Config, run: Run) -> None:
    parent, stage, own = subject.run, subject.stage, subject.own_config()
    assert parent and stage and own
    round, first = stage.address.round + 1, parent.artifacts("model")[0]
    scoring_models, pinned = parent.newest("scoring_models", round - 1), parent.newest("prompts", round - 1)
    if model.settings(config).new_since(model.settings(own)).models:
        scoring_models = run(SCORING_MODELS, round, 0, previous=scoring_models or first)
    is_shown_alike = (config.data, config.tools, config.environment) == (own.data, own.tools, own.environment)
    if not (pinned and pinned.summary["test"] and is_shown_alike):
        pinned = run(PROMPTS, round, 0, model=first)
    trained = [each for each in parent.artifacts("reward_train") if each.address.order <= stage.address.order]
    kept = [each for each in trained if each.has_folder("reward_model")][-1:]
    reward_model = trained[-1] if own.reward_model and kept and not kept[0].is_pruned else None
    inputs = {"reward_model": reward_model, "scoring_models": scoring_models}
    run(EVALUATE, round, 0, policy=subject.policy, prompts=pinned, **inputs)


def _overlap(subject: Subject, evaluated: Artifact) -> list[str]:
    """Return a warning if the run's training prompts include some of those that were evaluated."""
    pinned = (
        subject.run.newest("prompts", subject.stage.address.round) if subject.run and subject.stage else None
    )
    ids = evaluated.table("rollouts", ["prompt_id"])["prompt_id"].unique()
    count = pc.sum(pc.is_in(ids, pinned.table("train", ["prompt_id"])["prompt_id"])).as_py() if pinned else 0
    return [f"{count:,} of these prompts are among the run's training prompts."] if count else []


def _identity(subject: Subject, config: Config) -> str:
    """Return a hash of what is evaluated, on what, and how."""
    files = [
        config.model.name if subject.run is None else "",
        *(s.path or "" for s in config.data.by_key.values()),
    ]
    digests = [contents_digest(path) for path in dict.fromkeys(files) if is_at_hand(path)]
    settings = EVALUATE.settings(config).model_dump(mode="json"), config.data.model_dump(mode="json")
    return hash_value([subject.name, subject.stage and subject.stage.id, digests, settings, config.seed])[:16]


def _record(subject: Subject, config: Config, folder: RunFolder, identity: str) -> RunRecord:
    if subject.run is None or subject.stage is None:
        return RunRecord(**phase_fields([phase_of(config)]), rounds=0, evaluates=identity)
    round = subject.stage.address.round
    phases = [
        *(each for each in subject.run.record().phases if each.first_round <= round),
        phase_of(config, round + 1),
    ]
    parent = subject.run.as_parent_of(folder, start_of(round + 1))
    return RunRecord(**phase_fields(phases), rounds=round, parent=parent, evaluates=identity)


def _evaluate(
    subject: Subject, config: Config, into: str | None, drive: Callable[[OpenRun], None]
) -> tuple[Evaluation, PerPrompt]:
    identity = _identity(subject, config)
    folder = RunFolder(into or cache_folder() / "evaluations" / identity)
    if subject.run and folder.path.resolve().is_relative_to(subject.run.path.resolve()):
        raise UserError(f"{folder} is inside the run itself, which is never changed. Give a new folder.")
    with folder.locked():
        if folder.exists() and folder.record().evaluates != identity:
            is_blank = folder.record().is_evaluation and not any(folder.path.glob("round-*/**/*.parquet"))
            if not is_blank:
                raise UserError(f"{folder} holds another run or evaluation. Give a new folder.")
        folder.write_record(_record(subject, config, folder, identity))
        plan = partial(_of_run, subject, config) if subject.run else _of_model
        drive(OpenRun(folder, config, folder.record().rounds, plan))
        if waiting := Waiting.of(folder):
            raise UserError(waiting.describe(folder))
        artifact = folder.artifacts("evaluate")[-1]
        values, policy = per_prompt(artifact), subject.policy
        result = evaluation_of(artifact, values, subject.name, str(policy.address) if policy else None)
        result.warnings += _overlap(subject, artifact)
        if into is None:  # Only the verdicts stay, so that none is bought twice.
            for address in reversed([each for each in folder.addresses() if not folder.inherits(each)]):
                folder.remove(address)
    return result, values


def evaluate(
    models: Sequence[str | Path],
    data: str | Path | None,
    addresses: Sequence[str],
    overrides: Overrides,
    config: ConfigSource | None,
    into: str | Path | None,
    drive: Callable[[OpenRun], None],
) -> Evaluation:
    """Evaluate one model or two. `drive` runs the stages of an open run."""
    subjects = subjects_of(models, addresses)
    configs = configs_of(subjects, config, data, override_texts(overrides))
    endings = [""] if len(subjects) == 1 else ["/first", "/second"]
    (first, values), *others = (
        _evaluate(subject, own, f"{into}{ending}" if into else None, drive)
        for subject, own, ending in zip(subjects, configs, endings, strict=True)
    )
    for second, own_values in others:
        first.other, first.difference = second, paired_difference(values, own_values)
    return first
