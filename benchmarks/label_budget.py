"""How much of the gain from all labels a tenth of them gives, as the reward or through a reward model.

    python benchmarks/label_budget.py runs/labels
    python benchmarks/label_budget.py runs/labels --tune frozen reward_model.epochs=6

Each run's figures are added to the results file, and its folder is then deleted, since it takes 5 GB. A run
that the file already has is not done again, so give a new file to measure afresh. `--tune` trains one arm
with other settings, on a seed that the benchmark does not use.
"""

import argparse
import json
import multiprocessing
import os
import re
import shutil
import time
from concurrent.futures import ProcessPoolExecutor, as_completed
from itertools import pairwise
from pathlib import Path

from label_arms import TUNING_SEED, Trial, trials

from grpo_flow.flows.api import train
from grpo_flow.storage import open_run
from grpo_flow.storage.files import hash_value

RESULTS = Path(__file__).parent / "results/label_budget.jsonl"
KL_STEPS = 5  # The KL at a round's end is the mean of this many last steps.


def variety(texts) -> float:
    """The share of the texts' pairs of neighbouring words that are distinct."""
    pairs = [pair for text in texts for pair in pairwise(text.lower().split())]
    return len(set(pairs)) / max(1, len(pairs))


def measure(root: Path, trial: Trial) -> dict:
    folder, began = root / hash_value(trial)[:12], time.monotonic()
    folder.mkdir(parents=True, exist_ok=True)
    status = train("judged", folder / "run", trial.overrides(folder), direct=True)
    run = open_run(folder / "run")
    steps, samples, rounds = run.steps(), run.table("evaluate/samples"), []
    for summary in status.rounds:
        own, so_far = samples[samples["round"] == summary.round], steps[steps["round"] <= summary.round]
        figures = {
            "steps": len(so_far),
            "labels": 32 * len(so_far) if summary.labels is None else summary.labels,
            "true": own.label.mean(),
            "variety": variety(own.completion),
            "kl": so_far.kl_from_start.tail(KL_STEPS).mean() if summary.round else 0,
            "reward": summary.reward,
            "auc": summary.auc_after,
        }
        rounds.append({name: value and round(float(value), 4) for name, value in figures.items()})
    trainings = [
        json.loads(each.read_text())["summary"] for each in folder.rglob("reward_train/manifest.json")
    ]
    shutil.rmtree(folder)
    return trial._asdict() | {
        "rounds": rounds,
        "warnings": status.warnings,
        "rejected": sum(each["rejected"] for each in trainings),
        "seconds": round(time.monotonic() - began),
    }


def read_results(file: Path) -> dict[Trial, dict]:
    rows = map(json.loads, file.read_text().splitlines()) if file.exists() else ()
    return {
        Trial(row["task"], row["arm"], row["seed"], row["kl"], tuple(row["changes"])): row for row in rows
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument("--workers", type=int, default=2, help="runs at a time, on one thread each")
    parser.add_argument("--only", default="", help="a pattern for TASK/ARM/SEED/KL TERM/CHANGES")
    parser.add_argument("--tune", nargs="+", action="append", metavar=("ARM", "KEY=VALUE"))
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    tuning = [Trial("reviews", arm, TUNING_SEED, changes=tuple(rest)) for arm, *rest in arguments.tune or ()]
    wanted = [trial for trial in tuning or trials() if trial not in read_results(arguments.results)]
    wanted = [trial for trial in wanted if re.match(arguments.only, "/".join(map(str, trial)))]
    arguments.results.parent.mkdir(parents=True, exist_ok=True)
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(arguments.workers, spawn, max_tasks_per_child=1) as pool:
        for future in as_completed(
            [pool.submit(measure, arguments.folder.absolute(), each) for each in wanted]
        ):
            with arguments.results.open("a") as file:
                file.write(json.dumps(future.result()) + "\n")


if __name__ == "__main__":
    main()
