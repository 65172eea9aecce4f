"""A step's groups as people read them: each prompt with its rollouts, rewards and advantages."""

from collections.abc import Sequence
from statistics import fmean
from typing import TypeVar

from ...grpo_stages.core.prompts import as_text, stored_prompt
from ...grpo_stages.core.rollouts import Rollouts
from ...grpo_stages.stages.pinned import PinnedInputs
from ...storage import Artifact, Row, RunFolder
from ...storage.chosen_labels import chosen_labels

Item = TypeVar("Item")


def spread(items: Sequence[Item], count: int) -> list[Item]:
    """Return at most `count` evenly spaced items, from the first to the last."""
    if len(items) <= count:
        return list(items)
    return [items[round(index * (len(items) - 1) / max(1, count - 1))] for index in range(count)]


def shorten(text: str, limit: int) -> str:
    """Cut a text to about `limit` characters by removing its middle, since the answer is at the end."""
    return text if len(text) <= limit else f"{text[: limit // 2]} […] {text[-limit // 2 :]}"


def _step_groups(folder: RunFolder, advantages: Artifact, limit: int, characters: int) -> list[Row]:
    scored = folder.input_of(advantages, "scores")
    scores = {row["rollout_id"]: row for row in scored.rows("scores")}
    if scored.manifest.settings["verifier"].get("has_budget"):
        chosen = chosen_labels(folder, scored.address)
        scores = {name: row | {"correct": chosen.get(name, row)["correct"]} for name, row in scores.items()}
    values = {row["rollout_id"]: row["advantages"] for row in advantages.rows("advantages")}
    steps: dict[str, list[Row]] = {}
    for step in scored.rows("steps") if "steps" in scored.table_names else ():
        value = values[step["rollout_id"]][step["end_token"]]
        figures = {"text": shorten(step["text"], characters), "reward": step["reward"], "advantage": value}
        steps.setdefault(step["rollout_id"], []).append(figures)
    columns = ["rollout_id", "group_id", "prompt_id", "completion", "finish_reason"]
    batch = Rollouts.read(folder.input_of(advantages, "rollouts"), columns=columns)

    def shown(name: str, text: str, finish_reason: str) -> Row:
        return {
            "rollout_id": name,
            "completion": shorten(text, characters),
            "truncated": finish_reason != "stop",
            "correct": scores[name]["correct"],
            "reward": scores[name]["reward"],
            "sources": {source: scores[name][source] for source in scored.summary["sources"]},
            "advantage": fmean(values[name]),
            "steps": steps.get(name, []),
        }

    return [
        {"round": advantages.address.round, "step": advantages.address.step, "prompt_id": group.prompt_id[0]}
        | {"outputs": list(map(shown, group.rollout_id, group.completion, group.finish_reason))}
        for group in batch.groups()[:limit]
    ]


def read_groups(
    folder: RunFolder, advantages: Sequence[Artifact], per_step: int, characters: int
) -> list[Row]:
    """Return the first `per_step` groups of each step whose `advantage` artifact is given.

    Each text in them is shortened to about `characters` characters.
    """
    pinned, groups = PinnedInputs(folder), []
    for step in advantages:
        own = _step_groups(folder, step, per_step, characters)
        table = pinned.prompts(folder.input_of(folder.input_of(step, "rollouts"), "prompts"))
        prompts = table.by_id(group["prompt_id"] for group in own)
        for group in own:
            row = prompts[group["prompt_id"]]
            group["prompt"] = shorten(as_text(stored_prompt(row)), characters)
            group["answer"] = row["answer"] and shorten(row["answer"], characters)
        groups += own
    return groups
