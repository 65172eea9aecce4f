"""A run as pandas frames, and the lineage of any of its rollouts."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from .address import Address
from .artifact import Artifact
from .catalog import ROLLOUT_TABLES
from .chosen_labels import chosen_labels
from .errors import UserError
from .left_out import left_out
from .metrics import round_rows, step_rows
from .run_folder import RunFolder

if TYPE_CHECKING:
    import pandas as pd


class Training(BaseModel):
    """A reward model that trained on a rollout, and whether the rollout was replayed from its history."""

    reward_model: str
    replayed: bool


class Trace(BaseModel):
    """The lineage of one rollout: what sampled and scored it, and what was trained on it."""

    rollout_id: str
    completion: str
    messages: list[dict[str, Any]] | None = None  # The turns of a rollout with tools.
    sampled_by: str  # The address of the policy.
    policy_digest: str | None  # None if the completion came with the prompt and was not sampled.
    scored_by: str | None  # The address of the reward model, if one was part of the reward.
    reward: float | None
    correct: bool | None
    updated: str | None  # The address of the update that trained on it, or None if no update did.
    trained: list[Training]  # The reward models that had it among their examples.
    left_out: str | None = None  # Why its step's update did not train on it.


class StoredRun:
    """A run's tables and figures, read as pandas frames.

    A fork includes what it shares with its parent. Every table is checked against its hash.
    """

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        folder.record()  # This fails if there is no run.

    def table(self, name: str) -> "pd.DataFrame":
        """Return one table across the whole run. `name` is `STAGE/TABLE`, such as `score/scores`.

        The frame begins with the column `round`, and with `step` if the stage runs within a step.
        """
        import pandas as pd

        from .schemas import SCHEMAS

        stage, _, table = name.partition("/")
        artifacts = self._folder.artifacts(stage) if stage in SCHEMAS else []
        parts = [(each.address, each.table(table)) for each in artifacts if table in each.table_names]
        if not parts and table not in SCHEMAS.get(stage, ()):
            known = [f"{stage}/{table}" for stage, tables in SCHEMAS.items() for table in tables]
            known += dict.fromkeys(f"{stage}/{table}" for each in artifacts for table in each.table_names)
            raise UserError(f"There is no table {name!r}. The tables are: {', '.join(dict.fromkeys(known))}.")
        frames, has_steps = [], any(address.step is not None for address, _ in parts)
        for address, part in parts or [(Address(0, None, stage), SCHEMAS[stage][table].empty_table())]:
            frame = part.to_pandas()
            place = {"round": address.round} | ({"step": address.step} if has_steps else {})
            taken = {column: f"{table}_{column}" for column in place}
            frames.append(pd.concat([pd.DataFrame(place, frame.index), frame.rename(columns=taken)], axis=1))
        return pd.concat(frames, ignore_index=True)

    def rollouts(self) -> "pd.DataFrame":
        """Return every step's rollouts, with their prompts, scores, reference log-probs and advantages."""
        frame = self.table("sample/rollouts")
        prompts = self.table("prompts/train").rename(columns={"round": "pinned_in"})
        prompts = prompts[["pinned_in", "prompt_id", "prompt", "answer"]].drop_duplicates()
        pins = prompts.pinned_in.unique()  # A prompt's answer may have been corrected between two of them.
        frame["pinned_in"] = pins[pins.searchsorted(frame["round"], "right") - 1]
        frame = frame.merge(prompts, on=["pinned_in", "prompt_id"], how="left").drop(columns="pinned_in")
        for name in ("logprobs/logprobs", "advantage/advantages", "score/scores"):
            other = self.table(name).drop(columns=["round", "step"], errors="ignore")
            frame = frame.merge(other, on="rollout_id", how="left", suffixes=("", "_reward"))
        if len(chosen := self.table("label/labels").set_index("rollout_id")):
            frame = frame.assign(
                **{name: frame.rollout_id.map(chosen[name]) for name in ("label", "correct")}
            )
        return frame

    def steps(self) -> "pd.DataFrame":
        """Return a row for each finished step, with its reward, accuracy, KL and other figures."""
        import pandas as pd

        return pd.DataFrame(step_rows(self._folder.artifacts(), self._folder.record()))

    def rounds(self) -> "pd.DataFrame":
        """Return a row for each round, with its held-out accuracy and the reward model's figures."""
        import pandas as pd

        return pd.DataFrame(round_rows(self._folder.artifacts(), self._folder.record()))

    def _trainings(self, rollout_id: str, from_round: int) -> Iterator[Training]:
        for model in self._folder.artifacts("reward_train"):
            if model.address.round >= from_round and model.summary["trained"]:
                for row in self._folder.input_of(model, "examples").rows("examples"):
                    if rollout_id in (row["rollout_id"], row["rejected_rollout_id"]):
                        yield Training(reward_model=str(model.address), replayed=row["replayed"])
                        break

    def trace(self, rollout_id: str) -> Trace:
        """Return the lineage of a rollout, given an id such as `round-001/step-0002/sample:g0.3`."""
        place = rollout_id.partition(":")[0]
        source = self._folder.find(Address.parse(place)) if Address.is_valid(place) else None
        tables = set(ROLLOUT_TABLES).intersection(source.table_names) if source else ()
        rows = [
            row for name in tables if source for row in source.rows(name) if row["rollout_id"] == rollout_id
        ]
        if source is None or not rows:
            raise UserError(
                f"{self._folder} has no rollout {rollout_id!r}. An id reads like "
                "round-001/step-0002/sample:g0.3."
            )

        def beside(stage: str) -> Artifact | None:
            return self._folder.find(source.address._replace(stage=stage))

        row, scored_by = rows[0], None
        if scores := beside("score"):
            row = next(score for score in scores.rows("scores") if score["rollout_id"] == rollout_id) | row
            if any(reward["kind"] == "reward_model" for reward in scores.manifest.settings["rewards"]):
                scored_by = scores.manifest.inputs["reward_model"].address
        is_first = source.address.stage == "label"  # Round 0 samples and labels in one stage.
        first = {each["rollout_id"]: each for each in source.rows("labels")} if is_first else {}
        row |= (first or chosen_labels(self._folder, source.address)).get(rollout_id, {})
        update = beside("update")
        reason = left_out(self._folder.input_of(update, "advantages")).get(rollout_id) if update else None
        return Trace(
            rollout_id=rollout_id,
            completion=rows[0]["completion"],
            messages=json.loads(rows[0].get("messages") or "null"),
            sampled_by=source.manifest.inputs["policy"].address,
            policy_digest=row["policy_digest"],
            scored_by=scored_by,
            reward=row.get("reward"),
            correct=row.get("correct"),
            updated=str(update.address) if update and not reason else None,
            left_out=reason,
            trained=list(self._trainings(rollout_id, source.address.round)),
        )


def open_run(run: str | Path) -> StoredRun:
    """Open a run folder for reading. It takes no lock, so the run may be training."""
    return StoredRun(RunFolder(run))
