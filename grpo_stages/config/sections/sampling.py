"""The settings that say how rollouts are sampled, for training and for evaluation."""

from typing import Annotated, Literal

from pydantic import Field, JsonValue, field_validator

from ..fields import Count, CountOrZero, MayChange, Name, Positive, Section, Share, added

_OUR_VLLM_OPTIONS = {
    *("model", "load_format", "dtype", "skip_tokenizer_init", "generation_config", "logprobs_mode"),
    *("enable_sleep_mode", "distributed_executor_backend", "pipeline_parallel_size", "data_parallel_size"),
    *("worker_extension_cls", "weight_transfer_config", "trust_remote_code", "override_generation_config"),
}
Temperature = Annotated[float, Field(ge=0.01)]  # vLLM would silently raise a lower one.


class Vllm(Section):
    """How vLLM is started."""

    gpu_memory_utilization: MayChange[Annotated[float, Field(gt=0, le=1)]] = 0.3
    """The share of the GPU's memory that vLLM takes while it is awake."""
    enforce_eager: MayChange[bool] = False
    """Whether vLLM runs without CUDA graphs."""
    tensor_parallel_size: MayChange[Count] = 1
    """How many devices each vLLM engine uses."""
    options: MayChange[dict[str, JsonValue]] = {}
    """Further arguments of vLLM's `LLM`, such as `{max_num_seqs: 512}`. The arguments that make it sample
    from the policy, such as `model` and `dtype`, are refused."""

    @field_validator("options")
    @classmethod
    def _none_of_ours(cls, value: dict[str, JsonValue]) -> dict[str, JsonValue]:
        for name in value:
            if name in cls.model_fields:
                raise ValueError(f"set sampling.vllm.{name} instead of the option `{name}`")
            if name in _OUR_VLLM_OPTIONS:
                raise ValueError(f"grpo-flow sets `{name}`, so that vLLM samples from the policy; remove it")
        return value


class Sampling(Section):
    """How the policy's rollouts are sampled. See docs/reference/grpo.md."""

    engine: MayChange[Literal["auto", "vllm", "torch"]] = "auto"
    """The sampler: `vllm`, `torch` or `auto`. `auto` takes vLLM if it is installed, there is a GPU, and no
    temperature is above vLLM's limit of 2."""
    group_size: Count = 8
    """How many rollouts are sampled for each prompt. A method that compares them needs at least 2."""
    max_new_tokens: Count = 256
    """The most tokens in one rollout, in training and in evaluation. Tools' results count too."""
    max_turns: Count | None = None
    """The most turns that the policy takes in a rollout with tools. Calls in the last turn are not run."""
    temperature: Temperature = 1.0
    """The sampling temperature. The model's generation config is ignored."""
    top_p: Annotated[float, Field(gt=0, le=1)] = added(1.0)
    """Only the likeliest tokens that together have this probability are sampled. See
    docs/reference/grpo.md#truncated-sampling."""
    top_k: CountOrZero = added(0)
    """Only this many of the likeliest tokens are sampled. 0 sets no limit."""
    min_p: Share = added(0.0)
    """A token is sampled only if its probability is at least this share of the likeliest token's."""
    stop: tuple[Name, ...] = added(())
    """Texts that end a rollout. The token that completes one is kept, and trained on."""
    max_logprob_gap: MayChange[Positive | None] = None
    """The run stops if the sampler's and the learner's log-probs differ by more than this, on average. The
    default is 0.01, or 0.1 in bfloat16."""
    replicas: MayChange[Count | None] = None
    """How many samplers run as Ray actors. With several ranks, the default is as many as fit on their
    devices."""
    devices: MayChange[Literal["auto", "shared", "own"]] = "auto"
    """Whether the samplers' devices are `shared` with the learner or their `own`. `auto` shares them if the
    samplers fit."""
    vllm: Vllm = Vllm()
    """The settings of vLLM, which act only if it is the sampler."""

    @field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, value: object) -> object:
        return [value] if isinstance(value, str) else value


class Evaluation(Section):
    """How the policy is measured on held-out prompts after each round. See docs/guides/evaluating.md."""

    max_prompts: CountOrZero = 200
    """The most prompts of each test set that are used. 0 turns evaluation off."""
    samples: CountOrZero = 0
    """How many rollouts are sampled for each prompt besides the greedy one, for Pass@K and similar rates."""
    temperature: Temperature | None = None
    """The temperature of evaluation's sampled rollouts. The default is `sampling.temperature`."""
    every_steps: CountOrZero = added(0)
    """The policy is also evaluated after every this many steps of a round. With 0, only at its end."""
