"""What is evaluated, a run's policy or any model, and the settings that it is evaluated with."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ....storage import Artifact, RunFolder, UserError
from ....storage.best_round import policy_after, stage_at
from ...config import Config, build_config, load_config, stored_config
from ...config.loading import ConfigSource, anchored, key_of, phase_config, settings_of
from ...config.sections.data import Source

ALL_PROMPTS = 10**9
# These say how a model is measured, so two models get the same. The others say how it is loaded.
_SHARED = (
    "data",
    "rewards",
    "judge",
    "labels",
    "sampling",
    "evaluation",
    "process",
    "tools",
    "environment",
    "tool_calls",
)


class Subject(NamedTuple):
    """A model to evaluate. For a run, `stage` is the one after which its policy is taken."""

    name: str
    run: RunFolder | None = None
    stage: Artifact | None = None

    @property
    def policy(self) -> Artifact | None:
        """The artifact of a run's policy."""
        return policy_after(self.run, self.stage) if self.run else None

    def own_config(self) -> Config | None:
        """Return the config with which a run trained its policy."""
        if self.run is None or self.stage is None:
            return None
        stored_config(self.run)  # This restores its inline functions.
        return phase_config(self.run, self.run.record().phase_of(self.stage.address.round))


def subjects_of(names: Sequence[str | Path], addresses: Sequence[str]) -> list[Subject]:
    """Pair runs or models with their addresses. One run with two addresses is compared with itself."""
    names = [*names] * (2 if len(names) == 1 and len(addresses) > 1 else 1)
    folders = [RunFolder(name) for name in names]
    runs = [folder for folder in folders if folder.exists()]
    if len(addresses) > len(runs):
        raise UserError(
            f"There are {len(addresses)} addresses for {len(runs)} run(s). "
            "Give --at at most once for each run, and never for a plain model."
        )
    places = iter([*addresses] * 2)
    subjects = []
    for name, folder in zip(names, folders, strict=True):
        if folder in runs:
            folder.check_lineage()
            at, newest = next(places, None), policy_after(folder, None)
            stage = stage_at(folder, at) if at is not None else folder.find(folder.addresses()[-1])
            subjects.append(Subject(str(folder), folder, stage or newest))
        else:
            subjects.append(Subject(anchored(str(name), Path.cwd(), "model.name")))
    return subjects


def _measuring(
    subjects: Sequence[Subject], config: ConfigSource | None, data: str | Path | None
) -> dict[str, Any]:
    """Return the settings that all subjects share: those of `config`, or else of the first run."""
    found = next(filter(None, map(Subject.own_config, subjects)), None)
    if config is not None:  # It need not repeat the model and the data that are given beside it.
        given: dict[str, Any] = {"model": subjects[0].name} | settings_of(config)
        if data is not None and isinstance(given.setdefault("data", {}), dict):
            given["data"]["train"] = str(data)
        found = load_config(given)
    if found is None and data is None:
        raise UserError("A plain model has no prompts of its own. Give a file with --data, or a --config.")
    settings = found.model_dump(mode="json") if found else {"data": {}}
    evaluation = settings.setdefault("evaluation", {})
    if data is not None:
        source = Source.expand(anchored(str(data), Path.cwd(), "data.test"))
        settings["data"] |= {"train": source, "test": source, "test_sets": {}}
    if data is not None or not evaluation["max_prompts"]:
        evaluation["max_prompts"] = ALL_PROMPTS
    if settings.get("labels"):  # The run's limit does not cover this.
        settings["labels"] |= {
            "limit": None,
            "share": found and found.labels and found.labels.effective_share,
        }
    return settings


def configs_of(
    subjects: Sequence[Subject],
    config: ConfigSource | None,
    data: str | Path | None,
    overrides: Sequence[str],
) -> list[Config]:
    """Return the config that each subject is evaluated with."""
    shared, configs = _measuring(subjects, config, data), []
    for subject in subjects:
        if own := subject.own_config():
            if fixed := [key for key in map(key_of, overrides) if key.partition(".")[0] in ("model", "lora")]:
                raise UserError(
                    f"{fixed[0]} cannot change for a run's policy. Export it, and evaluate that model."
                )
            settings = own.model_dump(mode="json") | {key: shared[key] for key in _SHARED if key in shared}
            settings["reward_model"] = settings["reward_model"] or (shared.get("reward_model") and {})
        else:
            template = {"chat_template": shared.get("model", {}).get("chat_template")}
            settings = shared | {"model": template | {"name": subject.name}, "lora": None}
            settings["reward_model"] = shared.get("reward_model") and {}  # A plain model has none to pin.
        if (settings["reward_model"] or {}).get("supervision") == "process":
            settings["labels"] = None
        settings |= {"sft": None, "epochs": None, "trackers": [], "after_round": [], "algorithm": {}}
        configs.append(build_config(anchored(settings, Path.cwd()), "The evaluation's config", overrides))
    if not configs[0].evaluation.max_prompts:
        raise UserError("evaluation.max_prompts is 0, so nothing would be evaluated. Raise it.")
    return configs
