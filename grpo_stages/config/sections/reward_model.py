"""The settings of the learned reward model."""

from typing import Annotated, Literal

from pydantic import Field

from ..fields import AtRoundStart, BelowOne, Count, CountOrZero, Name, Positive, Section
from ..paths import ModelName
from .data import SourceOrName
from .models import Lora

HELDOUT_SHARE = 0.15


class RewardModel(Section):
    """The reward model, which learns from the rollouts. It steers the policy only if `rewards` lists it."""

    name: ModelName | None = None
    """Any model that takes a score head, or a trained sequence classifier. The default is the policy of
    round 0, or the policy's base model if the policy trains adapters (`lora`)."""
    revision: str | None = None
    """A branch, tag or commit of that model on the hub."""
    label: str | None = None
    """The class to reward, for a classifier with more than two."""
    pairs: SourceOrName | None = None
    """Preference pairs, each a chosen and a rejected reply, for the reward model's first training."""
    supervision: Literal["outcome", "process"] = "outcome"
    """Whether it scores a rollout's `outcome`, or each reasoning step of its `process`."""
    retrain: bool = True
    """Whether it is trained again after each round. If not, the model of round 0 stays."""
    refresh_steps: Annotated[Count | None, AtRoundStart()] = None
    """With `retrain`, it is also retrained after this many steps within a round. Each retraining stores its
    weights."""
    history: Literal["replay", "all"] | None = None
    """Which earlier examples it trains on again: a `replay` of some, or `all`. The default is `all` with
    `labels`, and otherwise `replay`, as in the paper."""
    targets: Literal["verdicts", "grades"] | None = None
    """Whether it learns the judge's `verdicts`, right or wrong, or its exact `grades`. The default is
    `grades` with `labels`, and otherwise `verdicts`."""
    keep_better: bool | None = None
    """Whether the previous model stays if the retrained one is worse on held-out labels. The default is true
    with `labels`."""
    lora: Lora | None = None
    """Adapters to train in place of the whole reward model."""
    loss: Literal["pairwise", "pointwise"] = "pairwise"
    """The loss: `pairwise` for Bradley-Terry, or `pointwise` for cross-entropy."""
    label_smoothing: BelowOne = 0.0
    """Each target moves this share of the way to 0.5. It keeps a model that sees
    the same few labels many times from becoming sure of everything."""
    learning_rate: Positive = 2e-5
    """The learning rate. Each retraining starts a fresh AdamW."""
    head_learning_rate: Positive | None = None
    """The learning rate of the score head. The default is `learning_rate`. A new head starts at zero, and
    needs a much higher rate to learn from few labels."""
    schedule: Literal["constant", "linear"] = "constant"
    """Whether the rates are `constant`, or fall to 0 in a `linear` way within each retraining."""
    epochs: Count = 1
    """How many times it goes through its examples at each retraining."""
    batch_size: Count = 16
    """How many examples each optimizer step learns from."""
    max_tokens: Annotated[int, Field(ge=8)] = 2048
    """The most tokens that it reads. A longer input loses its start."""
    initial_prompts: CountOrZero = 64
    """How many prompts are sampled for the examples of round 0. With `labels`, the budget decides that,
    unless this is 0."""
    heldout_prompts: CountOrZero = 16
    """How many training prompts it is measured on and never trained on. At most a quarter of the training
    prompts are held out. With `labels`, `heldout_share` is used instead."""
    heldout_share: BelowOne = HELDOUT_SHARE
    """The share of prompts whose labels it is measured on and never trained on. It applies to given pairs,
    to all labels of a run with `labels`, and to imported labels where the run has no verifier."""
    replay_fraction: BelowOne = 0.1
    """The share of examples that are replayed from earlier rounds."""
    replay_of: Literal["mix", "history"] = "mix"
    """Whether `replay_fraction` is a share of the round's training `mix`, or of the whole `history`."""


class Process(Section):
    """How reasoning steps are found and labelled. See docs/reference/other-methods.md#process-supervision."""

    delimiter: Name = "\n"
    """The text that ends a reasoning step."""
    completions: Count = 8
    """How many times the policy completes a rollout from each step, to label that step."""
    labels: Literal["hard", "soft"] = "hard"
    """A `hard` label says whether any completion was right, and a `soft` one is the share that were."""
    max_outputs: Count = 256
    """The most rollouts whose steps are labelled for training in one round."""
