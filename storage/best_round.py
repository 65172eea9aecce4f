"""Which round did best on held-out prompts, and what `--at best` or `--at round-002` stands for."""

import re
from typing import NamedTuple

from .address import Address
from .artifact import Artifact
from .errors import UserError
from .manifest import FileRecord, flatten
from .run_folder import RunFolder

# The first of these figures that the newest evaluation has decides which round is best.
MEASURES = {"sampled_accuracy": "sampled accuracy", "accuracy": "accuracy", "fixed_reward": "reward"}


class BestRound(NamedTuple):
    """The round with the highest held-out score. Among equals it is the earliest."""

    round: int
    measure: str  # Its name in `MEASURES`.
    score: float

    @property
    def shown(self) -> str:
        """The score as text."""
        return format(self.score, ".4g" if self.measure == "reward" else ".1%")


def _yardstick(folder: RunFolder, evaluation: Artifact, key: str) -> list[object]:
    """Return what an evaluation measured with. Two scores can be compared only if this is equal."""
    manifest = evaluation.manifest
    prompts = folder.find(Address.parse(manifest.inputs["prompts"].address))
    test = prompts.manifest.files["test.parquet"] if prompts else FileRecord(sha256="", bytes=0, rows=0)
    prefixes = ("rewards", "sources") if key == "fixed_reward" else ("verifier.kind", "verifier.judge")
    graders = {
        # A corrected function counts as the same one, unless it is a lambda, whose name is `function`.
        name: re.sub(r"^(?!function@)(\w+)@.*", r"\1", value) if "source" in name and value else value
        for name, value in flatten(manifest.settings)
        if name.startswith(prefixes) and name not in manifest.locations and not name.endswith("on_error")
    }
    temperature = manifest.settings["temperature"] if key == "sampled_accuracy" else None
    return [test.sha256, min(test.rows or 0, manifest.settings["max_prompts"]), graders, temperature]


def comparable_evaluations(folder: RunFolder) -> tuple[str, list[Artifact]]:
    """Return the key in `MEASURES` that decides, and the rounds' evaluations that measured as the newest."""
    evaluations = [each for each in folder.artifacts("evaluate") if each.address.step is None]
    known = (
        (each, key) for each in evaluations[::-1] for key in MEASURES if each.summary.get(key) is not None
    )
    if (found := next(known, None)) is None:
        return "accuracy", []
    key, yardstick = found[1], _yardstick(folder, *found)
    scored = (each for each in evaluations if each.summary.get(key) is not None)
    return key, [each for each in scored if _yardstick(folder, each, key) == yardstick]


def best_round(folder: RunFolder) -> BestRound | None:
    """Return the best of the rounds that were measured as the newest was, or None if none has a score."""
    key, evaluations = comparable_evaluations(folder)
    best = max(evaluations, key=lambda each: each.summary[key], default=None)
    return BestRound(best.address.round, MEASURES[key], best.summary[key]) if best else None


def require_best_round(folder: RunFolder) -> BestRound:
    """Return the best round. Raise a `UserError` if no round has a held-out score."""
    if best := best_round(folder):
        return best
    raise UserError(
        f"{folder} has no held-out score, so it has no best round. Name a round instead. "
        "A held-out score needs evaluation, and a verifier or a reward besides the run's own reward model."
    )


def named_round(folder: RunFolder, text: str) -> int | None:
    """Return the finished round that `best`, `last` or `round-002` names, or None for any other text."""
    name, done = text.strip().strip("/"), folder.rounds_done()
    if name == "best":
        return require_best_round(folder).round
    if name == "last":
        return done
    if (match := re.fullmatch(r"round-(\d{1,9})", name)) is None:
        return None
    if int(match[1]) > done:
        raise UserError(f"{folder} has not finished {name}. Its last whole round is round-{done:03d}.")
    return int(match[1])


def stage_at(folder: RunFolder, text: str) -> Artifact:
    """Return the artifact at an address. The name of a round stands for its last stage."""
    if (round := named_round(folder, text)) is None:
        return folder.require(Address.parse(text))
    ends = [address for address in folder.addresses() if address.round == round]
    return folder.require(ends[-1] if ends else Address(round, None, "prompts"))


def policy_after(folder: RunFolder, at: Artifact | None) -> Artifact:
    """Return the newest policy that existed once the stage `at` was committed, or else the newest of all."""
    addresses = [address for address in folder.addresses() if address.facts.makes_policy]
    if not addresses:
        raise UserError(f"{folder} has no model yet. Train it first.")
    return folder.require([each for each in addresses if at is None or each.order <= at.address.order][-1])
