"""The tokens that each saving needs to reach 80% held-out accuracy, on prompts of mixed difficulty.

    python benchmarks/savings.py FOLDER

The model is that of `tiny`, which slips when it adds a 5 or a 6. Of the 96 prompts, 20 need that, 12 are sums
that it has mastered, and 64 are products, which it cannot do. Each arm is tried with every learning rate and
batch size, and the table has the pair with which its median seed needs the fewest tokens.
"""

import argparse
import json
import math
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path
from typing import Any

import accuracy_worker
import pandas as pd
from small_model import RULES, warm_start

from grpo_flow.grpo_stages.config import load_config
from grpo_flow.grpo_stages.data.readers.tasks import generate

TARGET, MAX_STEPS = 0.8, 120
TASK = ["rounds=1", "checkpoint.every_steps=0", "overlap.concurrent=false", "learner.token_budget=4096"]
ARMS = {
    "plain": [],
    "skip groups with no signal": ["algorithm.skip_no_signal=true"],
    "train on 4 of 8": ["algorithm.train_rollouts=4"],
    "skip, and rest prompts": ["curriculum={first_rollouts: 8, max_factor: 1}"],
    "skip, and give up early": ["curriculum={retry: 1, max_factor: 1}"],
    "skip, and refill": ["curriculum={retry: 1, first_rollouts: 8}"],
    "skip, rest and give up early": ["curriculum={max_factor: 1}"],
    "curriculum": ["curriculum={}"],
    "curriculum, and train on 4 of 8": ["curriculum={}", "algorithm.train_rollouts=4"],
}


def write_prompts(path: Path) -> None:
    sums = [{"prompt": row["prompt"], "answer": row["answer"]} for row in generate("sums", "train", None)]
    slips = [row for row in sums if set("56") & set(row["prompt"][1:])]
    easy = [row for row in sums if row not in slips]
    products = [{"prompt": f"{a}*{b}=", "answer": str(a * b)} for a, b in product(range(41, 49), repeat=2)]
    path.write_text("".join(json.dumps(row) + "\n" for row in slips[:20] + easy[:12] + products))


def measure(settings: list[str], arm: str, rate: float, prompts: int, seed: int) -> dict[str, Any]:
    own = [f"optimizer.learning_rate={rate}", f"prompts_per_step={prompts}", f"seed={seed}"]
    own += [f"steps_per_round={MAX_STEPS}", "evaluation.every_steps=4"]
    result = accuracy_worker.ours(load_config("tiny", [*settings, *ARMS[arm], *own]), TARGET)
    tokens = result["sampled"] + result["trained"]
    return result | {"arm": arm, "rate": rate, "prompts": prompts, "seed": seed, "tokens": tokens}


def table(results: list[dict[str, Any]]) -> str:
    """Return each arm's medians with its best settings. A run that never got there counts as endless."""
    frame = pd.DataFrame(results)
    frame["tokens"] = frame.tokens.astype(float).where(frame.reached, math.inf)
    medians = frame.groupby(["arm", "rate", "prompts"], sort=False).agg(
        **{name: (name, "median") for name in ("steps", "sampled", "trained", "tokens")},
        least=("tokens", "min"),
        most=("tokens", "max"),
    )
    best = medians.loc[medians.groupby("arm", sort=False).tokens.idxmin()]
    return best.assign(saved=(1 - best.tokens / best.tokens.iloc[0]).round(2)).to_string()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="for the model, the prompts and the results")
    parser.add_argument("--arms", nargs="*", choices=ARMS, default=list(ARMS))
    parser.add_argument("--rates", type=float, nargs="+", default=[1e-4])
    parser.add_argument("--prompts", type=int, nargs="+", default=[3, 8], help="prompts in a step")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2, 3, 4])
    parser.add_argument("--workers", type=int, default=2, help="runs at a time, each on one thread")
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    folder = arguments.folder.absolute()
    settings = [*warm_start(folder), *RULES, *TASK, f"data.train={folder / 'mixed.jsonl'}"]
    write_prompts(folder / "mixed.jsonl")
    with ProcessPoolExecutor(arguments.workers, multiprocessing.get_context("spawn")) as pool:
        runs = product(arguments.arms, arguments.rates, arguments.prompts, arguments.seeds)
        for future in [pool.submit(measure, settings, *run) for run in runs]:
            result = future.result()
            with (folder / "savings.jsonl").open("a") as file:
                print(json.dumps(result), file=file)
    print(table(list(map(json.loads, (folder / "savings.jsonl").read_text().splitlines()))))


if __name__ == "__main__":
    main()
