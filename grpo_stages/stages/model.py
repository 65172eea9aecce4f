"""Pin the starting models: a hub id to a commit, a folder to a copy in the run."""

import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Any

from grpo_flow.grpo_stages.config import Config, Model, Section
from grpo_flow.grpo_stages.data.local_files import contents_digest
from grpo_flow.grpo_stages.data.rendering import context_length
from grpo_flow.grpo_stages.stage import Stage, Summary, Work
from grpo_flow.storage.errors import UserError

if TYPE_CHECKING:
    from grpo_flow.grpo_stages.engines.loading import ModelSource


class Settings(Section):
    model: Model
    reward_model: Model | None
    trains_reward_model: bool
    precision: str


def settings(config: Config) -> Settings:
    own = config.reward_model
    return Settings(
        model=config.model,
        reward_model=Model(name=own.name, revision=own.revision) if own and own.name else None,
        trains_reward_model=own is not None,
        precision=config.learner.precision,
    )


def _copy_folder(source: "ModelSource", role: str, target: Path) -> None:
    from grpo_flow.grpo_stages.engines import loading

    weights = sorted(Path(source.name).glob("model*.safetensors*"))
    if weights:
        target.mkdir()
        for file in [*weights, *Path(source.name).glob("*config.json")]:
            shutil.copyfile(file, target / file.name)
    else:  # Pickled weights are converted, for a run folder holds no pickle.
        load = (
            loading.load_causal_model
            if role == "policy"
            else lambda pickled: loading.load_score_model(pickled, 0)
        )
        load(source).save_pretrained(target)
    loading.load_tokenizer(source).save_pretrained(target)


def _pin(work: Work, model: Model, role: str) -> "ModelSource":
    from grpo_flow.grpo_stages.engines import loading, scratch_model

    target = work.draft.path / role
    if model.name.startswith(scratch_model.PREFIX):
        scratch_model.write_scratch_model(model.name, work.seed, target)
    elif Path(model.name).is_absolute():
        if not Path(model.name, "config.json").is_file():
            raise UserError(
                f"{model.name} has no config.json. Give a Hugging Face model folder, or a hub id."
            )
        _copy_folder(loading.ModelSource(model.name), role, target)
    else:
        return loading.pin_revision(loading.ModelSource(model.name, model.revision))
    return loading.ModelSource(str(target))


def _eos_ids(tokenizer: Any, *configs: Any) -> list[int]:
    """Every id that the model declares anywhere. The tokenizer's is first: SFT ends solutions with it."""
    declared = [getattr(holder, "eos_token_id", None) for holder in (tokenizer, *configs)]
    ids = [token for value in declared for token in (value if isinstance(value, list) else [value])]
    return [token for token in dict.fromkeys(ids) if token is not None]


def run(work: Work, settings: Settings) -> Summary:
    from grpo_flow.grpo_stages.engines import loading

    engine = work.resident.engine  # An engine that cannot run here is refused before any download.
    models = {"policy": settings.model, "reward_model": settings.reward_model}
    sources = {role: _pin(work, model, role) for role, model in models.items() if model}
    if settings.trains_reward_model:
        loading.check_architecture(sources.get("reward_model", sources["policy"]), "reward_model")
    config = loading.check_architecture(sources["policy"], "policy")
    tokenizer = loading.load_tokenizer(sources["policy"])
    tokenizer.save_pretrained(work.draft.path / "tokenizer")
    config.save_pretrained(work.draft.path / "tokenizer")
    work.draft.write_table(
        "sources",
        [
            {"role": role, "name": source.name if source.revision else None, "revision": source.revision}
            for role, source in sources.items()
        ],
    )
    names = {"model.name": settings.model, "reward_model.name": settings.reward_model}
    return {
        "engine": engine,
        "revision": sources["policy"].revision,
        "eos_ids": _eos_ids(
            tokenizer, config.get_text_config(), loading.load_generation_config(sources["policy"])
        ),
        "context_length": context_length(config),
        "has_reward_model": "reward_model" in sources,
        "local_sources": {
            key: contents_digest(Path(model.name))
            for key, model in names.items()
            if model and Path(model.name).is_absolute()
        },
    }


# What a name stands for is in the artifact's files, and so in its id.
MODEL = Stage("model", run, settings, locations={"model": {"name"}, "reward_model": {"name"}})
