"""Every setting, with its default. docs/configuration.md explains them."""

import re
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, JsonValue, TypeAdapter, field_validator, model_validator

from .recipes import RECIPES, Recipe

Options = TypeVar("Options")
Count = Annotated[int, Field(ge=1)]
CountOrZero = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Beta = Annotated[float, Field(ge=0, lt=1)]
Name = Annotated[str, Field(min_length=1)]
Share = Annotated[float, Field(ge=0, le=1)]
FunctionPath = Annotated[str, Field(pattern=r"^(.+\.py(:\w+)?|[\w.]+:\w+)$")]

SCORE_COLUMNS = ("rollout_id", "reward", "correct", "label", "step", "end_token", "text")
_HUB_DATASET = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_DATA_SUFFIXES = {".jsonl", ".json", ".csv", ".tsv", ".parquet", ".txt", ".gz"}
_NOT_TEMPLATE_VARIABLES = {
    *("messages", "conversation", "chat_template", "add_generation_prompt", "continue_final_message"),
    *("tokenize", "return_assistant_tokens_mask", "strftime_now"),
}
_OUR_VLLM_OPTIONS = {
    *("model", "load_format", "dtype", "skip_tokenizer_init", "generation_config", "logprobs_mode"),
    *("enable_sleep_mode", "distributed_executor_backend", "pipeline_parallel_size", "data_parallel_size"),
    *("worker_extension_cls", "weight_transfer_config", "trust_remote_code", "override_generation_config"),
}


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    def to(self, kind: type[Options]) -> Options:
        """Copy these settings into a plain dataclass, whose fields have the same names."""
        return TypeAdapter(kind).validate_python(self.model_dump())


class Model(Section):
    name: Name
    revision: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value


class Source(Section):
    """Where prompts come from: a file, a hub data set or a generated task."""

    path: Name | None = None
    dataset: Name | None = None
    subset: str | None = None
    split: str | None = None
    revision: str | None = None
    encoding: str | None = None
    task: Literal["sums", "sums_with_slips", "word_problems"] | None = None
    size: Count | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        on_hub = _HUB_DATASET.fullmatch(value) and Path(value).suffix.lower() not in _DATA_SUFFIXES
        return {"dataset" if on_hub else "path": value}

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if [self.path, self.dataset, self.task].count(None) != 2:
            raise ValueError("give exactly one of `path`, `dataset` and `task`")
        if self.dataset is None and (self.subset or self.revision):
            raise ValueError("`subset` and `revision` go only with `dataset`")
        if self.task is not None and (self.split or self.encoding):
            raise ValueError("a `task` takes only a `size`")
        if self.task is None and self.size is not None:
            raise ValueError("`size` goes only with `task`")
        return self


class Data(Section):
    train: Source
    test: Source | None = None
    test_sets: dict[Annotated[str, Field(pattern=r"^[a-z0-9_]+$")], Source] = {}
    prompt_column: str | None = None
    answer_column: str | None = None
    system_prompt: str | None = None
    prompt_template: str | None = None
    chat_template: bool = True
    # Left out where it is empty, so that it changes no fingerprint of a run that does not use it.
    chat_template_kwargs: dict[str, JsonValue] = Field(default={}, exclude_if=lambda value: not value)
    max_prompt_tokens: Count = 1024

    @field_validator("chat_template_kwargs")
    @classmethod
    def _only_variables(cls, value: dict[str, JsonValue]) -> dict[str, JsonValue]:
        if taken := sorted(value.keys() & _NOT_TEMPLATE_VARIABLES):
            raise ValueError(f"`{taken[0]}` is set by grpo-flow, and is no option of a template; remove it")
        return value


class Vllm(Section):
    gpu_memory_utilization: Annotated[float, Field(gt=0, le=1)] = 0.3
    enforce_eager: bool = False
    tensor_parallel_size: Count = 1
    options: dict[str, JsonValue] = {}  # Further arguments of vLLM's `LLM`.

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
    engine: Literal["auto", "vllm", "torch"] = "auto"
    group_size: Count = 8
    max_new_tokens: Count = 256
    temperature: Annotated[float, Field(ge=0.01)] = 1.0  # vLLM would silently raise a lower one.
    max_logprob_gap: Positive | None = None  # None goes by the precision.
    replicas: Count | None = None  # None goes by the learner's devices.
    devices: Literal["auto", "shared", "own"] = "auto"
    vllm: Vllm = Vllm()


class Function(Section):
    """A user's function, and the limits on one call of it."""

    path: FunctionPath
    kwargs: dict[str, JsonValue] = {}
    timeout_seconds: Positive = 120.0
    memory_mb: Annotated[int, Field(ge=128)] = 4096
    on_error: Literal["stop", "skip"] = "stop"

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value

    @property
    def location(self) -> str:
        return self.path if self.path.endswith(".py") else self.path.rpartition(":")[0]

    @property
    def function_name(self) -> str:
        return "compute_score" if self.path.endswith(".py") else self.path.rpartition(":")[2]


class _Reward(Section):
    kind: str
    name: Annotated[str, Field(pattern=r"^\w+$")] | None = None
    weight: float = 1.0
    is_learned: ClassVar[bool] = False

    @property
    def column(self) -> str:
        return self.name or self.kind


class MathAnswerReward(_Reward):
    kind: Literal["math_answer"] = "math_answer"


class ExactMatchReward(_Reward):
    kind: Literal["exact_match"]
    ignore_case: bool = False


class FormatReward(_Reward):
    kind: Literal["format"]


class LengthReward(_Reward):
    kind: Literal["length"]
    target: CountOrZero = 0


class FunctionReward(_Reward, Function):
    kind: Literal["function"]
    per_step: bool = False

    @property
    def column(self) -> str:
        is_taken = self.function_name in SCORE_COLUMNS
        return self.name or (f"{self.function_name}_function" if is_taken else self.function_name)


class LearnedReward(_Reward):
    kind: Literal["reward_model"]
    is_learned: ClassVar[bool] = True
    sigmoid: bool = False


class ClassifierReward(_Reward):
    kind: Literal["classifier"]
    is_learned: ClassVar[bool] = True
    model: Model
    label: str | None = None
    sigmoid: bool = False
    max_tokens: Annotated[int, Field(ge=8)] = 2048


Reward = Annotated[
    MathAnswerReward
    | ExactMatchReward
    | FormatReward
    | LengthReward
    | FunctionReward
    | LearnedReward
    | ClassifierReward,
    Field(discriminator="kind"),
]


class Algorithm(Section):
    """None stands for the method's own default."""

    name: Literal[
        "grpo",
        "sft",
        "rft",
        "online_rft",
        "dpo",
        "reinforce",
        "ppo",
        "dr_grpo",
        "dapo",
        "gspo",
        "gvpo",
        "mean_variance",
    ] = "grpo"
    kl_coef: NonNegative | None = None
    kl_gradient: Literal["paper", "corrected"] = "paper"
    reset_reference: bool | None = None
    clip: Positive = 0.2
    clip_high: Positive | None = None
    updates_per_batch: Count = 1
    oversample: Count | None = None
    beta: Positive = 0.1
    variance_coef: float = 0.5
    gamma: Share = 1.0
    gae_lambda: Share = 0.95
    ppo_kl: Literal["reference_in_reward", "old_in_loss"] = "reference_in_reward"
    critic_learning_rate: Positive | None = None
    advantage: FunctionPath | None = None
    loss: FunctionPath | None = None

    @property
    def recipe(self) -> Recipe:
        return RECIPES[self.name]

    def resolved(self) -> Self:
        """Left unresolved in a run's config, so that a fork to another method gets that method's defaults."""
        keys = ("kl_coef", "reset_reference", "clip_high", "oversample")
        return self.model_copy(
            update={key: getattr(self.recipe, key) for key in keys if getattr(self, key) is None}
        )

    @property
    def needs_reference(self) -> bool:
        is_to_old = self.recipe.has_critic and self.ppo_kl == "old_in_loss"
        return self.recipe.takes_pairs or (bool(self.resolved().kl_coef) and not is_to_old)


class Lora(Section):
    rank: Count = 16
    alpha: Positive = 32.0
    target_modules: Literal["all-linear"] | Annotated[tuple[Name, ...], Field(min_length=1)] = "all-linear"


class Process(Section):
    """How outputs are split into reasoning steps, and how those are labelled."""

    delimiter: Name = "\n"
    completions: Count = 8
    labels: Literal["hard", "soft"] = "hard"
    max_outputs: Count = 256


class Optimizer(Section):
    learning_rate: NonNegative = 1e-6
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    weight_decay: NonNegative = 0.0
    max_grad_norm: Positive = 1.0
    warmup_steps: CountOrZero = 0
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    decay_steps: Count | None = None  # Not derived from `rounds`, so that a run can be extended.
    final_fraction: Annotated[float, Field(ge=0, le=1)] = 0.1

    @model_validator(mode="after")
    def _horizon(self) -> Self:
        if (self.schedule == "constant") != (self.decay_steps is None):
            raise ValueError("set `decay_steps` together with a linear or cosine `schedule`")
        return self


class Sft(Section):
    steps: Count = 100
    batch_size: Count = 16
    learning_rate: Positive = 2e-5


class RewardModel(Section):
    name: Name | None = None  # None starts from the policy of round 0.
    revision: str | None = None
    label: str | None = None
    pairs: Source | None = None
    supervision: Literal["outcome", "process"] = "outcome"
    retrain: bool = True
    lora: Lora | None = None
    loss: Literal["pairwise", "pointwise"] = "pairwise"
    learning_rate: Positive = 2e-5
    epochs: Count = 1
    batch_size: Count = 16
    max_tokens: Annotated[int, Field(ge=8)] = 2048
    initial_prompts: CountOrZero = 64
    heldout_prompts: CountOrZero = 16
    replay_fraction: Annotated[float, Field(ge=0, lt=1)] = 0.1
    replay_of: Literal["mix", "history"] = "mix"


class Learner(Section):
    processes: Count = 1
    device: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    token_budget: Count = 2048
    activation_checkpointing: bool = False
    offload: bool = False
    deterministic: bool = False
    matmul: Literal["auto", "plain"] = "auto"
    batching: Literal["auto", "tree", "padded"] = "auto"


class Ray(Section):
    address: Name | None = None
    cpus_per_worker: Count = 1
    retries: CountOrZero = 3
    wait_seconds: Positive = 600.0
    stall_seconds: Annotated[float, Field(ge=5)] = 300.0


class Evaluation(Section):
    max_prompts: CountOrZero = 200
    samples: CountOrZero = 0
    temperature: Annotated[float, Field(ge=0.01)] | None = None


class Checkpoint(Section):
    every_steps: CountOrZero = 25

    def is_due(self, step: int) -> bool:
        return self.every_steps > 0 and step % self.every_steps == 0


class RewardHacking(Section):
    action: Literal["warn", "stop", "ignore"] = "warn"
    window_steps: Annotated[int, Field(ge=3)] = 32
    threshold: Positive = 3.0  # In standard errors, for each of the two trends.


class Config(Section):
    model: Model
    data: Data
    seed: int = 0
    rounds: CountOrZero = 3
    steps_per_round: Count = 8
    prompts_per_step: Count = 4
    sampling: Sampling = Sampling()
    rewards: Annotated[tuple[Reward, ...], Field(min_length=1)] = (MathAnswerReward(),)
    judge: Function | None = None
    algorithm: Algorithm = Algorithm()
    optimizer: Optimizer = Optimizer()
    sft: Sft | None = None
    lora: Lora | None = None
    process: Process = Process()
    reward_model: RewardModel | None = None
    learner: Learner = Learner()
    ray: Ray = Ray()
    evaluation: Evaluation = Evaluation()
    checkpoint: Checkpoint = Checkpoint()
    reward_hacking: RewardHacking = RewardHacking()
    trackers: tuple[Literal["tensorboard", "wandb", "mlflow"], ...] = ()

    @property
    def has_process_model(self) -> bool:
        return self.reward_model is not None and self.reward_model.supervision == "process"

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        if self.sampling.group_size < 2 and self.algorithm.recipe.needs_groups:
            raise ValueError(
                f"sampling.group_size must be at least 2: {self.algorithm.name} compares each output "
                "with the rest of its group"
            )
        if self.reward_model and self.has_process_model and self.reward_model.pairs:
            raise ValueError(
                "reward_model.pairs have no step labels; remove them, or use outcome supervision"
            )
        if self.algorithm.advantage and self.algorithm.recipe.takes_pairs:
            raise ValueError(f"{self.algorithm.name} takes pairs, not advantages; remove algorithm.advantage")
        if "test" in self.data.test_sets:
            raise ValueError("`test` is the name of data.test; give that entry of data.test_sets another")
        kinds = [reward.kind for reward in self.rewards]
        columns = [*SCORE_COLUMNS, *(reward.column for reward in self.rewards)]
        if taken := [column for column in columns if columns.count(column) > 1]:
            raise ValueError(f"the score column `{taken[0]}` is taken; give that reward a `name` of its own")
        if "reward_model" in kinds and self.reward_model is None:
            raise ValueError(
                "`rewards` has a reward_model entry, but there is no `reward_model` section; "
                "add the section (`reward_model: {}` gives the defaults) or remove the entry"
            )
        return self
