"""Exporting a run's policy or reward model as a Hugging Face model folder."""

import shutil
import tempfile
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from ....storage import Artifact, GrpoFlowError, RunFolder, UserError
from ....storage.best_round import policy_after, stage_at
from ....storage.buckets.locations import shown
from ....storage.buckets.transfers import is_taken, local_copy, written_to
from ....storage.errors import explain_full_disk
from ...config import Runtime, stored_config
from ...core.errors import NotReproducibleError
from ...execution.reapplying import Reapplier
from ...execution.services import Services
from ...rewards.functions.plugins import require_trust
from . import hub
from .model_card import policy_card
from .reward_model import newest_reward_model, write_reward_model

if TYPE_CHECKING:
    from ...engines.models.causal_model import CausalModel


def _adapted_model(services: Services, policy: Artifact, scratch: Path) -> "CausalModel":
    """Return the LoRA policy unsharded and on the CPU, wherever its updates were re-applied."""
    from ...engines.devices.compute import HOST

    stored = services.policies.weights.find(policy, weights_only=True)
    spec = services.hosting.specs.policy(stored or services.pinned.model)
    if stored is None:
        services.policies.learner(policy).save_weights(scratch)
        services.unload()
        spec = spec._replace(trained_adapters=scratch)
    return spec.build(HOST)


def _write_adapted(
    model: "CausalModel", target: Path, as_adapter: bool, base: tuple[str, str | None]
) -> None:
    from ...engines.models.loading import quiet_transformers

    with quiet_transformers():
        if as_adapter:
            config = model.adapted.peft_config["default"]
            config.base_model_name_or_path, config.revision = base
            model.adapted.save_pretrained(target, save_embedding_layers=False)
        else:
            model.adapted.merge_and_unload().save_pretrained(target)


def _write_policy(services: Services, policy: Artifact, target: Path, as_adapter: bool) -> None:
    from ...engines.models.loading import copy_processor_files

    model = services.pinned.model
    shutil.copytree(model.folder("tokenizer"), target)
    copy_processor_files(services.hosting.specs.policy(model).source, target)  # In case none were pinned.
    stored, pinned = services.policies.weights.find(policy, weights_only=True), model.manifest.settings
    if "policy" in pinned["lora"]:
        is_copied = model.has_folder("policy")
        base = shown(model.path / "policy") if is_copied else pinned["models"]["policy"]["name"]
        adapted = _adapted_model(services, policy, target.with_name("adapters"))
        _write_adapted(adapted, target, as_adapter, (base, model.summary["revision"]))
    elif stored is not None and stored.has_folder("policy"):
        # Copying loads no model, so it works while the GPU is busy.
        shutil.copytree(stored.folder("policy"), target, dirs_exist_ok=True)
    else:
        services.policies.learner(policy).save_weights(target)
    if as_adapter:
        (target / "config.json").unlink()  # With it, the folder would pass for a whole model.


def export(
    run: str | Path,
    out: str | Path,
    at: str | None = None,
    *,
    model: Literal["policy", "reward"] = "policy",
    adapter: bool = False,
    trust_code: bool = False,
    processes: int | None = None,
    push: str | None = None,
    public: bool = False,
) -> str:
    """Write the policy as it was after the stage `at` (by default the newest) to `out`. Return its address.

    With `model="reward"`, it writes the reward model instead, with a card that gives its input format.
    LoRA adapters are merged into the model, unless `adapter` asks for them alone. Weights that are not stored
    are rebuilt by re-applying updates, on `processes` ranks if that is given. If those updates used the
    user's own loss, that needs `trust_code`. `push` names a repository on the hub that gets the model too.
    A new one is private, unless `public` is set.
    """
    folder = RunFolder(run)
    config = stored_config(folder)
    folder.check_lineage()
    if model not in ("policy", "reward"):
        raise UserError(f"There is no model {model!r} to export. Give policy or reward.")
    if public and not push:
        raise UserError("--public acts only on a push. Add --push OWNER/NAME.")
    if model == "reward" and adapter:
        raise UserError("A reward model is always exported whole. Leave --adapter out.")
    stage = stage_at(folder, at) if at is not None else None
    weights = policy_after(folder, stage) if model == "policy" else newest_reward_model(folder, stage)
    if adapter and config.lora is None:
        raise UserError(f"{folder} was trained without `lora`, so it has no adapter. Leave --adapter out.")
    reapplier = Reapplier(folder, partial(require_trust, trust_code))
    services = Services(folder, Runtime.of(config).for_reading(processes), reapplier)
    try:
        if is_taken(out):
            raise UserError(f"{out} already exists. Export to a new or empty folder.")
        repository = push and hub.open_repository(push, public)
        # A loader looks for the config first, so in a bucket that is written last.
        with written_to(out, last="config.json") as path, explain_full_disk(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent, prefix=".export-") as scratch:
                target = Path(scratch, "model")
                if model == "policy":
                    _write_policy(services, weights, target, adapter)
                    (target / "README.md").write_text(policy_card(folder, weights, adapter), encoding="utf-8")
                else:
                    write_reward_model(folder, weights, target)
                for file in target.glob("*.safetensors"):
                    shutil.copymode(target / "tokenizer_config.json", file)  # safetensors ignores the umask.
                target.replace(path)
        if repository:
            hub.push(
                local_copy(out).expanduser(), repository, f"Add the weights of {weights.address}", str(out)
            )
    except NotReproducibleError as error:
        raise GrpoFlowError(f"{error} Export a round's end instead, whose weights are stored.") from error
    except OSError as error:
        raise UserError(f"Cannot write {out}: {error.strerror}. Choose another folder.") from error
    finally:
        services.close()
    return str(weights.address)
