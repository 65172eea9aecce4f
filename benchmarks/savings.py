"""The tokens that each saving needs to reach 80% held-out accuracy, on prompts of mixed difficulty.

    python benchmarks/savings.py FOLDER

The model is that of `tiny`, which slips when it adds a 5 or a 6. A third of the 192 prompts need that, a third
are sums that it has mastered, and a third are products, which it cannot do. Each arm is tried at every
learning rate, and the table has the rate with which its median seed needs the fewest tokens.
"""

import argparse
import json
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any

import accuracy_worker
from small_model import RULES, warm_start

from grpo_flow.grpo_stages.config import load_config
from grpo_flow.grpo_stages.data.readers.tasks import generate

TARGET, THIRD = 0.8, 64
TASK = [
    *("rounds=1", "steps_per_round=100", "prompts_per_step=8", "checkpoint.every_steps=0"),
    *("evaluation.every_steps=2", "overlap.concurrent=false", "learner.token_budget=4096"),
]
ARMS = {
    "plain": [],
    "skip groups with no signal": ["algorithm.skip_no_signal=true"],
    "train on 4 of 8": ["algorithm.train_rollouts=4"],
    "skip, and rest prompts": ["curriculum={first_rollouts: 8, max_factor: 1}"],
    "skip, and give up early": ["curriculum={retry: 1, max_factor: 1}"],
    "skip, and refill": ["curriculum={retry: 1, first_rollouts: 8}"],
    "curriculum": ["curriculum={}"],
    "curriculum, and train on 4 of 8": ["curriculum={}", "algorithm.train_rollouts=4"],
}


def write_prompts(path: Path) -> None:
    sums = [{"prompt": row["prompt"], "answer": row["answer"]} for row in generate("sums", "train", None)]
    slips = [row for row in sums if set("56") & set(row["prompt"][1:])]
    easy = [row for row in sums if row not in slips]
    products = [{"prompt": f"{a}*{b}=", "answer": str(a * b)} for a, b in product(range(41, 49), repeat=2)]
    path.write_text("".join(json.dumps(row) + "\n" for row in slips[:THIRD] + easy[:THIRD] + products))


def measure(settings: list[str], arm: str, rate: float, seed: int) -> dict[str, Any]:
    config = load_config("tiny", [*settings, *ARMS[arm], f"optimizer.learning_rate={rate}", f"seed={seed}"])
    result = accuracy_worker.ours(config, TARGET)
    return result | {"arm": arm, "rate": rate, "seed": seed, "tokens": result["sampled"] + result["trained"]}


def table(results: list[dict[str, Any]]) -> str:
    """Return each arm's medians at its best rate. A run that never got there counts with all that it spent."""
    names = ("seconds", "steps", "sampled", "trained", "tokens")
    lines = [f"| arm | rate | {' | '.join(names)} | range | saved | reached |", "| --- " * 10 + "|"]
    plain = None
    for arm in (arm for arm in ARMS if any(each["arm"] == arm for each in results)):
        rates = {each["rate"] for each in results if each["arm"] == arm}
        by_rate = ([each for each in results if (each["arm"], each["rate"]) == (arm, rate)] for rate in rates)
        own = min(
            by_rate, key=lambda runs: median(each["tokens"] if each["reached"] else 1e12 for each in runs)
        )
        medians, tokens = [median(each[name] for each in own) for name in names], [e["tokens"] for e in own]
        plain = plain or medians[-1]
        cells = [arm, f"{own[0]['rate']:g}", *(f"{value:,.0f}" for value in medians)]
        cells += [f"{min(tokens):,} to {max(tokens):,}", f"{1 - medians[-1] / plain:.0%}"]
        lines.append(f"| {' | '.join(cells)} | {sum(each['reached'] for each in own)} of {len(own)} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="for the model, the prompts and the results")
    parser.add_argument("--arms", nargs="*", choices=ARMS, default=list(ARMS))
    parser.add_argument("--rates", type=float, nargs="+", default=[1e-4, 2e-4, 4e-4])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2, 3, 4])
    parser.add_argument("--workers", type=int, default=2, help="runs at a time, each on one thread")
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    folder = arguments.folder.absolute()
    settings = [*warm_start(folder), *RULES, *TASK, f"data.train={folder / 'mixed.jsonl'}"]
    write_prompts(folder / "mixed.jsonl")
    with ProcessPoolExecutor(arguments.workers, multiprocessing.get_context("spawn")) as pool:
        runs = product(arguments.arms, arguments.rates, arguments.seeds)
        for future in [pool.submit(measure, settings, *run) for run in runs]:
            with (folder / "savings.jsonl").open("a") as file:
                print(json.dumps(future.result()), file=file)
    print(table(list(map(json.loads, (folder / "savings.jsonl").read_text().splitlines()))))


if __name__ == "__main__":
    main()
