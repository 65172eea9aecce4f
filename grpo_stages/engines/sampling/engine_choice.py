"""Which sampler a run uses."""

import difflib
import inspect
import os
from collections.abc import Collection
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec

from ....storage.errors import UserError
from ..options import HostOptions

VLLM_MAX_TEMPERATURE = 2.0


def _is_cpu_build() -> bool:
    try:
        return "cpu" in version("vllm")
    except PackageNotFoundError:  # Importable, but installed under another name than the GPU package's.
        return True


def check_temperature(wanted: str, temperature: float) -> None:
    """Raise a `UserError` if vLLM is asked for and the temperature is above its limit."""
    if wanted == "vllm" and temperature > VLLM_MAX_TEMPERATURE:
        raise UserError(
            f"vLLM takes a temperature of at most {VLLM_MAX_TEMPERATURE:g}, and not {temperature:g}. "
            "Lower sampling.temperature and evaluation.temperature, or set sampling.engine=torch."
        )


def _check_options(names: Collection[str]) -> None:
    from vllm import LLM, EngineArgs

    known = {*inspect.signature(EngineArgs).parameters, *inspect.signature(LLM).parameters}
    if unknown := sorted(set(names) - known):
        close = difflib.get_close_matches(unknown[0], known, 1)
        cure = f"Did you mean `{close[0]}`?" if close else "Remove it."
        raise UserError(f"sampling.vllm.options has `{unknown[0]}`, which this vLLM does not take. {cure}")


def engine_for(options: HostOptions, device: str, *, shares_process: bool) -> tuple[str, str]:
    """Check the options, and return the engine for this kind of device and the reason to show the user.

    `shares_process` says whether the sampler would run in the learner's process.
    """
    check_temperature(options.engine, options.max_temperature)
    engine, reason = choose_engine(options.engine, device)
    if engine == "vllm" and options.max_temperature > VLLM_MAX_TEMPERATURE:
        return "torch", f"vLLM takes no temperature above {VLLM_MAX_TEMPERATURE:g}"
    # vLLM's kernels would replace torch's in the whole process, and some of them have no backward pass.
    if engine == "vllm" and shares_process and os.environ.get("VLLM_BATCH_INVARIANT", "0") != "0":
        raise UserError(
            "VLLM_BATCH_INVARIANT would break the learner's gradients in the process that it shares with "
            "vLLM. Unset it, or give vLLM a process of its own with sampling.replicas=1."
        )
    if engine == "vllm" and options.vllm.options:
        _check_options(options.vllm.options)
    return engine, reason


def choose_engine(wanted: str, device: str) -> tuple[str, str]:
    """Choose the engine from the setting, the device and what is installed. Return it with the reason."""
    installed = find_spec("vllm") is not None
    if wanted == "vllm" and not installed:
        raise UserError(
            "sampling.engine is vllm, but vLLM is not installed. Install the `vllm` extra "
            '(pip install ".[vllm]" -c constraints-vllm.txt), or set sampling.engine=torch.'
        )
    if wanted == "vllm" and (device == "cpu") != _is_cpu_build():
        raise UserError(
            f"sampling.engine is vllm, but the installed vLLM is not built for the device ({device}). "
            "Set sampling.engine=torch."
        )
    if wanted != "auto":
        return wanted, "sampling.engine asks for it"
    if device == "cpu":
        return "torch", "the learner is on the CPU"
    if not installed or _is_cpu_build():
        return "torch", "vLLM for GPUs is not installed"
    return "vllm", "it is installed and there is a GPU"
