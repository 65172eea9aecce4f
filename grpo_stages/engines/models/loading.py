"""Hugging Face models and tokenizers, from a folder or from the hub at a pinned revision."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from safetensors import SafetensorError

from ....storage.errors import UserError, first_line, is_full_disk

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")


class ModelSource(NamedTuple):
    """Where a model or a tokenizer is loaded from, and at which revision."""

    name: str  # A folder or a hub id.
    revision: str | None = None
    forces_softcap: bool = True  # If false, transformers may choose an attention that drops the soft cap.


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hide transformers' progress bars and loading reports inside the context.

    They would break up our own progress bars, and this module checks what matters in the reports.
    """
    logging = transformers.utils.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


@contextmanager
def _explained(source: ModelSource) -> Iterator[None]:
    try:
        with quiet_transformers():
            yield
    except (OSError, ValueError, SafetensorError) as error:
        if is_full_disk(error):
            raise
        raise UserError(
            f"Cannot load the model {source.name}: {first_line(error)}\n"
            "Give a Hugging Face model folder or hub id, and check your connection and access."
        ) from error


def _load(loader: Any, source: ModelSource, **options: Any) -> Any:
    with _explained(source):
        return loader.from_pretrained(
            source.name, revision=source.revision, trust_remote_code=False, **options
        )


def pin_revision(source: ModelSource) -> ModelSource:
    """Return the source of a hub model with its revision resolved to a commit hash."""
    with _explained(source):
        file = transformers.utils.cached_file(source.name, "config.json", revision=source.revision)
        if file is None:
            raise OSError("it has no config.json.")
    return ModelSource(source.name, Path(file).parent.name)  # The hub's cache names a snapshot by its commit.


def check_architecture(source: ModelSource, role: str) -> Any:
    """Return the model's config. Raise a `UserError` if the model is quantised or cannot take this role."""
    config = _load(transformers.AutoConfig, source)
    if any(getattr(each, "quantization_config", None) for each in (config, config.get_text_config())):
        raise UserError(
            f"{source.name} is a quantised checkpoint, whose weights can be neither trained nor sent to a "
            "sampler. Choose its bfloat16 or float32 version, or dequantise it into a folder first."
        )
    if role == "policy" and type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise UserError(
            f"A {config.model_type} model cannot be the policy. Set model.name to a causal model."
        )
    if role != "policy" and type(config) not in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        raise UserError(
            f"A {config.model_type} model takes no score head. Set reward_model.name to one that does."
        )
    return config


def load_tokenizer(source: ModelSource) -> Any:
    """Load the model's tokenizer, without running any remote code."""
    return _load(transformers.AutoTokenizer, source)


def _optional_file(source: ModelSource, name: str) -> str | None:
    with _explained(source):
        return transformers.utils.cached_file(
            source.name, name, revision=source.revision, _raise_exceptions_for_missing_entries=False
        )


def load_generation_config(source: ModelSource) -> Any:
    """Load the model's generation config, or return None if it has none."""
    has_file = _optional_file(source, "generation_config.json")
    return _load(transformers.GenerationConfig, source) if has_file else None


def copy_processor_files(source: ModelSource, folder: Path) -> None:
    """Copy the settings for images and sound, without which others cannot load a model that takes them.

    The folder must hold the model's config already.
    """
    config = _load(transformers.AutoConfig, ModelSource(str(folder)))
    if config.get_text_config() is config or any((folder / name).exists() for name in _PROCESSOR_FILES):
        return
    for name in _PROCESSOR_FILES:
        if file := _optional_file(source, name):
            shutil.copyfile(file, folder / name)


def _load_weights(loader: Any, source: ModelSource, **options: Any) -> tuple[Any, dict[str, Any]]:
    """Return the module in float32, and transformers' loading report.

    Extras that a config asks for, such as attention outputs, are turned off. They would leave hooks on the
    module, and those cannot be pickled.
    """
    config = _load(transformers.AutoConfig, source)
    extras = ("output_attentions", "output_hidden_states", "output_router_logits", "gradient_checkpointing")
    options |= {name: False for name in extras if vars(config).get(name) or vars(config).get(f"_{name}")}
    if source.forces_softcap and getattr(config.get_text_config(), "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # Some versions choose sdpa, which silently drops the cap.
    return _load(loader, source, dtype=torch.float32, output_loading_info=True, **options)


def load_causal_model(source: ModelSource) -> Any:
    """Load a causal language model in float32. Raise a `UserError` if any of its weights are missing."""
    module, report = _load_weights(transformers.AutoModelForCausalLM, source)
    if missing := sorted(report["missing_keys"]):
        raise UserError(
            f"{source.name} has no weights for {', '.join(missing[:3])}. Choose a causal language model."
        )
    try:
        module.generation_config.validate(strict=True)
    except ValueError:  # Transformers loads such a file, then refuses to save the model with it.
        module.generation_config.do_sample = True
    return module


def is_classifier(config: Any) -> bool:
    """Return whether the config is that of a model saved with a sequence-classification head."""
    return any(name.endswith("ForSequenceClassification") for name in config.architectures or ())


def rewarded_class(config: Any, label: str | None) -> int:
    """Return the class whose log-odds are a classifier's score: the one named, or else the second of two."""
    classes = config.id2label if is_classifier(config) else {0: "score"}
    found = [
        index for index, name in classes.items() if name == label or (label is None and len(classes) <= 2)
    ]
    if not found:
        raise UserError(
            f"The classifier has the labels {', '.join(classes.values())}. Set `label` to the one to reward."
        )
    return max(found)


def load_score_model(source: ModelSource, seed: int) -> Any:
    """Load a classifier as it is, or any other model with a new score head.

    The new head starts at zero, so that it adds no noise.
    """
    head = {} if is_classifier(_load(transformers.AutoConfig, source)) else {"num_labels": 1}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        module, report = _load_weights(
            transformers.AutoModelForSequenceClassification, source, ignore_mismatched_sizes=True, **head
        )
    new = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    for name, parameter in module.named_parameters():
        if name in new and len(parameter) == 1:
            torch.nn.init.zeros_(parameter)
    return module
