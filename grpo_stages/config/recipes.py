"""Each method as a source of data, an advantage and a loss: the unified view of DeepSeekMath, section 5.2."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Recipe:
    """What a method computes, and what it needs from the rest of the run."""

    advantage: str  # A key of `ESTIMATORS` in algorithms/estimators.py.
    loss: str = "clipped"  # A key of `LOSSES` in algorithms/losses.py.
    # It learns from the live policy's rollouts, the starting policy's, or the prompts' solutions.
    data: Literal["live", "starting", "solutions"] = "live"
    # A token's term is divided by its rollout's length, by `max_new_tokens`, or by the batch's tokens.
    denominator: Literal["output", "constant", "batch"] = "output"
    needs_groups: bool = True  # It compares a rollout with the rest of its group.
    needs_verdicts: bool = False  # It learns from the verifier's verdicts, and not from the reward.
    takes_pairs: bool = False  # It learns from pairs, against the reference.
    has_critic: bool = False
    drops_groups_without_signal: bool = False
    # These are the defaults of the settings of the same names.
    kl_coef: float = 0.04
    clip_high: float | None = None
    oversample: int = 1
    reset_reference: bool = True

    @property
    def is_on_policy(self) -> bool:
        """Whether each step's rollouts come from the policy that it updates."""
        return self.data == "live"


RECIPES = {
    "sft": Recipe("one", "likelihood", "solutions", needs_groups=False, kl_coef=0),
    "rft": Recipe("correct", "likelihood", "starting", needs_groups=False, needs_verdicts=True, kl_coef=0),
    "online_rft": Recipe("correct", "likelihood", needs_groups=False, needs_verdicts=True, kl_coef=0),
    "dpo": Recipe("pair", "dpo", "starting", takes_pairs=True, kl_coef=0, reset_reference=False),
    "reinforce": Recipe("baseline", "likelihood", needs_groups=False),
    "ppo": Recipe("gae", needs_groups=False, has_critic=True),
    "grpo": Recipe("normalised"),
    "dr_grpo": Recipe("centred", denominator="constant"),
    "dapo": Recipe(
        "normalised",
        denominator="batch",
        drops_groups_without_signal=True,
        kl_coef=0,
        clip_high=0.28,
        oversample=2,
    ),
    "gspo": Recipe("normalised", "gspo"),
    "gvpo": Recipe("centred", "gvpo", kl_coef=0),
    "mean_variance": Recipe("mean_variance"),
}
