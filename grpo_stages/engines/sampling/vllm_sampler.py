"""Sampling with one vLLM engine, in this process, that lives as long as the run."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from ....storage.errors import GrpoFlowError
from ..devices.compute import Compute
from ..models.weight_stream import Weights, cast_matrices
from ..options import VllmOptions
from ..protocols import Completion, Decoding, Request
from .stop_strings import sample_in_pieces
from .vllm_start import start_engine

NamedWeights = Callable[[], Weights]


def _swap_memory_cap(fraction: float) -> float:
    """Set the share of the GPU that torch may use in this process, and return the one before.

    vLLM lowers it to fit its own needs, and version 0.34 leaves it lowered while it sleeps.
    """
    if not torch.cuda.is_initialized():  # vLLM is on the CPU, or in processes of its own.
        return 1.0
    before = torch.cuda.get_per_process_memory_fraction()
    torch.cuda.set_per_process_memory_fraction(fraction)
    return before


def has_own_head(model: torch.nn.Module) -> bool:
    """Whether vLLM's model takes `lm_head`. Of those that tie it, some need it and others refuse it."""
    return any(name.endswith("lm_head") for name, _ in model.named_modules(remove_duplicate=False))


def without_head(weights: Weights) -> Weights:
    """Leave `lm_head.weight` out of a stream of weights."""
    return ((name, tensor) for name, tensor in weights if not name.endswith("lm_head.weight"))


class VllmSampler:
    """A `Sampler` that runs a vLLM engine, which starts with dummy weights and gets real ones by `sync`."""

    def __init__(
        self,
        config_folder: Path,
        weights: NamedWeights,
        max_tokens: int,
        compute: Compute,
        settings: VllmOptions,
        **options: Any,
    ) -> None:
        self._weights = weights
        self._digest: str | None = None
        self._dtype = getattr(torch, compute.precision)
        self._asleep = False
        self._memory_cap = 1.0
        self.shares_gpu = compute.device.type == "cuda"
        if self.shares_gpu:
            torch.cuda.empty_cache()
            options |= {"enable_sleep_mode": True, "gpu_memory_utilization": settings.gpu_memory_utilization}
        else:
            # The CPU build cannot seed a request whose prefill is chunked.
            options |= {"max_num_seqs": 64, "max_num_batched_tokens": 64 * max_tokens}
        options |= {
            "max_model_len": max_tokens,
            "language_model_only": True,  # Otherwise a model that also takes images asks for its tokenizer.
            "enable_prefix_caching": True,
            "use_tqdm_on_load": False,
        }
        self._engine = start_engine(
            compute,
            model=str(config_folder),
            load_format="dummy",  # All weights come from a sync, so a missing one is easy to notice.
            dtype=compute.precision,
            skip_tokenizer_init=True,
            generation_config="vllm",  # Not the model's, which may ask for top-k.
            logprobs_mode="processed_logprobs",  # After the temperature.
            enforce_eager=settings.enforce_eager or not self.shares_gpu,
            tensor_parallel_size=settings.tensor_parallel_size,
            distributed_executor_backend="uni" if settings.tensor_parallel_size == 1 else "mp",
            **options | settings.options,
        )

    @contextmanager
    def taking_weights(self) -> Iterator[None]:
        """Wake the engine so that new weights can be loaded inside the context, then clear its prefix cache.

        The KV cache wakes only afterwards, which leaves room for the loading.
        """
        if self._asleep:
            torch.cuda.empty_cache()  # vLLM cannot take back memory that torch has cached.
            self._engine.wake_up(["weights"])
        yield
        if self._asleep:
            torch.cuda.empty_cache()
            self._engine.wake_up(["kv_cache"])
            _swap_memory_cap(self._memory_cap)
            self._asleep = False
        self._forget_prefixes()

    def _forget_prefixes(self) -> None:
        if not self._engine.reset_prefix_cache():
            raise GrpoFlowError("vLLM kept prefixes from the old weights. Run the same command again.")

    def sync(self, digest: str) -> None:
        """Wake the engine and load the learner's weights, unless it already has those with this digest."""
        if digest == self._digest:
            return
        self._digest = None
        with self.taking_weights():
            weights: Weights = cast_matrices(
                self._weights(), self._dtype
            )  # They are cast one at a time, so no full copy exists.
            if not self._engine.apply_model(has_own_head)[0]:
                weights = without_head(weights)
            self._engine.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})
        self._digest = digest

    def weights_digest(self) -> str | None:
        """Return the digest of the loaded weights, or None if the engine needs a sync."""
        return self._digest

    def _generate(self, requests: Sequence[Request], decoding: Decoding) -> list[Completion]:
        from vllm import SamplingParams

        parameters = [
            SamplingParams(
                seed=request.seed,
                temperature=decoding.temperature,
                max_tokens=request.max_new_tokens or decoding.max_new_tokens,
                stop_token_ids=list(decoding.eos_ids),
                ignore_eos=True,
                logprobs=0,
                detokenize=False,
                **(decoding.truncation._asdict() if decoding.truncation else {}),
            )
            for request in requests
        ]
        prompts = [{"prompt_token_ids": list(request.prompt_ids)} for request in requests]
        completions = []
        for result in self._engine.generate(prompts, parameters, use_tqdm=False):
            (output,) = result.outputs
            ids = list(output.token_ids)
            logprobs = [step[token].logprob for token, step in zip(ids, output.logprobs, strict=True)]
            completions.append(decoding.completion(ids, logprobs))
        return completions

    def sample(self, requests: Sequence[Request], decoding: Decoding) -> list[Completion]:
        """Return one completion for each request, in the same order, starting from an empty prefix cache."""
        # What is cached changes the rounding, and a resumed run has nothing cached.
        self._engine.reset_prefix_cache()
        if decoding.stop:
            return sample_in_pieces(self._generate, requests, decoding)
        return self._generate(requests, decoding)

    def sleep(self) -> None:
        """Free the engine's GPU memory until the next sync. On a CPU this does nothing."""
        if self.shares_gpu and not self._asleep:
            # At level 2 the weights are dropped, not copied to the host. The next sync brings them anyway.
            self._asleep, self._digest = True, None
            self._memory_cap = _swap_memory_cap(1.0)
            self._engine.sleep(level=2)

    def close(self) -> None:
        """Shut down the engine, and free its memory and its process groups."""
        from vllm.distributed.parallel_state import cleanup_dist_env_and_memory

        self._engine.llm_engine.engine_core.shutdown()
        del self._engine
        cleanup_dist_env_and_memory()
