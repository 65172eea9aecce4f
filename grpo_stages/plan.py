"""Iterative GRPO: Algorithm 1 of DeepSeekMath (Shao et al. 2024).

Each call of `run` is one stage, and returns the artifact that the stage stored. The artifacts that it takes
as arguments are the edges of the graph.

The loop departs from the paper in three ways. The reference is reset at the end of a round, and not at the
start of the next. The verifier may add to the learned reward or replace it. Round 0 makes the starting policy
and the first reward model, which the paper takes as given. With `labels` there is a fourth: the judge sees
only some rollouts, and the reward model may also be retrained within a round. With `overlap.lag`,
a round's steps are sampled and scored that many steps before they are trained on.

The executor may run a stage in the background, and return a stand-in for its artifact. So the plan only
passes artifacts on, and never reads them.
"""

from collections import defaultdict, deque
from typing import Protocol

from ..storage import Artifact
from .config import Config, ConfigHistory
from .stages.advantage import ADVANTAGE
from .stages.after_round import AFTER_ROUND
from .stages.checkpoint import CHECKPOINT
from .stages.curriculum import CURRICULUM
from .stages.drift import DRIFT
from .stages.evaluate import EVALUATE
from .stages.imported import IMPORTED
from .stages.label import LABEL
from .stages.logprobs import LOGPROBS
from .stages.model import MODEL
from .stages.prompts import PROMPTS
from .stages.reset_reference import RESET_REFERENCE
from .stages.reward_data import REWARD_DATA
from .stages.reward_train import REWARD_TRAIN
from .stages.sample import SAMPLE, SAMPLE_WITH_CURRICULUM
from .stages.score import SCORE
from .stages.scoring_models import SCORING_MODELS
from .stages.sft import SFT
from .stages.stage import Stage
from .stages.step_labels import STEP_LABELS
from .stages.update import UPDATE

Given = Artifact | list[Artifact] | None


class Run(Protocol):
    """The function through which the plan asks for a stage."""

    def __call__(self, stage: Stage, round: int, step: int | None = None, /, **inputs: Given) -> Artifact:
        """Return the stage's artifact for this round and step. An input that is None is left out.

        The result is None for a stage that runs only when it has work, if it has none.
        """


def _emptied(lists: dict[str, list[Artifact]]) -> dict[str, list[Artifact]]:
    return {name: lists.pop(name) for name in list(lists)}


def iterative_grpo(configs: ConfigHistory, rounds: int, run: Run) -> None:
    """Call `run` for every stage in order, from round 0 to the end of round `rounds`."""
    config: Config = configs.at(0)
    history: list[Artifact] = []  # The examples of every training of the reward model.
    unlearnt: dict[str, list[Artifact]] = defaultdict(list)  # What has come in since the last one.
    unlabelled: dict[str, list[Artifact]] = defaultdict(list)  # The steps that the judge has yet to see.
    labels: Artifact | None = None
    scoring_models: Artifact | None = None  # Those that have joined the run since round 0.
    newest: dict[str, Artifact] = {}  # The last artifact of each stage that carries state from step to step.

    def sample_and_score(round: int, step: int) -> tuple[Artifact, Artifact]:
        models = {"reward_model": reward_model, "scoring_models": scoring_models}
        inputs: dict[str, Given] = {"policy": policy if config.algorithm.recipe.is_on_policy else starting}
        if config.curriculum:
            inputs |= {"previous": newest.get("sample"), "curriculum": newest.get("curriculum"), **models}
        stage = SAMPLE_WITH_CURRICULUM if config.curriculum else SAMPLE
        newest["sample"] = rollouts = run(stage, round, step, prompts=prompts, **inputs)
        is_chained = step > 1 and any(each.is_learned for each in config.rewards)
        previous = newest["score"] if is_chained else None
        newest["score"] = run(
            SCORE, round, step, rollouts=rollouts, prompts=prompts, previous=previous, **models
        )
        return rollouts, newest["score"]

    def train_reward_model(
        previous: Artifact | None, round: int, step: int | None = None, /, **new: Given
    ) -> Artifact:
        at = round, step
        if config.has_process_model:
            sampled = {name: new.get(name) for name in ("rollouts", "scores")}
            new["labels"] = run(STEP_LABELS, *at, policy=policy, prompts=prompts, **sampled)
        history.append(run(REWARD_DATA, *at, policy=policy, prompts=prompts, history=[*history], **new))
        return run(REWARD_TRAIN, *at, reward_model=previous, examples=history[-1], prompts=prompts)

    def first_labels(round: int, step: int | None = None) -> dict[str, Given]:
        nonlocal labels
        if history or not config.labels:
            return {}
        labels = run(LABEL, round, step, policy=policy, prompts=prompts, previous=labels)
        return {"chosen": [labels]}

    def evaluate(round: int, step: int | None = None) -> Artifact | None:
        if not config.evaluation.max_prompts:
            return None
        is_used = config.evaluation.samples or any(each.kind == "reward_model" for each in config.rewards)
        models = {"reward_model": reward_model if is_used else None, "scoring_models": scoring_models}
        return run(EVALUATE, round, step, policy=policy, prompts=prompts, **models)

    policy = model = run(MODEL, 0)
    prompts = run(PROMPTS, 0, model=model)
    if config.sft:
        policy = run(SFT, 0, policy=policy, prompts=prompts)
    starting, reference, reward_model = policy, policy, None
    if config.reward_model:
        base = model if config.reward_model.name or config.lora else policy
        reward_model = train_reward_model(base, 0, **first_labels(0))
    evaluate(0)

    for round in range(1, rounds + 1):
        # Step 0 takes in what has changed since the last round: settings, data and imported labels.
        config, renewed = configs.at(round), configs.renewals(round)
        algorithm, recipe = config.algorithm.resolved(), config.algorithm.recipe
        if "scoring_models" in renewed:
            scoring_models = run(SCORING_MODELS, round, 0, previous=scoring_models or model)
        if "prompts" in renewed:
            prompts = run(PROMPTS, round, 0, model=model, previous=prompts)
            newest.pop("sample", None)  # The order of the prompts begins anew.
        if "examples" in renewed:
            history.clear()
        if config.reward_model:
            imported = None if config.has_process_model else run(IMPORTED, round, 0, policy=policy)
            new_model = scoring_models if "reward_model" in renewed else None
            if imported or new_model or not history:
                given = {"imported": imported, "new_model": new_model, **first_labels(round, 0)}
                reward_model = train_reward_model(new_model or reward_model, round, 0, **given)
        else:
            reward_model = None

        steps: dict[str, list[Artifact]] = defaultdict(list)
        sampled: deque[tuple[Artifact, Artifact]] = deque()  # The steps that await their update.
        for step in range(1, config.steps_per_round + 1):
            at = round, step
            for ahead in range(
                step + len(sampled), min(step + config.overlap.lag, config.steps_per_round) + 1
            ):
                sampled.append(sample_and_score(round, ahead))
            rollouts, scores = sampled.popleft()
            critic = policy if recipe.has_critic else None  # The policy's artifact includes its critic.
            chosen_by = scores if config.selects_rollouts else None
            logprobs = run(
                LOGPROBS, *at, rollouts=rollouts, reference=reference, policy=critic, scores=chosen_by
            )
            if config.kl_rollouts:
                run(DRIFT, *at, rollouts=rollouts, starting=starting)
            values = logprobs if critic else None  # That stage also stores the critic's values.
            advantages = run(ADVANTAGE, *at, rollouts=rollouts, scores=scores, logprobs=values)
            if config.curriculum:
                previous = newest.get("curriculum")
                newest["curriculum"] = run(
                    CURRICULUM, *at, rollouts=rollouts, scores=scores, previous=previous
                )
            # This stage takes all of the paper's μ optimizer steps on the batch.
            policy = run(
                UPDATE, *at, policy=policy, rollouts=rollouts, logprobs=logprobs, advantages=advantages
            )
            if config.checkpoint.is_due(step) and step < config.steps_per_round:
                run(CHECKPOINT, *at, policy=policy)

            # Without a budget, `score` has labelled every rollout. With one, the judge sees a chosen few.
            for kept in (steps, unlabelled if config.labels else unlearnt):
                kept["rollouts"].append(rollouts)
                kept["scores"].append(scores)
            if config.labels_after(step):
                labels = run(LABEL, *at, prompts=prompts, previous=labels, **_emptied(unlabelled))
                unlearnt["chosen"].append(labels)
            if config.retrains_after(step) and step < config.steps_per_round:
                reward_model = train_reward_model(reward_model, *at, **_emptied(unlearnt))
            if config.evaluates_after(step):
                evaluate(*at)

        policy = run(CHECKPOINT, round, policy=policy)
        new = _emptied(unlearnt)
        if config.retrains_after(config.steps_per_round):
            reward_model = train_reward_model(reward_model, round, None, **new)
        if algorithm.reset_reference:
            reference = run(RESET_REFERENCE, round, policy=policy)
        evaluation = evaluate(round)
        if config.after_round:
            run(AFTER_ROUND, round, policy=policy, prompts=prompts, evaluation=evaluation, **steps)


# Of two stages with one name, this has the later, which needs all that the other does.
STAGES_BY_NAME = {stage.name: stage for stage in list(globals().values()) if isinstance(stage, Stage)}
