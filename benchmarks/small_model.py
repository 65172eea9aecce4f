"""The warm start of `tiny`, which the benchmarks on a small model share."""

from pathlib import Path

from grpo_flow.flows.api import export, train

RULES = ["reward_model=null", "rewards=[{kind: math_answer}]"]


def warm_start(folder: Path) -> list[str]:
    """Train it into the folder, unless it is there. Return the overrides of `tiny` that begin with it."""
    if not (folder / "model").exists():
        train("tiny", folder / "warm", [*RULES, "rounds=0"], direct=True)
        export(folder / "warm", folder / "model")
    return [f"model.name={folder / 'model'}", "sft=null"]
