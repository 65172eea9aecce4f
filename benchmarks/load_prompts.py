"""Time and peak memory of pinning a prompt file, start-up included: python benchmarks/load_prompts.py"""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

# Ends round 0 after `prompts`.
ONLY_PROMPTS = ["rounds=0", "reward_model=null", "rewards=[{kind: math_answer}]", "evaluation.max_prompts=0"]


def problems(count: int) -> Iterator[dict[str, str]]:
    """About the size of a GSM8K question, with a short worked solution."""
    for number in range(count):
        yield {
            "question": f"A warehouse holds {number} crates at the start of the week. On Monday a lorry "
            "brings 17 more, and on each of the next two days the staff ship out 4 of them to shops in the "
            "nearby towns. "
            "How many crates does the warehouse hold on Wednesday evening?",
            "answer": f"It gains 17 - 2 * 4 = 9 crates, so it holds {number} + 9.\n#### {number + 9}",
            "source": "generated",
        }


def write(path: Path, count: int) -> None:
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, list(next(problems(1))))
            writer.writeheader()
            writer.writerows(problems(count))
        else:
            file.writelines(json.dumps(row) + "\n" for row in problems(count))


def measure(*arguments: str) -> str:
    began = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", "grpo_flow.flows.cli", *arguments], stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"grpo-flow {arguments[0]} failed")
    return f"{time.perf_counter() - began:.1f} s, {usage.ru_maxrss * 1024 / 1e9:.2f} GB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", type=int, nargs="+", default=[100, 100_000, 1_000_000])
    parser.add_argument("--format", choices=["jsonl", "csv"], default="jsonl")
    arguments = parser.parse_args()
    for count in arguments.counts:
        with tempfile.TemporaryDirectory() as folder:
            write(path := Path(folder, f"prompts.{arguments.format}"), count)
            settings = [f"data={{train: {path}}}", *ONLY_PROMPTS]
            result = measure("train", "quickstart", "--direct", "--run", f"{folder}/run", "--set", *settings)
            print(f"{count:,} prompts ({path.stat().st_size / 1e6:.0f} MB): {result}", flush=True)


if __name__ == "__main__":
    main()
