"""Stored rollouts as people read them: each prompt with its rollouts, their rewards and their advantages."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import TypeVar

from ...grpo_stages.algorithms.means import mean
from ...grpo_stages.core.prompts import as_messages, stored_prompt
from ...grpo_stages.stages.pinned import PinnedInputs
from ...storage import Artifact, Row, RunFolder
from ...storage.catalog import ROLLOUT_TABLES
from ...storage.chosen_labels import chosen_labels
from ...storage.left_out import left_out

Item = TypeVar("Item")
# A table has only some of the columns in the second line.
_COLUMNS = [
    *("rollout_id", "group_id", "prompt_id", "completion", "finish_reason"),
    *("observation", "correct", "label", "label_error"),
]


def spread(items: Sequence[Item], count: int) -> list[Item]:
    """Return at most `count` evenly spaced items, from the first to the last."""
    if len(items) <= count:
        return list(items)
    return [items[round(index * (len(items) - 1) / max(1, count - 1))] for index in range(count)]


def shorten(text: str, limit: int) -> str:
    """Cut a text to about `limit` characters by removing its middle, since the answer is at the end."""
    return text if len(text) <= limit else f"{text[: limit // 2]} […] {text[-limit // 2 :]}"


def _rows(artifact: Artifact | None, table: str) -> list[Row]:
    return artifact.rows(table) if artifact and table in artifact.table_names else []


def _by_id(artifact: Artifact | None, table: str) -> dict[str, Row]:
    return {row["rollout_id"]: row for row in _rows(artifact, table)}


def _prompt(row: Row, observation: str | None) -> Row:
    messages = as_messages(stored_prompt(row))
    questions = [message["content"] for message in messages if message["role"] == "user"]
    whole = "\n".join(f"[{message['role']}] {message['content']}" for message in messages)
    return {
        "prompt_id": row["prompt_id"],
        "question": (questions or [messages[-1]["content"]])[-1] + (observation or ""),
        "prompt": whole if len(messages) > 1 else None,
        "answer": row["answer"],
    }


class GroupReader:
    """Reads the groups of any stage that samples, with all that later stages have stored about them."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._pinned = folder, PinnedInputs(folder)

    def _beside(self, source: Artifact, stage: str) -> Artifact | None:
        is_step = source.address.stage == "sample"
        return self._folder.find(source.address._replace(stage=stage)) if is_step else None

    def weights(self, source: Artifact) -> dict[str, float]:
        """Return the weight of each reward source that scored these rollouts, by its column."""
        scored = self._beside(source, "score") or source
        names, rewards = scored.summary.get("sources", ()), scored.manifest.settings.get("rewards", ())
        # An evaluation lists the reward model among its rewards even if it had none to ask.
        asked = [each for each in rewards if len(rewards) == len(names) or each["kind"] != "reward_model"]
        return {name: reward["weight"] for name, reward in zip(names, asked, strict=True)}

    def _prompts(self, source: Artifact, ids: set[str]) -> dict[str, Row]:
        prompts = self._folder.input_of(source, "prompts")
        kind = "test" if source.address.facts.is_evaluation else "train"
        tables = (
            self._pinned.prompts(prompts, name) for name in prompts.table_names if name.startswith(kind)
        )
        return {name: row for table in tables for name, row in table.by_id(ids).items()}

    def _rollouts(self, source: Artifact, rows: Sequence[Row]) -> list[Row]:
        scored, advantages = self._beside(source, "score") or source, self._beside(source, "advantage")
        scores, labels, sources = _by_id(scored, "scores"), _by_id(source, "labels"), self.weights(source)
        if scored is not source and scored.manifest.settings["verifier"].get("has_budget"):
            labels = chosen_labels(self._folder, source.address)
        values, reasons = _by_id(advantages, "advantages"), left_out(advantages) if advantages else {}
        errors: dict[str, dict[str, str]] = defaultdict(dict)  # Rollout id -> each error -> its source.
        steps: dict[str, list[Row]] = defaultdict(list)
        for error in _rows(scored, "errors"):
            errors[error["rollout_id"]][error["error"]] = error["source"]
        for step in _rows(scored, "steps"):
            own = values.get(step["rollout_id"])
            advantage = own and own["advantages"][step["end_token"]]
            steps[step["rollout_id"]].append(
                {"text": step["text"], "reward": step["reward"], "advantage": advantage}
            )

        def shown(name: str, row: Row) -> Row:
            failures = {row["label_error"]: "judge"} if row.get("label_error") else {}
            return {
                "id": name,
                "text": row["completion"],
                "truncated": row["finish_reason"] != "stop",
                "correct": row.get("correct"),
                "label": row.get("label"),
                "is_random": row.get("is_random", True),  # Its label counts toward the true score.
                "reward": row.get("reward"),
                "sources": [row.get(source) for source in sources],
                "advantage": fmean(values[name]["advantages"] or [0]) if name in values else None,
                "left_out": reasons.get(name),
                "errors": [f"{source} {error}" for error, source in (failures | errors[name]).items()],
                "steps": steps[name],
            }

        names = [row["rollout_id"] for row in rows]
        return [
            shown(name, row | scores.get(name, {}) | labels.get(name, {}))
            for name, row in zip(names, rows, strict=True)
        ]

    def groups(self, source: Artifact) -> list[Row]:
        """Return the groups that a stage sampled, in their stored order."""
        tables = [name for name in ROLLOUT_TABLES if name in source.table_names]
        rows = [row for name in tables for row in source.rows(name, _COLUMNS)]
        prompts = self._prompts(source, {row["prompt_id"] for row in rows})
        groups: dict[str, Row] = {}
        for row, rollout in zip(rows, self._rollouts(source, rows), strict=True):
            if row["group_id"] not in groups:
                prompt = _prompt(prompts[row["prompt_id"]], row.get("observation"))
                groups[row["group_id"]] = {"id": row["group_id"], **prompt, "rollouts": []}
            groups[row["group_id"]]["rollouts"].append(rollout)
        return [group | _figures(group["rollouts"]) for group in groups.values()]


def _figures(rollouts: Sequence[Row]) -> Row:
    rewards = [each["reward"] for each in rollouts if each["reward"] is not None]
    verdicts = [each["correct"] for each in rollouts if each["correct"] is not None]
    return {
        "size": len(rollouts),
        "reward": mean(rewards),
        "range": max(rewards) - min(rewards) if rewards else None,
        "judged": len(verdicts),
        "right": sum(verdicts),
        "length": fmean(len(each["text"]) for each in rollouts),
    }


def shortened(group: Row, limit: int) -> Row:
    """Return the group with each of its texts cut to about `limit` characters."""
    texts = {key: group[key] and shorten(group[key], limit) for key in ("question", "prompt", "answer")}
    rollouts = [
        each
        | {"text": shorten(each["text"], limit), "errors": [shorten(text, limit) for text in each["errors"]]}
        | {"steps": [step | {"text": shorten(step["text"], limit // 4)} for step in each["steps"]]}
        for each in group["rollouts"]
    ]
    return group | texts | {"rollouts": rollouts}
