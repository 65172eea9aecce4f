"""The whole config: its top-level settings, its sections, and the rules that span sections."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from .fields import Count, CountOrZero, MayChange, NotSteered, Positive, Section, SettledAt, added
from .paths import FunctionPath
from .sections.algorithm import Algorithm
from .sections.data import Data
from .sections.hardware import Learner, Ray
from .sections.judges import Function, HumanJudge, Judge
from .sections.labels import Labels
from .sections.models import Lora, PolicyOrName
from .sections.optimizer import Optimizer, Sft
from .sections.reward_model import Process, RewardModel
from .sections.rewards import SCORE_COLUMNS, MathAnswerReward, Reward, RewardOrFunction
from .sections.safeguards import Checkpoint, RewardHacking
from .sections.sampling import Evaluation, Sampling
from .sections.sandbox import UnitTests
from .sections.speed import Curriculum, Overlap
from .sections.tools import EnvironmentPath, ToolCalls, ToolPath

MAX_BATCH = 2**20


class Config(Section):
    """The settings of a run. Only `model` and `data.train` are required."""

    model: Annotated[PolicyOrName, SettledAt("round-000/model")]
    """The model that the policy starts from."""
    data: Data
    """The prompts, and how they are shown to the model."""
    seed: int = 0
    """The number from which every random choice of the run follows."""
    rounds: MayChange[CountOrZero] = 3
    """How many rounds are trained. With 0 there is only round 0, which measures the baseline."""
    steps_per_round: Count = 8
    """How many batches are sampled and trained on in each round."""
    epochs: Annotated[Positive | None, NotSteered("Add rounds with --rounds instead.")] = added(None)
    """The run's length, in passes over the training prompts. It replaces `steps_per_round`: the steps that
    these passes need are divided among the `rounds`."""
    prompts_per_step: Count = 4
    """How many prompts each step takes. A batch has this many times `sampling.group_size` rollouts."""
    sampling: Sampling = Sampling()
    """How rollouts are sampled."""
    tools: Annotated[tuple[ToolPath, ...], SettledAt("round-000/prompts")] = ()
    """The functions that the policy may call, each as `file.py:name`, or `python` for a sandboxed Python.
    A name may also stand for a list of functions. See docs/reference/tools.md."""
    environment: Annotated[EnvironmentPath | None, SettledAt("round-000/prompts")] = None
    """A class, as `file.py:Name`, of which each rollout gets an instance. Its public methods are tools."""
    tool_calls: ToolCalls = ToolCalls()
    """The limits on the calls of tools."""
    rewards: Annotated[tuple[RewardOrFunction, ...], Field(min_length=1)] = (MathAnswerReward(),)
    """The reward sources. A rollout's reward is their weighted sum. An entry that is only
    `file.py:name` stands for that function."""
    judge: Judge | None = None
    """What says whether a rollout is right: your own function, `{kind: llm}`, `{kind: unit_tests}` or
    `{kind: human}`. It labels the reward model's examples and measures accuracy, in place of the reference
    answers."""
    labels: Labels | None = None
    """A budget for the judge. Without one, the judge is asked about every rollout."""
    max_unscored_steps: MayChange[CountOrZero] = 3
    """The run stops after this many steps in a row in which no rollout got a reward, or the judge failed
    on every rollout. A resume does those steps again. 0 turns this off."""
    algorithm: Algorithm = Algorithm()
    """The training method."""
    curriculum: Curriculum | None = added(None)
    """Samples mostly the prompts that give a signal. `{}` turns it on with its defaults."""
    overlap: Overlap = Overlap()
    """Which stages run at the same time."""
    optimizer: Optimizer = Optimizer()
    """The policy's optimizer."""
    sft: Annotated[Sft | None, SettledAt("round-000/sft")] = None
    """A supervised warm start. By default there is none."""
    lora: Annotated[Lora | None, SettledAt("round-000/model")] = None
    """Adapters to train in place of the whole policy."""
    process: Process = Process()
    """How reasoning steps are found and labelled, for process supervision."""
    reward_model: RewardModel | None = None
    """A learned reward model. Leave it out to use only rules and functions as rewards."""
    learner: Learner = Learner()
    """The device, the precision and the memory that the models use."""
    ray: Ray = Ray()
    """The Ray cluster, for a run with several processes."""
    evaluation: Evaluation = Evaluation()
    """How the policy is measured after each round."""
    after_round: tuple[FunctionPath, ...] = added(())
    """Your own functions, each as `file.py:name`, which run after each round and return a table to store.
    See docs/guides/python.md#a-stage-of-your-own."""
    checkpoint: Checkpoint = Checkpoint()
    """How often weights are stored within a round."""
    reward_hacking: RewardHacking = RewardHacking()
    """What happens if the policy seems to exploit a learned reward."""
    trackers: MayChange[tuple[Literal["tensorboard", "wandb", "mlflow"], ...]] = ()
    """Where else the run's figures are sent: any of `tensorboard`, `wandb` and `mlflow`. See
    docs/reference/monitoring.md#tensorboard-wb-and-mlflow."""

    @property
    def has_process_model(self) -> bool:
        """Whether there is a reward model that scores each reasoning step."""
        return self.reward_model is not None and self.reward_model.supervision == "process"

    @property
    def has_step_rewards(self) -> bool:
        """Whether a reward model or a function rewards each reasoning step."""
        return self.has_process_model or any(getattr(each, "per_step", False) for each in self.rewards)

    @property
    def has_tools(self) -> bool:
        """Whether rollouts are conversations with tools or an environment."""
        return bool(self.tools or self.environment)

    @property
    def groups_per_step(self) -> int:
        """How many prompts a training step samples a group for, with any oversampling."""
        factor = None if self.curriculum else self.algorithm.resolved().oversample  # It refills instead.
        return self.prompts_per_step * (factor or 1)

    @property
    def selects_rollouts(self) -> bool:
        """Whether a step's rewards decide which of its rollouts the reference and the update see."""
        return bool(self.curriculum or self.algorithm.skip_no_signal or self.algorithm.train_rollouts)

    @property
    def first_rollouts(self) -> int:
        """How many rollouts of a group the curriculum scores first. A reward that ranks needs them all."""
        size, chosen = self.sampling.group_size, self.curriculum and self.curriculum.first_rollouts
        is_ranked = any(getattr(each, "ranks", False) for each in self.rewards)
        return size if is_ranked else min(size, chosen or max(2, size // 2))

    @property
    def rollouts_per_step(self) -> int:
        """How many rollouts a training step samples."""
        return self.groups_per_step * self.sampling.group_size

    @property
    def kl_rollouts(self) -> int:
        """On how many of a step's rollouts the KL from the starting policy is measured."""
        count = self.reward_hacking.kl_rollouts
        return (8 * bool(self.labels) if count is None else count) * self.algorithm.recipe.is_on_policy

    @property
    def reward_model_trainings(self) -> int:
        """How many times the reward model is trained in the planned rounds, round 0 included."""
        in_a_round = sum(map(self.retrains_after, range(1, self.steps_per_round + 1)))
        return 1 + self.rounds * in_a_round if self.reward_model else 0

    @property
    def unit_tests(self) -> list[UnitTests]:
        """The judge and the rewards that run unit tests."""
        return [each for each in (self.judge, *self.rewards) if isinstance(each, UnitTests)]

    @property
    def plugins(self) -> list[str]:
        """The user's functions that run in the training process."""
        return [path for path in (self.algorithm.advantage, self.algorithm.loss, *self.after_round) if path]

    @property
    def heldout_rewards(self) -> tuple[Reward, ...]:
        """The rewards that evaluation measures. A rank within a group says nothing about the policy."""
        return tuple(each for each in self.rewards if not getattr(each, "ranks", False))

    @property
    def acting_judge(self) -> Judge | None:
        """The `judge`. Without one, it is a `unit_tests` reward, unless a reward checks reference answers."""
        if self.judge or any(each.kind in ("math_answer", "exact_match") for each in self.rewards):
            return self.judge
        return next(map(UnitTests.pick, self.unit_tests), None)

    def is_judge(self, reward: Reward) -> bool:
        """Say whether a reward is the same function, language model or unit tests as the judge."""
        if isinstance(reward, UnitTests):
            return isinstance(judge := self.acting_judge, UnitTests) and judge.deciding == reward.deciding
        keys = {"path", "kwargs", "model", "rubric", "reasons", "ranks", "per_step"}
        own = reward.model_dump(include=keys, exclude_defaults=True)
        return bool(self.judge and own and own == self.judge.model_dump(include=keys, exclude_defaults=True))

    def evaluates_after(self, step: int) -> bool:
        """Say whether the policy is evaluated after this step of a round, besides at the round's end."""
        every = self.evaluation.every_steps
        return bool(
            self.evaluation.max_prompts and every and step % every == 0 and step < self.steps_per_round
        )

    def retrains_after(self, step: int) -> bool:
        """Say whether the reward model is retrained after this step of a round."""
        model = self.reward_model
        every = (model and model.refresh_steps) or self.steps_per_round
        return bool(model and model.retrain) and (step % every == 0 or step == self.steps_per_round)

    def labels_after(self, step: int) -> bool:
        """Say whether a run with `labels` asks its judge after this step of a round."""
        if self.labels is None:
            return False
        every = self.labels.every_steps or (self.steps_per_round if isinstance(self.judge, HumanJudge) else 1)
        return step % every == 0 or step == self.steps_per_round or self.retrains_after(step)

    @model_validator(mode="before")
    @classmethod
    def _with_environment_reward(cls, settings: Any) -> Any:
        """Add an environment's own reward to the list, as TRL does. It replaces the default list."""
        rewards = (
            settings.get("rewards", ())
            if isinstance(settings, dict) and settings.get("environment")
            else None
        )
        if not isinstance(rewards, list | tuple):
            return settings
        kinds = [
            each.get("kind") if isinstance(each, dict) else getattr(each, "kind", None) for each in rewards
        ]
        return (
            settings
            if "environment" in kinds
            else settings | {"rewards": [*rewards, {"kind": "environment"}]}
        )

    @model_validator(mode="after")
    def _batches_can_be_held(self) -> Self:
        sizes = {
            "prompts_per_step times sampling.group_size": self.rollouts_per_step,
            "evaluation.samples": self.evaluation.samples,
            "sft.batch_size": self.sft.batch_size if self.sft else 0,
        }
        for name, size in sizes.items():
            if size > MAX_BATCH:
                raise ValueError(f"{name} is {size:,}, and a batch can hold {MAX_BATCH:,} rollouts; lower it")
        if self.algorithm.mini_batches > self.prompts_per_step:
            raise ValueError(
                f"a step's {self.prompts_per_step} groups cannot fill {self.algorithm.mini_batches} "
                "mini-batches; lower algorithm.mini_batches, or raise prompts_per_step"
            )
        return self

    @model_validator(mode="after")
    def _tools_can_be_used(self) -> Self:
        if self.has_tools and self.has_step_rewards:
            raise ValueError(
                "reasoning steps cannot span tool calls; use outcome supervision, without `per_step`"
            )
        if self.sampling.stop and (self.has_tools or self.has_step_rewards):
            raise ValueError("sampling.stop works neither with tools nor with process supervision; remove it")
        if self.has_tools and not self.data.chat_template:
            raise ValueError("tools are shown through the chat template; remove data.chat_template=false")
        if self.environment is None and any(reward.kind == "environment" for reward in self.rewards):
            raise ValueError("`rewards` has an environment entry, but there is no `environment`; add one")
        return self

    @model_validator(mode="after")
    def _rollouts_can_be_selected(self) -> Self:
        algorithm, recipe = self.algorithm, self.algorithm.recipe
        if not self.selects_rollouts:
            return self
        name = "algorithm.train_rollouts" if algorithm.train_rollouts else "algorithm.skip_no_signal"
        name = "curriculum" if self.curriculum else name
        if not recipe.needs_groups or recipe.takes_pairs:
            raise ValueError(
                f"{name} suits only a method that compares the rewards of a group, and {algorithm.name} "
                "does not; remove it, or use grpo"
            )
        if self.has_step_rewards:
            raise ValueError(
                f"{name} needs one reward for each rollout; remove it, or use outcome supervision"
            )
        if (algorithm.train_rollouts or 0) > self.sampling.group_size:
            raise ValueError(
                f"a group has only {self.sampling.group_size} rollouts; lower algorithm.train_rollouts, or "
                "raise sampling.group_size"
            )
        return self

    @model_validator(mode="after")
    def _labels_can_be_used(self) -> Self:
        model = self.reward_model
        if model and model.refresh_steps and self.has_process_model:
            raise ValueError("reward_model.refresh_steps needs outcome supervision; remove it")
        ranks = self.judge is not None and self.judge.ranks
        if ranks and model and (self.has_process_model or model.loss == "pointwise"):
            raise ValueError(
                "a judge that `ranks` gives only pairs; use the pairwise loss and outcome supervision"
            )
        if self.labels is None:
            return self
        if self.has_process_model or self.algorithm.recipe.needs_verdicts:
            user = "process supervision" if self.has_process_model else self.algorithm.name
            raise ValueError(f"{user} needs a verdict on every rollout; remove `labels`")
        if self.labels.effective_share < 1 and any(map(self.is_judge, self.rewards)):
            raise ValueError(
                "the judge is also a reward, so it would be asked about every rollout; replace that reward "
                "with {kind: reward_model}, or set labels.share=1"
            )
        if model and model.loss == "pairwise" and min(self.labels.per_group, self.sampling.group_size) < 2:
            raise ValueError("pairs need a labels.per_group and a sampling.group_size of at least 2")
        if self.labels.choice == "favourites" and all(each.kind != "reward_model" for each in self.rewards):
            raise ValueError("labels.choice=favourites needs a reward of the kind reward_model; add one")
        return self

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        if self.sampling.group_size < 2 and self.algorithm.recipe.needs_groups:
            raise ValueError(
                f"sampling.group_size must be at least 2: {self.algorithm.name} compares each rollout "
                "with the rest of its group"
            )
        if self.reward_model and self.has_process_model and self.reward_model.pairs:
            raise ValueError(
                "reward_model.pairs have no step labels; remove them, or use outcome supervision"
            )
        if self.algorithm.advantage and self.algorithm.recipe.takes_pairs:
            raise ValueError(f"{self.algorithm.name} takes pairs, not advantages; remove algorithm.advantage")
        if "test" in self.data.test_sets:
            raise ValueError("the name `test` is reserved for data.test; rename that entry of data.test_sets")
        if len({Function(path=path).function_name for path in self.after_round}) < len(self.after_round):
            raise ValueError(
                "two functions of `after_round` have the same name, so their tables would too; rename one"
            )
        kinds = [reward.kind for reward in self.rewards]
        columns = [*SCORE_COLUMNS, *(reward.score_column for reward in self.rewards)]
        if taken := [column for column in columns if columns.count(column) > 1]:
            raise ValueError(f"the score column `{taken[0]}` is taken; give that reward a `name` of its own")
        if "reward_model" in kinds and self.reward_model is None:
            raise ValueError(
                "`rewards` has a reward_model entry, but there is no `reward_model` section; "
                "add the section (`reward_model: {}` gives the defaults) or remove the entry"
            )
        return self
