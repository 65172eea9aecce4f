"""Pin the classifiers and the reward model that a run gains between two rounds."""

from ...storage import Artifact
from . import model
from .model import Settings
from .stage import Stage, StageContext, Summary


def run(context: StageContext, settings: Settings, *, previous: Artifact) -> Summary:
    """Pin the models that `previous` has not pinned. It is this stage's last artifact, or that of `model`."""
    from ..engines.models import adapters, loading

    if settings.lora:
        adapters.require_peft()
    before = Settings.model_validate(previous.manifest.settings)
    new = settings.new_since(before)
    if settings.trains_reward_model and "reward_model" not in settings.models:
        policy = loading.ModelSource(str(context.pinned.model.folder("tokenizer")))
        loading.check_architecture(policy, "reward_model")
    _, _, summary = model.pin(context, new)
    for role in settings.models.keys() - new.models.keys() - {"policy"}:
        summary["rewarded_classes"][role] = previous.summary["rewarded_classes"][role]
        if digest := previous.summary["local_sources"].get(before.models[role].setting):
            summary["local_sources"][settings.models[role].setting] = digest
    return summary


SCORING_MODELS = Stage(
    "scoring_models", run, model.settings, locations=model.LOCATIONS, can_be_recomputed=False
)
