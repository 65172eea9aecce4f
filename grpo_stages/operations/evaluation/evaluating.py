"""Running an evaluation. It is a small run of its own, which for a run's policy is a fork of that run."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import pyarrow.compute as pc

from ....storage import Artifact, RunFolder, RunRecord, UserError
from ....storage.buckets.locations import cache_folder
from ....storage.files import hash_value
from ....storage.labelling import Waiting
from ....storage.record import phase_fields
from ...config import Config
from ...config.loading import ConfigSource, Overrides, override_texts
from ...data.local_files import contents_digest, is_at_hand
from ..opening import OpenRun
from ..phases import phase_of, start_of
from .plan import EVALUATE, evaluation
from .results import Evaluation, PerPrompt, evaluation_of, paired_difference, per_prompt
from .subjects import Subject, configs_of, subjects_of


def _pinned_prompts(subjects: Sequence[Subject], config: Config) -> Artifact | None:
    """Return the first run's own prompts, if it has a test set and the config asks for no other."""
    for subject in subjects:
        if subject.run and subject.stage and (own := subject.own_config()):
            pinned = subject.run.newest("prompts", subject.stage.address.round)
            is_alike = (config.data, config.tools, config.environment) == (
                own.data,
                own.tools,
                own.environment,
            )
            return pinned if pinned and pinned.summary["test"] and is_alike else None
    return None


def _warnings(subject: Subject, folder: RunFolder, evaluated: Artifact) -> Iterator[str]:
    """Yield what makes an evaluation's figures say less than they seem to."""
    ids, trained = evaluated.table("rollouts", ["prompt_id"])["prompt_id"].unique(), set()
    for pinned in subject.run.artifacts("prompts") if subject.run else ():
        if subject.stage and pinned.address.order <= subject.stage.address.order:
            trained.update(
                ids.filter(pc.is_in(ids, pinned.table("train", ["prompt_id"])["prompt_id"])).to_pylist()
            )
    if trained:
        yield f"{len(trained):,} of these prompts are among the run's training prompts."
    test = folder.input_of(evaluated, "prompts").summary["test"]
    if left_out := test["rows"] - test["kept"]:
        yield f"{left_out:,} row(s) were left out, as repeated, too long, empty or with no readable answer."
    kinds = [each["kind"] for each in evaluated.manifest.settings.get("rewards", ())]
    if "reward_model" in kinds and "reward_model" not in evaluated.manifest.inputs:
        yield "This policy comes with no reward model, so its reward leaves out the reward_model source."


def _identity(subject: Subject, config: Config, pinned: Artifact | None) -> str:
    """Return a hash of what is evaluated, on what, and how."""
    files = [
        config.model.name if subject.run is None else "",
        *(s.path or "" for s in config.data.by_key.values() if pinned is None),
    ]
    digests = [contents_digest(path) for path in dict.fromkeys(files) if is_at_hand(path)]
    settings = EVALUATE.settings(config).model_dump(mode="json"), config.data.model_dump(mode="json")
    return hash_value(
        [subject.name, [each and each.id for each in (subject.stage, pinned)], digests, settings, config.seed]
    )[:16]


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
    subject: Subject,
    config: Config,
    pinned: Artifact | None,
    into: str | None,
    drive: Callable[[OpenRun], None],
) -> tuple[Evaluation, PerPrompt]:
    identity = _identity(subject, config, pinned)
    folder = RunFolder(into or cache_folder() / "evaluations" / identity)
    if subject.run and folder.path.resolve().is_relative_to(subject.run.path.resolve()):
        raise UserError(f"{folder} is inside the run itself, which is never changed. Give a new folder.")
    with folder.locked():
        if folder.exists() and folder.record().evaluates != identity:
            is_blank = folder.record().is_evaluation and all(map(folder.inherits, folder.addresses()))
            if not is_blank:
                raise UserError(f"{folder} holds another run or evaluation. Give a new folder.")
        folder.write_record(_record(subject, config, folder, identity))
        plan = partial(evaluation, subject, config, pinned)
        drive(OpenRun(folder, config, folder.record().rounds, plan))
        if waiting := Waiting.of(folder):
            raise UserError(waiting.describe(folder))
        artifact = folder.artifacts("evaluate")[-1]
        values, policy = per_prompt(artifact), subject.policy
        result = evaluation_of(artifact, values, subject.name, str(policy.address) if policy else None)
        result.warnings += _warnings(subject, folder, artifact)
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
    pinned = _pinned_prompts(subjects, configs[0])
    endings = [""] if len(subjects) == 1 else ["/first", "/second"]
    (first, values), *others = (
        _evaluate(subject, own, pinned, f"{into}{ending}" if into else None, drive)
        for subject, own, ending in zip(subjects, configs, endings, strict=True)
    )
    for second, own_values in others:
        first.other, first.difference = second, paired_difference(values, own_values)
    return first
