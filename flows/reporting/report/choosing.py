"""Choosing the groups that a report holds, so that it stays small enough to open and to send."""

import json
import re
import zlib
from collections.abc import Collection, Iterator, Sequence
from statistics import fmean, median

from ....storage import Artifact, Row, UserError
from ....storage.catalog import ROLLOUT_TABLES
from ..figures import Figures
from ..groups import GroupReader, shortened, spread

# The shares of a run's bytes for every step, for the steps that stand out, and for rollouts outside steps.
FOR_STEPS, FOR_NOTABLE, FOR_OTHERS = 0.65, 0.25, 0.1
DIPS = WARNED = 5
LENGTHS = (4000, 2000, 1000, 500, 200)  # Texts are cut to the first of these at which the groups fit.
MAX_RATIO = 4  # Text that compresses better than this still takes time to unpack.


def _bytes(group: Row) -> float:
    text = json.dumps(group).encode()
    return max(len(zlib.compress(text, 1)), len(text) / MAX_RATIO)


def _dips(steps: Sequence[Row]) -> list[int]:
    """Return the steps whose reward fell furthest below that of the five steps before."""
    known = [row for row in steps if row["reward"] is not None]
    falls = {
        row["global_step"]: median(each["reward"] for each in known[max(0, at - 5) : at]) - row["reward"]
        for at, row in enumerate(known)
        if at
    }
    return [step for step in sorted(falls, key=lambda step: -falls[step])[:DIPS] if falls[step] > 0]


def _notable(run: Figures) -> dict[int, str]:
    """Return the steps that stand out, each with the reason."""
    reasons = dict.fromkeys(_dips(run.steps), "reward dipped")
    reasons |= dict.fromkeys(spread(run.warned_steps, WARNED), "hacking warning")
    trained = set(map(run.step_of, run.of_stage("update")))
    for step in [row["global_step"] for row in run.steps if row["global_step"] not in trained][:1]:
        reasons[step] = f"{reasons[step]}, not trained on" if step in reasons else "not trained on"
    return {row["global_step"]: "" for row in run.steps[-1:]} | reasons


def _printed(groups: Sequence[Row], warned: Collection[str]) -> set[str]:
    """Return the rollouts whose ids were printed: those of a warning, and each source's first error."""
    rollouts = [each for group in groups for each in group["rollouts"]]
    errors = {error.partition(" ")[0]: each["id"] for each in rollouts[::-1] for error in each["errors"]}
    return {*errors.values(), *(each["id"] for each in rollouts if each["id"] in warned)}


def _ends(group: Row, printed: Collection[str]) -> Row:
    """Return the group with only its best and its worst rollout, and any whose id was printed."""
    ranked = sorted(group["rollouts"], key=lambda each: each["reward"] or 0)
    kept = {ranked[0]["id"], ranked[-1]["id"], *printed}
    return group | {"rollouts": [each for each in group["rollouts"] if each["id"] in kept]}


def _fitted(groups: Sequence[Row], printed: Collection[str], room: float) -> list[Row]:
    """Return the best and the worst group, those with printed ids, and as many of the first as fit.

    The order of prompts is random, so the first groups are a fair sample. They get `is_fair`.
    """
    ranked = sorted(
        (at for at, each in enumerate(groups) if each["reward"] is not None),
        key=lambda at: groups[at]["reward"],
    )
    named = (
        at for at, group in enumerate(groups) if any(each["id"] in printed for each in group["rollouts"])
    )
    needed = {0, *ranked[:1], *ranked[-1:], *named}
    for length in LENGTHS:
        held = {at: shortened(groups[at], length) for at in needed}
        if (left := room - sum(map(_bytes, held.values()))) >= 0:
            break
    else:
        return [_ends(held[at], printed) for at in sorted(held)]
    for at, whole in enumerate(groups):
        group = shortened(whole, length)
        if at not in held and (left := left - _bytes(group)) < 0:
            break
        held[at] = group | {"is_fair": True}
    return [held[at] for at in sorted(held)]


def _note_figures(row: Row, groups: Sequence[Row], phrases: Sequence[str]) -> None:
    """Add to a step's row the figures that no manifest has."""
    scored = [group for group in groups if group["range"] is not None]
    row["equal_rewards"] = sum(not group["range"] for group in scored) / len(scored) if scored else None
    texts = [each["text"].lower() for group in groups for each in group["rollouts"]]
    row |= {f"phrase/{phrase}": fmean(phrase.lower() in text for text in texts) for phrase in phrases}
    row["random_labels"] = [
        [each["label"] for each in group["rollouts"] if each["correct"] is not None and each["is_random"]]
        for group in groups
    ]


def sources_of(run: Figures) -> list[Artifact]:
    """Return the artifacts that hold rollouts."""
    return [
        artifact
        for artifact in run.artifacts
        if any(
            name in artifact.table_names and artifact.manifest.files[f"{name}.parquet"].rows
            for name in ROLLOUT_TABLES
        )
    ]


def asked_for(runs: Sequence[Figures], steps: Sequence[int | str]) -> list[set[str]]:
    """Return for each run the addresses of the rollouts that `--step` names, by number, address or id."""
    found: list[set[str]] = [set() for _ in runs]
    for text in (str(step).strip().strip("/") for step in steps):
        place = re.sub(
            r"(step-\d+)(/(sample|score|advantage|update))?$", r"\1/sample", text.partition(":")[0]
        )
        matches = [
            {
                str(each.address)
                for each in sources_of(run)
                if place == str(each.address)
                or (each.address.stage == "sample" and text == str(run.step_of(each)))
            }
            for run in runs
        ]
        if not any(matches):
            raise UserError(
                f"There is no step {text!r}. Give a number up to {max(len(run.steps) for run in runs)}, "
                "or an address such as round-001/step-0002 or round-001/evaluate."
            )
        found = [old | new for old, new in zip(found, matches, strict=True)]
    return found


def batches_of(run: Figures, room: float, whole: Collection[str], phrases: Sequence[str]) -> Iterator[Row]:
    """Yield each batch of rollouts with the groups that fit, in about `room` compressed bytes for them all.

    The batches at the addresses `whole` come on top, uncut. This also completes the rows of `run.steps`.
    """
    reader, notable, sources = GroupReader(run.folder), _notable(run), sources_of(run)
    rows = {row["global_step"]: row for row in run.steps}
    warned = {each["rollout_id"] for warning in run.warnings for each in warning["rollouts"]}
    for source in sources:
        groups, step = (
            reader.groups(source),
            run.step_of(source) if source.address.stage == "sample" else None,
        )
        if step is None:
            share = FOR_OTHERS / (len(sources) - len(rows))
        else:
            share = FOR_STEPS / len(rows) + FOR_NOTABLE / len(notable) * (step in notable)
            _note_figures(rows[step], groups, phrases)
        held = [group | {"is_fair": True} for group in groups]
        yield {
            "address": str(source.address),
            "step": step,
            "note": notable.get(step or 0, ""),
            "weights": list(reader.weights(source).items()),
            "total": len(groups),
            "groups": held
            if str(source.address) in whole
            else _fitted(groups, _printed(groups, warned), share * room),
        }
