"""Which sampler a run uses."""

from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec

from grpo_flow.storage.errors import UserError


def _is_cpu_build() -> bool:
    try:
        return "cpu" in version("vllm")
    except PackageNotFoundError:  # Importable, but installed under another name than the GPU package's.
        return True


def choose_engine(wanted: str, device: str) -> tuple[str, str]:
    """The engine, and the reason to tell the user."""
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
