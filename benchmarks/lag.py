"""What `overlap.lag=1` gains with a reward that waits as long as a step computes, and how well it learns.

python benchmarks/lag.py FOLDER
"""

import argparse
import tempfile
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median

import slow_reward
from small_model import warm_start

from grpo_flow.flows.api import train
from grpo_flow.storage.run_folder import RunFolder

STEPS = 24
TIMED = ["reward_model=null", "evaluation.max_prompts=0", "rounds=1", f"steps_per_round={STEPS}"]


def seconds_a_step(settings: list[str], wait: float) -> tuple[float, float]:
    """Return the median time between two updates, and the whole round's time divided by its steps."""
    reward = f"{{kind: function, path: '{slow_reward.__file__}:waiting', kwargs: {{seconds: {wait}}}}}"
    overrides = [*TIMED, *settings, "prompts_per_step=32", f"rewards=[{{kind: math_answer}}, {reward}]"]
    with tempfile.TemporaryDirectory() as run:
        train("tiny", run, overrides, direct=True)
        start = RunFolder(run).artifacts("sample")[0].manifest.started_at
        ends = [
            (each.manifest.finished_at - start).total_seconds() for each in RunFolder(run).artifacts("update")
        ]
        return median(later - earlier for earlier, later in pairwise(ends)), ends[-1] / STEPS


def accuracy(settings: list[str]) -> float:
    with tempfile.TemporaryDirectory() as run:
        return train("tiny", run, settings, direct=True).rounds[-1].heldout_accuracy or 0.0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the warm start's model")
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    start = warm_start(arguments.folder.absolute())
    seconds_a_step([*start, "steps_per_round=2"], 0)  # This pays for the imports.
    step, _ = seconds_a_step([*start, "overlap.concurrent=false"], 0)
    print(f"A step computes for {step:.2f} s. With a reward that waits as long, it takes:")
    for setting in ("overlap.concurrent=false", "overlap.lag=1"):
        usual, whole = seconds_a_step([*start, setting], step)
        print(f"  {setting}: {usual:.2f} s, or {whole:.2f} s with the round's start and end", flush=True)
    print("The held-out accuracy of `tiny` at its end:")
    for lag in (0, 1) if arguments.seeds else ():
        ends = [accuracy([*start, f"overlap.lag={lag}", f"seed={seed}"]) for seed in range(arguments.seeds)]
        print(f"  lag {lag}: {fmean(ends):.1%} ({', '.join(f'{each:.0%}' for each in ends)})", flush=True)
