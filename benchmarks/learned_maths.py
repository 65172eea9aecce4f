"""The paper's own set-up on a pretrained model: a learned reward alone on maths, with and without retraining.

    python benchmarks/learned_maths.py runs/maths

Run it again to resume. The arm without retraining is a fork, so the two share round 0 and round 1.
"""

import argparse
import json
from pathlib import Path

from grpo_flow.flows.api import fork, train
from grpo_flow.storage import open_run

SETTINGS = [
    "sft={steps: 4, batch_size: 8, learning_rate: 1e-4}",
    "steps_per_round=8",
    "sampling={group_size: 8, max_new_tokens: 16, temperature: 1.0}",
    "rewards=[{kind: reward_model}]",
    "optimizer={learning_rate: 1e-5}",
    "reward_model={learning_rate: 5e-5, batch_size: 8, initial_prompts: 48, heldout_prompts: 12}",
    "evaluation={max_prompts: 100, samples: 2}",
]


def figures(folder: Path, status) -> dict:
    rates = open_run(folder).table("evaluate/rates").query("k == 1")
    return {
        **{name: rates[rates.metric == name].value.round(3).tolist() for name in ("greedy", "pass")},
        "auc": [each.auc_after for each in status.rounds],
        "warnings": len(status.warnings),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args()
    for seed in arguments.seeds:
        retrained, frozen = (arguments.folder / f"seed-{seed}-{arm}" for arm in ("retrained", "frozen"))
        status = train("quickstart", retrained, [*SETTINGS, f"seed={seed}"], direct=True)
        print(json.dumps({"seed": seed, "arm": "retrained", **figures(retrained, status)}), flush=True)
        status = fork(retrained, "round-001/checkpoint", frozen, ["reward_model.retrain=false"], direct=True)
        print(json.dumps({"seed": seed, "arm": "frozen", **figures(frozen, status)}), flush=True)


if __name__ == "__main__":
    main()
