"""Each method as a source of data, an advantage and a loss: the unified view of DeepSeekMath, section 5.2."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Recipe:
    advantage: Literal["one", "correct", "pair", "baseline", "gae", "normalised", "centred", "mean_variance"]
    loss: Literal["likelihood", "clipped", "gspo", "gvpo", "dpo"] = "clipped"
    data: Literal["live", "starting", "solutions"] = "live"  # Whose outputs it learns from.
    # What a token's term is divided by: its output's length, `max_new_tokens`, or the batch's tokens.
    denominator: Literal["output", "constant", "batch"] = "output"
    drops_groups_without_signal: bool = False
    # Defaults of the settings of these names.
    kl_coef: float = 0.04
    clip_high: float | None = None
    oversample: int = 1
    reset_reference: bool = True

    @property
    def needs_groups(self) -> bool:
        return self.advantage in ("pair", "normalised", "centred", "mean_variance")

    @property
    def has_critic(self) -> bool:
        return self.advantage == "gae"


RECIPES = {
    "sft": Recipe("one", "likelihood", "solutions", kl_coef=0),
    "rft": Recipe("correct", "likelihood", "starting", kl_coef=0),
    "online_rft": Recipe("correct", "likelihood", kl_coef=0),
    "dpo": Recipe("pair", "dpo", "starting", kl_coef=0, reset_reference=False),
    "reinforce": Recipe("baseline", "likelihood"),
    "ppo": Recipe("gae"),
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
