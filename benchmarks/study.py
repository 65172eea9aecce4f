"""The paper's Figures 5 to 7 in miniature, as one Prefect flow. Run it again to resume.

    python benchmarks/study.py runs/study

Every arm is a fork of its seed's warm start. Each tries the same learning rates on a seed of its own, and
keeps the one with the best held-out Pass@1 there. The figures come from the other seeds.
"""

import argparse
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from study_arms import ARMS, LEARNING_RATES, SAMPLED, SEEDS, TUNING_SEED, run_folder
from study_results import heldout, write_results

from grpo_flow.flows import api


def warm_start(root: Path, seed: int) -> None:
    api.train("study", root / f"seed-{seed}/start", [f"seed={seed}", "rounds=0"], direct=True)


def train_arm(root: Path, seed: int, name: str, rate: float) -> float:
    """Returns its last held-out Pass@1."""
    arm, folder = ARMS[name], run_folder(root, seed, name, rate)
    overrides = [*arm.overrides, "rounds=3", f"optimizer.learning_rate={rate}"]
    api.fork(root / f"seed-{seed}/start", arm.fork_at, folder, overrides, direct=True)
    return heldout(folder).sampled[3]


def sample_before_and_after(root: Path, seed: int, rate: float) -> None:
    for when, address in (("before", "round-000/evaluate"), ("after", "round-003/evaluate")):
        into = root / f"seed-{seed}/sampled-{when}"
        api.rerun(
            run_folder(root, seed, "grpo", rate),
            address,
            into,
            [f"evaluation.samples={SAMPLED}"],
            direct=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--workers", type=int, default=2, help="runs at a time, on one thread each")
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"

    from prefect import flow, task
    from prefect.cache_policies import NO_CACHE

    from grpo_flow.flows.server.backend import prefect_backend

    def in_worker(function: Any, label: str, *given: Any, after: Any = None) -> Any:
        """A task for each run. The runs' folders, not Prefect, say what is done."""
        run = task(
            lambda *values: pool.submit(function, arguments.folder.absolute(), *values).result(),
            name=function.__name__,
            task_run_name=label,
            cache_policy=NO_CACHE,
        )
        return run.submit(*given, wait_for=[after] if after else None)

    @flow(name="study")
    def study() -> dict[str, float]:
        starts = {seed: in_worker(warm_start, f"seed {seed}", seed) for seed in (TUNING_SEED, *SEEDS)}

        def train(seed: int, name: str, rate: float) -> Any:
            return in_worker(
                train_arm, f"{name} at {rate:g}, seed {seed}", seed, name, rate, after=starts[seed]
            )

        tuned = [name for name, arm in ARMS.items() if arm.rate is None]
        trials = {name: {rate: train(TUNING_SEED, name, rate) for rate in LEARNING_RATES} for name in tuned}
        rates = {name: max(tried, key=lambda rate: tried[rate].result()) for name, tried in trials.items()}
        rates |= {name: arm.rate for name, arm in ARMS.items() if arm.rate is not None}
        runs = {(seed, name): train(seed, name, rates[name]) for seed in SEEDS for name in ARMS}
        sampled = [
            in_worker(sample_before_and_after, f"seed {seed}", seed, rates["grpo"], after=runs[seed, "grpo"])
            for seed in SEEDS
        ]
        for future in (*runs.values(), *sampled):
            future.result()
        return rates

    with (
        ProcessPoolExecutor(arguments.workers, multiprocessing.get_context("spawn")) as pool,
        prefect_backend(),
    ):
        write_results(arguments.folder, study())


if __name__ == "__main__":
    main()
