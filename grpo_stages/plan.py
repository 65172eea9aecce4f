"""Iterative GRPO: Algorithm 1 of DeepSeekMath (Shao et al. 2024).

Each call of `run` is one stage, and returns the artifact that the stage stored. The artifacts that it takes
as arguments are the edges of the graph.

The loop departs from the paper in three ways. The reference is reset at the end of a round, and not at the
start of the next. The verifier may add to the learned reward or replace it. Round 0 makes the starting policy
and the first reward model, which the paper takes as given.
"""

from typing import Protocol

from ..storage import Artifact
from .config import Config
from .stages.advantage import ADVANTAGE
from .stages.checkpoint import CHECKPOINT
from .stages.evaluate import EVALUATE
from .stages.logprobs import LOGPROBS
from .stages.model import MODEL
from .stages.prompts import PROMPTS
from .stages.reset_reference import RESET_REFERENCE
from .stages.reward_data import REWARD_DATA
from .stages.reward_train import REWARD_TRAIN
from .stages.sample import SAMPLE
from .stages.score import SCORE
from .stages.sft import SFT
from .stages.stage import Stage
from .stages.step_labels import STEP_LABELS
from .stages.update import UPDATE


class Run(Protocol):
    """The function through which the plan asks for a stage."""

    def __call__(
        self, stage: Stage, round: int, step: int | None = None, /, **inputs: Artifact | list[Artifact] | None
    ) -> Artifact:
        """Return the stage's artifact for this round and step. An input that is None is left out."""


def iterative_grpo(config: Config, rounds: int, run: Run) -> None:
    """Call `run` for every stage in order, from round 0 to the end of round `rounds`."""
    algorithm, recipe = config.algorithm.resolved(), config.algorithm.recipe
    history: list[Artifact] = []

    def train_reward_model(round: int, previous: Artifact | None, **samples: list[Artifact]) -> Artifact:
        labels = None
        if config.has_process_model:
            labels = run(STEP_LABELS, round, policy=policy, prompts=prompts, **samples)
        examples = run(
            REWARD_DATA, round, policy=policy, prompts=prompts, labels=labels, history=[*history], **samples
        )
        history.append(examples)
        return run(REWARD_TRAIN, round, reward_model=previous, examples=examples, prompts=prompts)

    def evaluate(round: int) -> None:
        if config.evaluation.max_prompts:
            ranker = reward_model if config.evaluation.samples else None
            run(EVALUATE, round, policy=policy, prompts=prompts, reward_model=ranker)

    policy = model = run(MODEL, 0)
    prompts = run(PROMPTS, 0, model=model)
    if config.sft:
        policy = run(SFT, 0, policy=policy, prompts=prompts)
    starting, reference, reward_model = policy, policy, None
    if config.reward_model:
        reward_model = train_reward_model(0, model if config.reward_model.name or config.lora else policy)
    evaluate(0)

    for round in range(1, rounds + 1):
        round_rollouts, round_scores = [], []
        for step in range(1, config.steps_per_round + 1):
            at = round, step
            critic = policy if recipe.has_critic else None  # The policy's artifact includes its critic.
            rollouts = run(SAMPLE, *at, policy=policy if recipe.is_on_policy else starting, prompts=prompts)
            scores = run(SCORE, *at, rollouts=rollouts, prompts=prompts, reward_model=reward_model)
            logprobs = run(LOGPROBS, *at, rollouts=rollouts, reference=reference, policy=critic)
            values = logprobs if critic else None  # That stage also stores the critic's values.
            advantages = run(ADVANTAGE, *at, rollouts=rollouts, scores=scores, logprobs=values)
            # This stage takes all of the paper's μ optimizer steps on the batch.
            policy = run(
                UPDATE, *at, policy=policy, rollouts=rollouts, logprobs=logprobs, advantages=advantages
            )
            round_rollouts.append(rollouts)
            round_scores.append(scores)
            if config.checkpoint.is_due(step) and step < config.steps_per_round:
                run(CHECKPOINT, *at, policy=policy)

        policy = run(CHECKPOINT, round, policy=policy)
        if config.reward_model and config.reward_model.retrain:
            reward_model = train_reward_model(
                round, reward_model, rollouts=round_rollouts, scores=round_scores
            )
        if algorithm.reset_reference:
            reference = run(RESET_REFERENCE, round, policy=policy)
        evaluate(round)


STAGES_BY_NAME = {stage.name: stage for stage in list(globals().values()) if isinstance(stage, Stage)}
