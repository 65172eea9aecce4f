"""A run's figures by step and by round, from its manifests alone."""

from collections.abc import Iterable

from .artifact import Artifact, Row
from .manifest import Manifest, seconds_of
from .record import RunRecord

# Stage -> the keys of its summary that are reported.
STEP_FIGURES = {
    "sample": ("entropy", "mean_length", "truncated"),
    "score": ("reward", "learned_reward", "accuracy"),
    "drift": ("kl_from_start",),
    "label": ("true_score", "true_score_low", "true_score_high"),
    "advantage": ("no_signal", "unverified_signal"),
    "curriculum": ("resting_prompts",),
    "update": ("loss", "kl", "clip_fraction", "grad_norm", "learning_rate", "logprob_gap", "value_loss"),
}
ROUND_FIGURES = {
    "evaluate": ("accuracy", "mean_length", "truncated", "sampled_accuracy", "reward"),
    "reward_train": ("examples", "replayed", "accuracy_before", "accuracy_after", "auc_before", "auc_after"),
    "after_round": (),
}
_PREFIXES = {"evaluate": "heldout_", "reward_train": "reward_model_"}


def _by_source(figures: Row, prefix: str) -> Row:
    return {f"{prefix}reward/{name}": value for name, value in figures.get("sources", {}).items()}


def _named(artifact: Artifact) -> Row:
    stage, summary = artifact.address.stage, artifact.summary
    row = {_PREFIXES[stage] + key: summary.get(key) for key in ROUND_FIGURES[stage]}
    row |= _by_source(summary, "heldout_")
    for name, figures in summary.get("test_sets", {}).items():
        row |= {f"heldout/{name}/{key}": figures[key] for key in ("accuracy", "sampled_accuracy", "reward")}
        row |= _by_source(figures, f"heldout/{name}/")
    return row | {f"{stage}/{name}": value for name, value in summary.get("figures", {}).items()}


def heldout_row(evaluation: Artifact, record: RunRecord) -> Row:
    """Return the figures of an evaluation, with the number of steps before it."""
    return {"global_step": record.steps_done(evaluation.address)} | _named(evaluation)


def step_rows(artifacts: Iterable[Artifact], record: RunRecord, *, unfinished: bool = False) -> list[Row]:
    """Return a row of figures for each step whose update is committed.

    With `unfinished`, the steps that have been sampled and not yet trained on get a row too.
    """
    blank = dict.fromkeys(key for keys in STEP_FIGURES.values() for key in keys)
    rows: dict[tuple[int, float], Row] = {}
    manifests: dict[tuple[int, float], list[Manifest]] = {}
    done = []
    for artifact in artifacts:
        address, summary = artifact.address, artifact.summary
        if address.step is None or address.facts.is_checkpoint:
            continue
        place = {"round": address.round, "step": address.step, "global_step": record.steps_done(address)}
        row = rows.setdefault(address.position, place | blank | {"seconds": 0.0})
        row |= {key: summary.get(key) for key in STEP_FIGURES.get(address.stage, ())}
        row |= _named(artifact) if address.facts.is_evaluation else _by_source(summary, "")
        for source, figures in summary.get("by_source", {}).items():
            row |= {f"source/{source}/{name}": value for name, value in figures.items()}
        row |= {f"logged/{name}": value for name, value in summary.get("logged", {}).items()}
        manifests.setdefault(address.position, []).append(artifact.manifest)
        row["seconds"] = seconds_of(manifests[address.position])
        if address.stage == "sample" if unfinished else address.facts.is_update:
            done.append(row)
    return done


def round_rows(artifacts: Iterable[Artifact], record: RunRecord) -> list[Row]:
    """Return a row of figures for each round that has any, such as its held-out accuracy."""
    blank = dict.fromkeys(_PREFIXES[stage] + key for stage, keys in ROUND_FIGURES.items() for key in keys)
    rows: dict[int, Row] = {}
    for artifact in artifacts:
        round, stage = artifact.address.round, artifact.address.stage
        if stage in ROUND_FIGURES and artifact.address.step is None:
            row = rows.setdefault(round, {"round": round, "global_step": record.steps_in(round)} | blank)
            row |= _named(artifact)
    return list(rows.values())
