"""What the study compares. Every arm samples the same number of outputs in its steps."""

from pathlib import Path
from typing import NamedTuple

TUNING_SEED, SEEDS = 0, (1, 2, 3)
LEARNING_RATES = (1e-4, 3e-4, 1e-3)
SAMPLED = 32  # Outputs for each prompt, for Pass@K and Maj@K.


class Arm(NamedTuple):
    overrides: list[str]
    fork_at: str = "round-001/step-0001/sample"
    rate: float | None = None  # Of an arm that is not tuned.


def _method(name: str, *more: str) -> Arm:
    return Arm([f"algorithm.name={name}", "reward_model=null", *more])


def _learned(retrain: bool, reset: bool, replay: float = 0.1) -> Arm:
    iterated = [f"reward_model.retrain={retrain}", f"algorithm.reset_reference={reset}"]
    return Arm(["rewards=[{kind: reward_model}]", *iterated, f"reward_model.replay_fraction={replay}"])


_PROCESS = [
    "reward_model.supervision=process",
    "rewards=[{kind: math_answer}, {kind: reward_model, sigmoid: true}]",
]
ARMS = {
    **{name: _method(name) for name in ("rft", "online_rft", "grpo")},
    "grpo_process": Arm(_PROCESS, "round-000/step_labels"),
    **{
        name: _method(name)
        for name in ("ppo", "sft", "dpo", "reinforce", "dr_grpo", "gspo", "gvpo", "mean_variance")
    },
    "dapo": _method("dapo", "prompts_per_step=6"),  # It samples twice as many.
    "grpo_corrected_kl": _method("grpo", "algorithm.kl_gradient=corrected"),
    # Tuning gives these two different rates, so each also runs at the other's.
    "grpo_faster": _method("grpo")._replace(rate=1e-3),
    "grpo_process_slower": Arm(_PROCESS, "round-000/step_labels", 3e-4),
    "learned_neither": _learned(retrain=False, reset=False),
    "learned_reset": _learned(retrain=False, reset=True),
    "learned_retrain": _learned(retrain=True, reset=False),
    "learned_both": _learned(retrain=True, reset=True),
    "learned_both_no_replay": _learned(retrain=True, reset=True, replay=0),
}


def run_folder(root: Path, seed: int, name: str, rate: float) -> Path:
    return root / f"seed-{seed}" / f"{name}-{rate:g}"
