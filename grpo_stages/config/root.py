"""The whole config: its top-level settings, its sections, and the rules that span sections."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from .fields import Count, CountOrZero, Location, MayChange, Section, SettledAt
from .paths import function_path
from .sections.algorithm import Algorithm
from .sections.data import Data
from .sections.hardware import Learner, Ray
from .sections.models import Lora, ModelOrName
from .sections.optimizer import Optimizer, Sft
from .sections.reward_model import Process, RewardModel
from .sections.rewards import SCORE_COLUMNS, Function, MathAnswerReward, Reward
from .sections.safeguards import Checkpoint, RewardHacking
from .sections.sampling import Evaluation, Sampling


class Config(Section):
    """The settings of a run. Only `model` and `data.train` are required."""

    model: Annotated[ModelOrName, SettledAt("round-000/model")]
    """The model that the policy starts from."""
    data: Annotated[Data, SettledAt("round-000/prompts")]
    """The prompts, and how they are shown to the model."""
    seed: int = 0
    """The number from which every random choice of the run follows."""
    rounds: MayChange[CountOrZero] = 3
    """How many rounds are trained. With 0 there is only round 0, which measures the baseline."""
    steps_per_round: Count = 8
    """How many batches are sampled and trained on in each round."""
    prompts_per_step: Count = 4
    """How many prompts each step takes. A batch has this many times `sampling.group_size` rollouts."""
    sampling: Sampling = Sampling()
    """How rollouts are sampled."""
    rewards: Annotated[tuple[Reward, ...], Field(min_length=1)] = (MathAnswerReward(),)
    """The reward sources. A rollout's reward is their weighted sum."""
    judge: Annotated[Function, Location(function_path)] | None = None
    """Your own function that says whether a rollout is right. It labels the reward model's examples and
    measures accuracy, in place of the gold answers."""
    algorithm: Algorithm = Algorithm()
    """The training method."""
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
    checkpoint: Checkpoint = Checkpoint()
    """How often weights are stored within a round."""
    reward_hacking: RewardHacking = RewardHacking()
    """What happens if the policy seems to exploit a learned reward."""
    trackers: MayChange[tuple[Literal["tensorboard", "wandb", "mlflow"], ...]] = ()
    """Where else the run's figures are sent: any of `tensorboard`, `wandb` and `mlflow`. See
    docs/watching.md#tensorboard-wb-and-mlflow."""

    @property
    def has_process_model(self) -> bool:
        """Whether there is a reward model that scores each reasoning step."""
        return self.reward_model is not None and self.reward_model.supervision == "process"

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
