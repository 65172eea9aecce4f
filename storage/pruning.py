"""Freeing space by deleting checkpoints, which the stored updates can rebuild, and old reward models."""

from pathlib import Path

from pydantic import BaseModel

from .altering import drop_weights
from .artifact import Artifact
from .best_round import require_best_round
from .record import Event
from .run_folder import RunFolder


class Pruning(BaseModel):
    """What `prune` deleted, or in a dry run would delete. Artifacts are given by their addresses."""

    pruned: list[str]
    freed_bytes: int
    kept_inexact: list[str]  # The checkpoints that were kept because they could not be rebuilt exactly.
    reward_models: list[str] = []


def _heavy_bytes(folder: RunFolder, artifact: Artifact) -> int:
    """Return the size of the weights that an artifact still has in this run's own folder."""
    if not artifact.path.resolve().is_relative_to(folder.path.resolve()):
        return 0
    files = artifact.manifest.files.items()
    sizes = {artifact.path / name: file.bytes for name, file in files if not name.endswith(".parquet")}
    return sum(sizes[path] for path in folder.mirror.holds(list(sizes)))


def _old_reward_models(folder: RunFolder, kept_rounds: list[int]) -> list[Artifact]:
    """Return the reward models of the complete rounds, but for the newest at the end of each of these rounds.

    A round that is under way keeps all its own, since a stage in the background may not have used one yet.
    """
    done = folder.rounds_done()
    trained = (each for each in folder.artifacts("reward_train") if each.address.round <= done)
    models = [each for each in trained if each.has_folder("reward_model")]
    kept = [each for end in kept_rounds for each in [m for m in models if m.address.round <= end][-1:]]
    return [each for each in models[:-1] if each not in kept and _heavy_bytes(folder, each)]


def _check_replayable(folder: RunFolder) -> None:
    """Check the lineage, and every file that re-applying the updates needs.

    After pruning, these files are the only way to get the deleted weights back.
    """
    folder.check_lineage()
    for artifact in folder.artifacts():
        if artifact.address.facts.holds_policy or artifact.address.step is not None:
            for name in artifact.kept_files if not artifact.address.facts.trains_reward_model else ():
                artifact.file(name)


def _set_up(update: Artifact) -> list[object]:
    runtime, versions = update.manifest.runtime, update.manifest.versions
    return [
        *map(runtime.get, ("hardware", "threads", "precision", "ranks")),
        *map(runtime.get, ("onednn", "onednn_layers", "weight_gradients")),
        *map(versions.get, ("torch", "transformers")),
    ]


def _inexact_rounds(folder: RunFolder) -> set[int]:
    """Return the rounds whose checkpoints could not be rebuilt bit for bit on the run's latest set-up."""
    updates = folder.artifacts("update")
    rounds = {
        update.address.round
        for update in updates
        if not update.manifest.runtime["deterministic"]
        or _set_up(update) != _set_up(updates[-1])
        or update.manifest.settings["function"]  # A user's loss, whose file may change.
    }
    for _, at in folder.inexact_replays():
        rounds |= {at.round, at.round + (at.step is None)}
    return rounds


def prune(
    run: str | Path,
    *,
    inexact: bool = False,
    dry_run: bool = False,
    keep_best: bool = False,
    reward_models: bool = False,
) -> Pruning:
    """Delete the weights and optimizer state of every round's checkpoint but the newest.

    With `reward_models`, also delete the old reward models, which nothing rebuilds. With `keep_best`, the
    best round keeps its checkpoint and its reward model.
    """
    folder = RunFolder(run)
    folder.record()  # Before the lock, which would create the folder.
    with folder.locked():
        best = [require_best_round(folder).round] if keep_best else []
        ends = [artifact for artifact in folder.artifacts("checkpoint") if artifact.address.step is None]
        old = [end for end in ends[:-1] if end.address.round not in best and _heavy_bytes(folder, end)]
        inexact_rounds = _inexact_rounds(folder)
        kept = [end for end in old if end.address.round in inexact_rounds and not inexact]
        chosen = [end for end in old if end not in kept]
        # A round that is under way may have to be done again, with the model that it began with.
        models = _old_reward_models(folder, [*best, folder.rounds_done()]) if reward_models else []
        result = Pruning(
            pruned=[str(end.address) for end in chosen],
            freed_bytes=sum(_heavy_bytes(folder, each) for each in (*chosen, *models)),
            kept_inexact=[str(end.address) for end in kept],
            reward_models=[str(each.address) for each in models],
        )
        if (chosen or models) and not dry_run:
            _check_replayable(folder)
            for artifact in (*chosen, *models):
                drop_weights(folder, artifact)
            folder.amend_record(Event(kind="pruned", details=result.model_dump()))
    return result
