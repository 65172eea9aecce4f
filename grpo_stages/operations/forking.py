"""Opening a fork, which is a run that reads every stage before some address from its parent.

A rerun is a fork that runs only one stage.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ...storage import Artifact, Comparison, Event, RunFolder, UserError
from ...storage.address import PINNED_MODELS, PINNED_PROMPTS, Address
from ...storage.comparison import compare
from ...storage.labelling import Waiting
from ..config import Config, build_config, stored_config
from ..config.fields import SettledAt
from ..config.lookup import marks_along
from ..execution.job import Job, StopWalk, walk
from ..rewards.functions.function_source import functions_of, source_id
from ..stages import model
from .opening import OpenRun, adopt, changed_settings, new_record
from .starting import settled


def _too_late(what: str, at: Address, earlier: Address | str) -> UserError:
    return UserError(f"{what} takes effect before {at}. To change it, fork at {earlier}.")


def _check_settings(parent: RunFolder, at: Address, old: Config, new: Config) -> None:
    """Raise a `UserError` if a changed setting has already taken effect before `at`."""
    changed = changed_settings(old, new)
    settled = [(Address.parse(mark.address), key) for key in changed for mark in marks_along(key, SettledAt)]
    for address, key in sorted(settled, key=lambda pair: pair[0].order):
        if address.order < at.order:
            raise _too_late(key, at, address)
    if "steps_per_round" in changed and at.position > (1, new.steps_per_round) and at.round > 0:
        raise _too_late("steps_per_round", at, "round-001/step-0001/sample")

    if (old.labels is None) != (new.labels is None):
        # A run without a budget has no `label` stage, and begins to ask its judge at the next one.
        first = Address(0, None, "label" if new.labels else "reward_data")
        first = first if new.reward_model else Address(1, 1, "score")
        if at.order > first.order:
            raise _too_late("`labels`", at, first)

    def iterates(config: Config) -> dict[str, bool | None]:
        retrains = config.reward_model.retrain if config.reward_model else None
        return {
            "algorithm.reset_reference": config.algorithm.resolved().reset_reference,
            "reward_model.retrain": retrains,
        }

    # If one of these were turned off later, the plan would go back to the model of round 0.
    for key, value in iterates(new).items():
        if value is False and iterates(old)[key] and at.order > Address(1, None, "checkpoint").order:
            is_default = key.startswith("algorithm") and new.algorithm.reset_reference is None
            what = f"{key}=false, which is {new.algorithm.name}'s default," if is_default else key
            raise _too_late(what, at, "round-001/checkpoint")
    if at == PINNED_MODELS:
        return
    pinned = model.settings(old).models
    for role, wanted in model.settings(new).models.items():
        if role not in pinned or wanted.model_copy(update={"setting": pinned[role].setting}) != pinned[role]:
            raise _too_late(wanted.setting, at, "round-000/model")
    if at != PINNED_PROMPTS:
        context = parent.require(PINNED_MODELS).summary["context_length"]
        longest = parent.require(PINNED_PROMPTS).summary["longest_prompt"]
        if new.sampling.max_new_tokens > max(old.sampling.max_new_tokens, context - longest):
            raise UserError(
                f"The model's context of {context} tokens has no room for sampling.max_new_tokens "
                f"({new.sampling.max_new_tokens}) after the longest prompt. Lower it, or fork at "
                "round-000/prompts."
            )


def _check_reachable(parent: RunFolder, at: Address, config: Config, rounds: int) -> None:
    """Check that `at` is in the fork's plan, and that the parent has every required stage before it."""
    reached = []

    def visit(job: Job) -> Artifact | None:
        if job.address.order >= at.order:
            reached.append(job.address)
            raise StopWalk
        if (artifact := parent.find(job.address)) is None and not job.is_optional:
            raise UserError(
                f"{parent.path} has no {job.address}, which comes before {at}. Fork there, or earlier."
            )
        return artifact

    walk(config, rounds, visit)
    if reached != [at]:
        cure = f"It ends with round {rounds}: raise `rounds`."
        cure = f"The next stage there is {reached[0]}." if reached else cure
        raise UserError(f"With these settings the run has no stage {at}. {cure}")


def _owner(folder: RunFolder, at: Address) -> RunFolder:
    return _owner(folder.inheritance.parent, at) if folder.inheritance and folder.inherits(at) else folder


def _config_as_run(parent: RunFolder, at: Address, overrides: Sequence[str]) -> tuple[Config, Config]:
    """Return the config with which the stage at `at` ran, without and with the overrides.

    Settings that may change on resume get the values that this stage recorded.
    """
    runtime = parent.require(at).manifest.runtime
    settings = _owner(parent, at).record().config
    settings |= {"learner": runtime["learner"]}
    settings["sampling"] |= {key: runtime[key] for key in ("engine", "vllm", "max_logprob_gap")}
    settings["sampling"] |= {
        "replicas": runtime.get("replicas"),
        "devices": runtime.get("sampler_devices", "auto"),
    }
    if "ray" in runtime:  # The threads must be as recorded, but the cluster's address may be out of date.
        settings["ray"] = runtime["ray"] | {"address": stored_config(parent).ray.address}
    old = build_config(settings, f"The config of {parent.path}", ())
    return old, build_config(settings, f"The config of {parent.path}", overrides)


def _resume(folder: RunFolder, parent: RunFolder, at: Address, config: Config, is_rerun: bool) -> None:
    origin, record = folder.inheritance, folder.record()
    is_child = origin and origin.parent.path.samefile(parent.path) and origin.at == at
    if not is_child or record.is_rerun != is_rerun:
        raise UserError(f"{folder.path} holds another run. Give a new folder.")
    if is_rerun:
        functions = functions_of(config).items()
        sources = {key: source_id(function) for key, function in functions if key in record.functions}
        if config != stored_config(folder) or sources != record.functions:
            raise UserError(f"{folder.path} holds a rerun with other settings or code. Give a new folder.")
    adopt(folder, config)
    if record.outcome != "finished":
        folder.amend_record(outcome=None, error=None)


@contextmanager
def open_fork(
    run: str | Path, address: str, into: str | Path, overrides: Sequence[str] = (), *, is_rerun: bool = False
) -> Iterator[OpenRun]:
    """Start a fork in the folder `into`, or resume it. The parent is only read, and may be training."""
    parent, folder, at = RunFolder(run), RunFolder(into), Address.parse(address)
    planned = parent.record().rounds
    if folder.path.resolve().is_relative_to(parent.path.resolve()):
        raise UserError(f"{folder.path} is inside the run itself, which is never changed. Give a new folder.")
    parent.check_lineage(before=at)
    if is_rerun:
        old, config = _config_as_run(parent, at, overrides)
    else:
        old, config = stored_config(parent), stored_config(parent, overrides)
    config = settled(config, parent)
    sets_rounds = any(override.partition("=")[0].strip() == "rounds" for override in overrides)
    rounds = config.rounds if sets_rounds else planned
    _check_settings(parent, at, old, config)
    _check_reachable(parent, at, config, rounds)
    with folder.locked():
        # A fork that has done no work yet, for example after an error, is replaced by the new command's.
        is_blank = folder.inheritance is not None and all(map(folder.inherits, folder.addresses()))
        if folder.exists() and not is_blank:
            _resume(folder, parent, at, config, is_rerun)
            if rounds > folder.record().rounds:
                folder.amend_record(rounds=rounds, outcome=None)
        else:
            changes, origin = changed_settings(old, config), parent.as_parent_of(folder, at)
            events = [Event(kind="settings_changed", details=changes)] if changes else []
            folder.write_record(new_record(config, rounds, parent=origin, is_rerun=is_rerun, events=events))
        yield OpenRun(folder, config, folder.record().rounds)


def compare_with_parent(folder: RunFolder) -> Comparison:
    """Compare a fork's first stage with the same stage of its parent."""
    assert folder.inheritance is not None
    parent, at, _ = folder.inheritance
    if waiting := Waiting.of(folder):
        raise UserError(waiting.describe(folder))
    return compare(parent.require(at), folder.require(at))
