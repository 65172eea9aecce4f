"""Pin the starting models, so that they cannot change during the run.

A hub id is resolved to a commit, and a local folder is copied into the run.
"""

import shutil
from functools import partial
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from ...storage import UserError
from ...storage.buckets.transfers import local_copy
from ..config import Config, Lora, Model, Section, added
from ..config.sections.rewards import ClassifierReward
from ..core.context_length import context_length
from ..core.text_files import open_text
from ..data.local_files import contents_digest, is_at_hand
from .stage import Stage, StageContext, Summary

if TYPE_CHECKING:
    from ..engines.models.loading import ModelSource


class PinnedModel(Model):
    """A model that the run pins. For a model that scores, `label` is the class to reward."""

    setting: str  # The key that names it in the config, such as `model.name`.
    label: str | None = None
    chat_template: str | None = added(None)


class Settings(Section):
    """The settings of the `model` stage."""

    models: dict[str, PinnedModel]  # By role: policy, reward_model, classifier_COLUMN.
    trains_reward_model: bool
    precision: str
    lora: dict[str, Lora]  # By role.

    def new_since(self, before: Self) -> Self:
        """Return these settings with only the models that `before` does not have in the same role."""
        keys = {"name", "revision", "label", "chat_template"}
        old = {role: each.model_dump(include=keys) for role, each in before.models.items()}
        new = {
            role: each
            for role, each in self.models.items()
            if role != "policy" and each.model_dump(include=keys) != old.get(role)
        }
        return self.model_copy(update={"models": new})


def settings(config: Config) -> Settings:
    """Collect the models that the config names, and their LoRA settings, by role."""
    models = {"policy": PinnedModel(setting="model.name", **config.model.model_dump())}
    if (own := config.reward_model) and own.name:
        models["reward_model"] = PinnedModel(
            setting="reward_model.name", name=own.name, revision=own.revision, label=own.label
        )
    for index, reward in enumerate(config.rewards):
        if isinstance(reward, ClassifierReward):
            setting = f"rewards.{index}.model.name"
            models[f"classifier_{reward.score_column}"] = PinnedModel(
                setting=setting, label=reward.label, **reward.model.model_dump()
            )
    lora = {"policy": config.lora, "reward_model": own and own.lora}
    adapted = {role: each for role, each in lora.items() if each}
    return Settings.pick(config.learner, models=models, trains_reward_model=own is not None, lora=adapted)


def _copy_folder(source: "ModelSource", role: str, target: Path) -> None:
    from ..engines.models import loading

    weights = sorted(Path(source.name).glob("model*.safetensors*"))
    if weights:
        target.mkdir()
        for file in [*weights, *Path(source.name).glob("*config.json")]:
            shutil.copyfile(file, target / file.name)
    else:  # Pickled weights are converted, because a run folder never holds a pickle.
        load = loading.load_causal_model if role == "policy" else partial(loading.load_score_model, seed=0)
        load(source).save_pretrained(target)
    loading.load_tokenizer(source).save_pretrained(target)


def locate(model: PinnedModel, seed: int, scratch: Path) -> "ModelSource":
    """Return where a model can be read from. A `scratch:` model is first written to the folder `scratch`."""
    from ..engines.models import loading, scratch_model

    if model.name.startswith(scratch_model.PREFIX):
        scratch_model.write_scratch_model(model.name, seed, scratch)
        return loading.ModelSource(str(scratch))
    if not (folder := local_copy(model.name)).is_absolute():
        return loading.pin_revision(loading.ModelSource(model.name, model.revision))
    if not (folder / "config.json").is_file():
        raise UserError(f"{model.name} has no config.json. Give a Hugging Face model folder, or a hub id.")
    return loading.ModelSource(str(folder))


def check_roles(
    settings: Settings, sources: dict[str, "ModelSource"]
) -> tuple[dict[str, Any], dict[str, int]]:
    """Check that each model fits its role, without loading any weights.

    It returns each model's Hugging Face config, and the rewarded class of each model that scores, by role.
    """
    from ..engines.models import loading

    configs = {role: loading.check_architecture(source, role) for role, source in sources.items()}
    if settings.trains_reward_model and "reward_model" not in sources and "policy" in sources:
        loading.check_architecture(sources["policy"], "reward_model")
    classes = {}
    for role, model in settings.models.items():
        if role.startswith("classifier") and not loading.is_classifier(configs[role]):
            raise UserError(
                f"{model.name} has no trained classification head. Set {model.setting} to a classifier."
            )
        if role != "policy":
            classes[role] = loading.rewarded_class(configs[role], model.label)
    return configs, classes


def policy_tokenizer(settings: Settings, source: "ModelSource") -> Any:
    """Load the policy's tokenizer, with any chat template that the config gives it."""
    from ..engines.models.loading import load_tokenizer

    tokenizer, name = load_tokenizer(source), settings.models["policy"].chat_template
    if name:
        path = Path(
            name if Path(name).is_absolute() else str(resources.files("grpo_flow.configs") / f"{name}.jinja")
        )
        if not path.is_file():
            raise UserError(
                f"There is no file {name}. Set model.chat_template to a Jinja file, or to chatml_tools."
            )
        with open_text(path) as file:
            tokenizer.chat_template = file.read().replace("\r\n", "\n")
        tokenizer.response_template = None  # That described the calls of the old template.
    return tokenizer


def eos_ids(tokenizer: Any, *configs: Any) -> list[int]:
    """Return every EOS id that the model declares. The first is the tokenizer's, which SFT appends."""
    declared = [getattr(holder, "eos_token_id", None) for holder in (tokenizer, *configs)]
    ids = [token for value in declared for token in (value if isinstance(value, list) else [value])]
    return [token for token in dict.fromkeys(ids) if token is not None]


def pin(
    context: StageContext, settings: Settings
) -> tuple[dict[str, "ModelSource"], dict[str, Any], Summary]:
    """Pin the models. Return each one's source and Hugging Face config, and what the summary says of them."""
    sources = {
        role: locate(model, context.seed, context.draft.path / role)
        for role, model in settings.models.items()
    }
    configs, rewarded_classes = check_roles(settings, sources)
    local = {role: model for role, model in settings.models.items() if is_at_hand(model.name)}
    for role in local:
        _copy_folder(sources[role], role, context.draft.path / role)
    names = [source.name if source.revision else None for source in sources.values()]
    context.draft.write_columns("sources", [*sources], names, [each.revision for each in sources.values()])
    digests = {model.setting: contents_digest(model.name) for model in local.values()}
    return sources, configs, {"rewarded_classes": rewarded_classes, "local_sources": digests}


def run(context: StageContext, settings: Settings) -> Summary:
    """Pin every model, and store the policy's tokenizer and Hugging Face config."""
    from ..engines.models import adapters, loading

    engine = context.sampler.engine  # An engine that cannot run here is refused before any download.
    if settings.lora:
        adapters.require_peft()
    sources, configs, pinned = pin(context, settings)
    config = configs["policy"]
    tokenizer = policy_tokenizer(settings, sources["policy"])
    tokenizer.save_pretrained(context.draft.path / "tokenizer")
    config.save_pretrained(context.draft.path / "tokenizer")
    loading.copy_processor_files(sources["policy"], context.draft.path / "tokenizer")
    return {
        "engine": engine,
        "revision": sources["policy"].revision,
        "eos_ids": eos_ids(
            tokenizer, config.get_text_config(), loading.load_generation_config(sources["policy"])
        ),
        "context_length": context_length(config),
        **pinned,
    }


# A model's name counts only as a location. The artifact's files, and so its id, identify the model.
LOCATIONS = {"models": {"__all__": {"name", "chat_template"}}}
MODEL = Stage("model", run, settings, ("sampler",), version=2, locations=LOCATIONS, can_be_recomputed=False)
