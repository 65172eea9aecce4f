"""The stages of an evaluation: pin the model and the prompts, and measure."""

from dataclasses import replace
from functools import partial

from ....storage import Artifact, UserError
from ...config import Config
from ...plan import Run
from ...stages import evaluate, model, prompts
from ...stages.scoring_models import SCORING_MODELS
from ...stages.stage import Stage, StageContext, Summary
from .subjects import Subject


def _prompt_settings(config: Config) -> prompts.Settings:
    settings = prompts.settings(config)
    by_gold = any(each.kind in ("math_answer", "exact_match") for each in config.rewards)
    needs = settings.needs.model_copy(update={"is_evaluation": True, "needs_gold": by_gold})
    return settings.model_copy(update={"needs": needs, "pairs": None})


def _copy_prompts(
    source: Artifact, context: StageContext, settings: prompts.Settings, *, model: Artifact
) -> Summary:
    """Take the test sets that a run has pinned. Its files may have changed since, or be gone."""
    room = model.summary["context_length"] - settings.needs.max_new_tokens
    if source.summary["longest_prompt"] > room:
        raise UserError(
            "The model's context has no room for sampling.max_new_tokens after the run's longest prompt. "
            "Lower sampling.max_new_tokens, or give the prompts with --data."
        )
    for name in (name for name in source.table_names if name.startswith("test")):
        context.draft.copy_table(source, name)
    # Another model's tokenizer may need more tokens for the same prompt.
    return source.summary | {"longest_prompt": min(room, settings.data.max_prompt_tokens)}


def _prompts_stage(pinned: Artifact | None) -> Stage:
    stage = replace(prompts.PROMPTS, settings=_prompt_settings)
    return replace(stage, run=partial(_copy_prompts, pinned)) if pinned else stage


# A frozen policy needs no optimizer state.
EVALUATE = replace(
    evaluate.EVALUATE,
    settings=lambda config: evaluate.settings(config).model_copy(update={"is_frozen": True}),
)


def evaluation(subject: Subject, config: Config, pinned: Artifact | None, run: Run) -> None:
    """Call `run` for each stage. The prompts are those of `pinned`, or else they are read from the data."""
    parent, stage, own = subject.run, subject.stage, subject.own_config()
    if not (parent and stage and own):
        policy = run(model.MODEL, 0)
        run(EVALUATE, 0, policy=policy, prompts=run(_prompts_stage(pinned), 0, model=policy))
        return
    round, first = stage.address.round + 1, parent.artifacts("model")[0]
    scoring_models = parent.newest("scoring_models", round - 1)
    if model.settings(config).new_since(model.settings(own)).models:
        scoring_models = run(SCORING_MODELS, round, 0, previous=scoring_models or first)
    shown = run(_prompts_stage(pinned), round, 0, model=first)
    trained = [each for each in parent.artifacts("reward_train") if each.address.order <= stage.address.order]
    kept = [each for each in trained if each.has_folder("reward_model")][-1:]
    reward_model = trained[-1] if own.reward_model and kept and not kept[0].is_pruned else None
    models = {"reward_model": reward_model, "scoring_models": scoring_models}
    run(EVALUATE, round, 0, policy=subject.policy, prompts=shown, **models)
