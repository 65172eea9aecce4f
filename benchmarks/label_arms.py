"""The tasks, the arms and the KL terms of `label_budget.py`. Each is a list of overrides of `judged`."""

import json
from pathlib import Path
from typing import NamedTuple

import place_task

from grpo_flow.grpo_stages.config import load_config

SEEDS = (0, 1, 2)
TUNING_SEED = 100
SAMPLES = 16  # For each held-out prompt, at the training temperature.
ARMS = {
    "all": "all labels as the reward",
    "few": "a tenth as the reward",
    "frozen": "a tenth in a frozen model",
    "retrained": "a tenth, with retraining",
}
KL_TERMS = {
    "strong, resets": [],
    "strong, no resets": ["algorithm.reset_reference=false"],
    "weak, resets": ["algorithm.kl_coef=0.01"],
    "weak, no resets": ["algorithm.kl_coef=0.01", "algorithm.reset_reference=false"],
}
MAIN_KL = "strong, resets"
# What a baseline's own tuning chose, on the tuning seed. For `frozen` it chose the settings of `judged`.
TUNED = {"few": ["optimizer.learning_rate=2.4e-4"]}
# That rate is unsteady, so `few` also runs at these.
OTHER_RATES = ("6e-5", "1.2e-4")


class Trial(NamedTuple):
    task: str
    arm: str
    seed: int
    kl: str = MAIN_KL
    changes: tuple[str, ...] = ()  # Further overrides, for a variant or for tuning.

    def overrides(self, folder: Path) -> list[str]:
        task = []
        if self.task == "places":
            prompts = folder / "places.jsonl"
            prompts.write_text("".join(json.dumps({"prompt": text}) + "\n" for text in place_task.prompts()))
            task = [f"data.train={prompts}", f"judge={place_task.__file__}:names_a_place"]
        judge = load_config("judged", task).judge.path
        as_reward = ["labels=null", "reward_model=null", f"rewards=[{{kind: function, path: '{judge}'}}]"]
        arm = {
            "all": as_reward,
            "few": [*as_reward, "rounds=1", "steps_per_round=10"],
            "frozen": [
                "labels.initial_share=1",
                "reward_model.retrain=false",
            ],
            "retrained": [],
        }[self.arm]
        measuring = [
            f"evaluation.samples={SAMPLES}",
            "reward_hacking.kl_rollouts=8",
            "checkpoint.every_steps=0",
        ]
        tuned = TUNED.get(self.arm, []) if self.seed != TUNING_SEED else []
        return [*task, *arm, *tuned, *KL_TERMS[self.kl], *measuring, f"seed={self.seed}", *self.changes]


def trials() -> list[Trial]:
    """Every run of the benchmark, the most important first."""
    return [
        *(Trial("reviews", arm, seed) for seed in SEEDS for arm in ARMS),
        *(
            Trial(task, "few", seed, changes=(f"optimizer.learning_rate={rate}",))
            for task in ("reviews", "places")
            for rate in OTHER_RATES
            for seed in SEEDS
        ),
        *(Trial("places", arm, seed) for seed in SEEDS for arm in ARMS),
        *(Trial("reviews", "retrained", seed, changes=("labels.choice=favourites",)) for seed in SEEDS),
        *(
            Trial("reviews", arm, seed, kl)
            for seed in SEEDS
            for kl in KL_TERMS
            for arm in ("frozen", "retrained")
            if kl != MAIN_KL
        ),
    ]
