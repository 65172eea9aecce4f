"""Iterative GRPO: Algorithm 1 of DeepSeekMath (Shao et al. 2024).

Where it departs from the paper: the reference is reset at the end of a round rather than the start of the
next, the verifier may add to the learned reward or replace it, and round 0 makes what the paper takes as
given. Each name below is an artifact, and each argument an edge of the graph.
"""

from typing import Protocol

from grpo_flow.grpo_stages.config import Config
from grpo_flow.grpo_stages.stage import Stage
from grpo_flow.grpo_stages.stages.advantage import ADVANTAGE
from grpo_flow.grpo_stages.stages.checkpoint import CHECKPOINT
from grpo_flow.grpo_stages.stages.evaluate import EVALUATE
from grpo_flow.grpo_stages.stages.logprobs import LOGPROBS
from grpo_flow.grpo_stages.stages.model import MODEL
from grpo_flow.grpo_stages.stages.prompts import PROMPTS
from grpo_flow.grpo_stages.stages.reset_reference import RESET_REFERENCE
from grpo_flow.grpo_stages.stages.reward_data import REWARD_DATA
from grpo_flow.grpo_stages.stages.reward_train import REWARD_TRAIN
from grpo_flow.grpo_stages.stages.sample import SAMPLE
from grpo_flow.grpo_stages.stages.score import SCORE
from grpo_flow.grpo_stages.stages.sft import SFT
from grpo_flow.grpo_stages.stages.update import UPDATE
from grpo_flow.storage.artifact import Artifact


class Run(Protocol):
    def __call__(
        self, stage: Stage, round: int, step: int | None = None, /, **inputs: Artifact | list[Artifact] | None
    ) -> Artifact: ...


def last_stage_of_round(config: Config) -> Stage:
    return EVALUATE if config.evaluation.max_prompts else RESET_REFERENCE


def iterative_grpo(config: Config, rounds: int, run: Run) -> None:
    policy = model = run(MODEL, 0)
    prompts = run(PROMPTS, 0, model=model)
    if config.sft:
        policy = run(SFT, 0, policy=policy, prompts=prompts)
    reference, reward_model, history = policy, None, []
    if config.reward_model:
        history.append(run(REWARD_DATA, 0, policy=policy, prompts=prompts))
        pretrained = model if config.reward_model.name else policy
        reward_model = run(REWARD_TRAIN, 0, reward_model=pretrained, examples=history[0], prompts=prompts)
    if config.evaluation.max_prompts:
        run(EVALUATE, 0, policy=policy, prompts=prompts)

    for round in range(1, rounds + 1):
        samples, verdicts = [], []
        for step in range(1, config.steps_per_round + 1):
            at = (round, step)
            rollouts = run(SAMPLE, *at, policy=policy, prompts=prompts)
            scores = run(SCORE, *at, rollouts=rollouts, prompts=prompts, reward_model=reward_model)
            logprobs = run(LOGPROBS, *at, rollouts=rollouts, reference=reference)
            advantages = run(ADVANTAGE, *at, rollouts=rollouts, scores=scores)
            policy = run(
                UPDATE, *at, policy=policy, rollouts=rollouts, logprobs=logprobs, advantages=advantages
            )
            samples.append(rollouts)
            verdicts.append(scores)
            if config.checkpoint.is_due(step) and step < config.steps_per_round:
                run(CHECKPOINT, *at, policy=policy)

        policy = run(CHECKPOINT, round, policy=policy)
        if config.reward_model:
            examples = run(
                REWARD_DATA,
                round,
                policy=policy,
                prompts=prompts,
                rollouts=samples,
                scores=verdicts,
                history=history,
            )
            history = [*history, examples]
            reward_model = run(
                REWARD_TRAIN, round, reward_model=reward_model, examples=examples, prompts=prompts
            )
        reference = run(RESET_REFERENCE, round, policy=policy)
        if config.evaluation.max_prompts:
            run(EVALUATE, round, policy=policy, prompts=prompts)
