"""A run's figures by step and by round, from its manifests alone."""

from collections.abc import Iterable

from .artifact import Artifact, Row

# Stage -> the keys of its summary that are reported.
STEP_FIGURES = {
    "sample": ("entropy", "mean_length", "truncated"),
    "score": ("reward", "learned_reward", "accuracy"),
    "drift": ("kl_from_start",),
    "label": ("true_score", "true_score_low", "true_score_high"),
    "advantage": ("no_signal", "unverified_signal"),
    "update": ("loss", "kl", "clip_fraction", "grad_norm", "learning_rate", "logprob_gap", "value_loss"),
}
ROUND_FIGURES = {
    "evaluate": ("accuracy", "mean_length", "truncated"),
    "reward_train": ("examples", "replayed", "accuracy_before", "accuracy_after", "auc_before", "auc_after"),
}
_PREFIXES = {"evaluate": "heldout_", "reward_train": "reward_model_"}


def _named(artifact: Artifact) -> Row:
    stage = artifact.address.stage
    return {_PREFIXES[stage] + key: artifact.summary[key] for key in ROUND_FIGURES[stage]}


def heldout_row(evaluation: Artifact, steps_per_round: int) -> Row:
    """Return the figures of an evaluation, with the number of steps before it."""
    return {"global_step": evaluation.address.steps_done(steps_per_round)} | _named(evaluation)


def step_rows(artifacts: Iterable[Artifact], steps_per_round: int) -> list[Row]:
    """Return a row of figures for each step whose update is committed."""
    blank = dict.fromkeys(key for keys in STEP_FIGURES.values() for key in keys)
    rows: dict[tuple[int, float], Row] = {}
    done = []
    for artifact in artifacts:
        address, summary = artifact.address, artifact.summary
        if address.step is None or address.facts.is_checkpoint:
            continue
        done_so_far = address.steps_before(steps_per_round) + 1
        place = {"round": address.round, "step": address.step, "global_step": done_so_far}
        row = rows.setdefault(address.position, place | blank | {"seconds": 0.0})
        row |= {key: summary.get(key) for key in STEP_FIGURES.get(address.stage, ())}
        row |= {f"reward/{name}": value for name, value in summary.get("sources", {}).items()}
        for source, figures in summary.get("by_source", {}).items():
            row |= {f"source/{source}/{name}": value for name, value in figures.items()}
        row |= {f"logged/{name}": value for name, value in summary.get("logged", {}).items()}
        if address.facts.is_evaluation:
            row |= _named(artifact)
        row["seconds"] += artifact.manifest.seconds
        if address.facts.is_update:
            done.append(row)
    return done


def round_rows(artifacts: Iterable[Artifact], steps_per_round: int) -> list[Row]:
    """Return a row of figures for each round that has been evaluated or has trained its reward model."""
    blank = dict.fromkeys(_PREFIXES[stage] + key for stage, keys in ROUND_FIGURES.items() for key in keys)
    rows: dict[int, Row] = {}
    for artifact in artifacts:
        round, stage = artifact.address.round, artifact.address.stage
        if stage in ROUND_FIGURES and artifact.address.step is None:
            row = rows.setdefault(round, {"round": round, "global_step": round * steps_per_round} | blank)
            row |= _named(artifact)
    return list(rows.values())
