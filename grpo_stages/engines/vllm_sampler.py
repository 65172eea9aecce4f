"""Sampling with one vLLM engine, in this process, that lives as long as the run."""

import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from grpo_flow.grpo_stages.config import Vllm
from grpo_flow.grpo_stages.engines.compute import Compute
from grpo_flow.grpo_stages.engines.protocols import Completion, Decoding, Request
from grpo_flow.grpo_stages.engines.weight_stream import Weights, cast_matrices
from grpo_flow.storage.errors import GrpoFlowError, first_line

NamedWeights = Callable[[], Weights]


def _set_environment(compute: Compute) -> None:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # Weights are passed as live tensors.
    os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")  # Or it opens a socket outwards to find its address.
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    if compute.device.type == "cpu":
        os.environ.setdefault("VLLM_CPU_KVCACHE_SPACE", "2")
        os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")


def use_batch_invariant_kernels() -> None:
    """They replace torch's for the whole process, so a replay must have them before any engine starts."""
    os.environ.setdefault("VLLM_BATCH_INVARIANT", "1")
    _set_environment(Compute(torch.device("cuda")))
    from vllm.model_executor.determinism.batch_invariant import init_batch_invariance

    init_batch_invariance()


def _is_news(record: logging.LogRecord) -> bool:
    """vLLM warns at every sync that the rotary embedding, which has no weights, got none."""
    return "RotaryEmbedding" not in record.getMessage()


class VllmSampler:
    name = "vllm"

    def __init__(
        self,
        config_folder: Path,
        weights: NamedWeights,
        max_tokens: int,
        compute: Compute,
        settings: Vllm,
        **options: Any,
    ) -> None:
        _set_environment(compute)
        self._weights = weights
        self._digest: str | None = None
        self._dtype = getattr(torch, compute.precision)
        self._asleep = False
        self.shares_gpu = compute.device.type == "cuda"
        if self.shares_gpu:
            torch.cuda.empty_cache()
            options = {
                "enable_sleep_mode": True,
                "gpu_memory_utilization": settings.gpu_memory_utilization,
            } | options
        else:
            # The CPU build cannot seed a request whose prefill is chunked.
            options = {"max_num_seqs": 64, "max_num_batched_tokens": 64 * max_tokens} | options
        try:
            from vllm import LLM

            logging.getLogger("vllm.model_executor.model_loader.reload.layerwise").addFilter(_is_news)
            self._engine = LLM(
                model=str(config_folder),
                load_format="dummy",  # All weights arrive by sync, so one that does not is plain to see.
                dtype=compute.precision,
                max_model_len=max_tokens,
                skip_tokenizer_init=True,
                generation_config="vllm",  # Not the model's, which may ask for top-k.
                logprobs_mode="processed_logprobs",  # After the temperature.
                enable_prefix_caching=True,
                enforce_eager=settings.enforce_eager or not self.shares_gpu,
                tensor_parallel_size=settings.tensor_parallel_size,
                distributed_executor_backend="uni" if settings.tensor_parallel_size == 1 else "mp",
                use_tqdm_on_load=False,
                **options,
            )
        except (ImportError, RuntimeError, ValueError) as error:
            raise GrpoFlowError(
                f"vLLM did not start: {first_line(error)}\n"
                "Adjust `sampling.vllm`, or set sampling.engine=torch."
            ) from error

    def wake(self) -> None:
        if self._asleep:
            torch.cuda.empty_cache()  # vLLM cannot take back memory that torch has cached.
            self._engine.wake_up()
            self._asleep = False

    def _forget_prefixes(self) -> None:
        if not self._engine.reset_prefix_cache():
            raise GrpoFlowError("vLLM kept prefixes from the old weights. Run the same command again.")

    def sync(self, digest: str) -> None:
        self.wake()
        if digest == self._digest:
            return
        self._digest = None
        weights = cast_matrices(self._weights(), self._dtype)  # One at a time, so never a copy of them all.
        self._engine.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})
        self._forget_prefixes()
        self._digest = digest

    def weights_digest(self) -> str | None:
        return self._digest

    def sample(self, requests: Sequence[Request], decoding: Decoding) -> list[Completion]:
        from vllm import SamplingParams

        # What is cached changes the rounding, and a resumed run has nothing cached.
        self._engine.reset_prefix_cache()
        parameters = [
            SamplingParams(
                seed=request.seed,
                temperature=decoding.temperature,
                max_tokens=request.max_new_tokens or decoding.max_new_tokens,
                stop_token_ids=list(decoding.eos_ids),
                ignore_eos=True,
                logprobs=0,
                detokenize=False,
            )
            for request in requests
        ]
        prompts = [{"prompt_token_ids": list(request.prompt_ids)} for request in requests]
        completions = []
        for result in self._engine.generate(prompts, parameters, use_tqdm=False):
            (output,) = result.outputs
            ids = list(output.token_ids)
            logprobs = [step[token].logprob for token, step in zip(ids, output.logprobs, strict=True)]
            completions.append(Completion(ids, logprobs, "stop" if ids[-1] in decoding.eos_ids else "length"))
        return completions

    def sleep(self) -> None:
        if self.shares_gpu and not self._asleep:
            self._engine.sleep(level=1)
            self._asleep = True

    def close(self) -> None:
        from vllm.distributed.parallel_state import cleanup_dist_env_and_memory

        self._engine.llm_engine.engine_core.shutdown()
        del self._engine
        cleanup_dist_env_and_memory()
