"""Seconds, sampled tokens and trained tokens to 60% held-out accuracy, for grpo-flow and for TRL.

    python benchmarks/time_to_accuracy.py trl plain savings savings_bfloat16

Every arm trains SmolLM2-135M-Instruct on the word problems of `quickstart`, with its rule rewards and a
constant learning rate. Greedy accuracy on 100 held-out prompts is measured after every second step. Each run
has a process of its own, and adds a line to the results file, from which the table is made.
"""

import argparse
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

import accuracy_worker

from grpo_flow.grpo_stages.config import load_config

TARGET = 0.6
TASK = [
    *("rounds=1", "steps_per_round=40", "optimizer={learning_rate: 2e-5}", "checkpoint.every_steps=1000"),
    *("reward_model=null", "rewards=[{kind: math_answer}, {kind: length, weight: 0.2, target: 16}]"),
    *("evaluation.every_steps=2", "sampling.engine=torch"),
]
SAVINGS = ["algorithm.skip_no_signal=true", "algorithm.train_rollouts=4"]
# Overrides of TRL's `GRPOConfig`, whose default is bfloat16, or else of grpo-flow's config.
ARMS = {
    "trl": [],
    "plain": [],
    "savings": SAVINGS,
    "savings_bfloat16": [*SAVINGS, "learner.precision=bfloat16"],
}


def measure(arm: str, seed: int) -> dict[str, Any]:
    settings = [*TASK, f"seed={seed}"]
    if arm == "trl":
        return accuracy_worker.theirs(load_config("quickstart", settings), TARGET, ARMS[arm])
    settings += [*ARMS[arm], "overlap.concurrent=false"]
    return accuracy_worker.ours(load_config("quickstart", settings), TARGET)


def table(results: list[dict[str, Any]]) -> str:
    """Return each arm's medians. A run that never got there counts with all that it spent."""
    lines = ["| arm | seconds | of each seed | steps | sampled tokens | trained tokens |", "| --- " * 6 + "|"]
    for arm in dict.fromkeys(each["arm"] for each in results):
        own = [each for each in results if each["arm"] == arm]
        seeds = ", ".join(f"{'' if each['reached'] else 'over '}{each['seconds']:.0f}" for each in own)
        seconds, *counts = (
            f"{median(each[key] for each in own):,.0f}" for key in ("seconds", "steps", "sampled", "trained")
        )
        lines.append(f"| {' | '.join([arm, seconds, seeds, *counts])} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("arms", nargs="*", help=f"any of {', '.join(ARMS)}; with none, only the table")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--results", type=Path, default=Path("time_to_accuracy.jsonl"))
    arguments = parser.parse_args()
    for seed in arguments.seeds:
        for arm in arguments.arms:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                result = {"arm": arm, "seed": seed} | pool.submit(measure, arm, seed).result()
            with arguments.results.open("a") as file:
                print(json.dumps(result), file=file)
    print(table([json.loads(line) for line in arguments.results.read_text().splitlines()]))


if __name__ == "__main__":
    main()
