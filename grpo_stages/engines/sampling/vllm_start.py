"""Starting a vLLM engine in a process that it may share with the learner."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pydantic import ValidationError
from transformers import PreTrainedModel

from ....storage.errors import GrpoFlowError
from ..devices.compute import Compute


def _set_environment(compute: Compute) -> None:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # Weights are passed as live tensors.
    os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")  # Otherwise vLLM connects outwards to find its IP.
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    if compute.device.type == "cpu":
        os.environ.setdefault("VLLM_CPU_KVCACHE_SPACE", "2")
        os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")


def _is_news(record: logging.LogRecord) -> bool:
    """Filter out vLLM's warnings that the rotary embedding got no weights and that it cannot chat.

    The sampler needs neither.
    """
    return not any(words in record.getMessage() for words in ("RotaryEmbedding", "Chat template warmup"))


def _model_classes(base: type[Any] = PreTrainedModel) -> Iterator[type[Any]]:
    for kind in base.__subclasses__():
        yield kind
        yield from _model_classes(kind)


@contextmanager
def _sparing_the_learners_classes() -> Iterator[None]:
    """Undo the patches that vLLM makes to transformers' model classes inside the context.

    For a model that it has no code for, such as SmolLM3, vLLM patches transformers' own class to compile. The
    learner's models are of that class too, so they get its constructor back, and are never compiled.
    """
    constructors = {kind: kind.__init__ for kind in _model_classes()}
    try:
        yield
    finally:
        for kind, constructor in constructors.items():
            if kind.__init__ is not constructor:
                kind.__init__, kind.do_not_compile = constructor, True


def _whole_message(error: Exception) -> str:
    """Return the error's full text, with one line for each of pydantic's errors.

    vLLM checks its settings with pydantic, whose first line only counts the errors.
    """
    if not isinstance(error, ValidationError):
        return str(error).strip() or type(error).__name__
    places = ((".".join(map(str, each["loc"])), each["msg"]) for each in error.errors())
    return "\n".join(f"{place}: {message}" if place else message for place, message in places)


def start_engine(compute: Compute, /, **arguments: Any) -> Any:
    """Start and return vLLM's `LLM` with these arguments. Any failure becomes a `GrpoFlowError`."""
    _set_environment(compute)
    try:
        from vllm import LLM

        for name in ("model_executor.model_loader.reload.layerwise", "renderers.base"):
            logging.getLogger(f"vllm.{name}").addFilter(_is_news)
        with _sparing_the_learners_classes():
            return LLM(**arguments)
    except Exception as error:  # vLLM has error classes of its own, and failed assertions too.
        raise GrpoFlowError(
            f"vLLM did not start: {_whole_message(error)}\n"
            "Adjust `sampling.vllm` and its `options`, or set sampling.engine=torch."
        ) from error
