"""The settings of the training method."""

from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import Field

from ..fields import Count, NonNegative, Positive, Section, Share, added
from ..paths import FunctionPath
from ..recipes import RECIPES, Recipe

if TYPE_CHECKING:
    MethodName = str
else:
    MethodName = Literal[tuple(RECIPES)]


class Algorithm(Section):
    """The training method.

    See docs/reference/grpo.md for GRPO, and docs/reference/other-methods.md for the others.
    """

    name: MethodName = "grpo"
    """The method. Besides `grpo` there are `ppo`, `dpo`, `dapo` and more."""
    kl_coef: NonNegative | None = None
    """The weight β of the KL term. The default is 0.04, or the method's own. At 0, no reference runs."""
    kl_gradient: Literal["paper", "corrected"] = "paper"
    """Whether the KL term has the gradient of the `paper`, or the `corrected` one of the true KL."""
    reset_reference: bool | None = None
    """Whether the policy becomes the reference after each round. The default is true, except for `dpo`."""
    clip: Positive = 0.2
    """The clipping range ε. It acts only from a batch's second update on."""
    clip_high: Positive | None = None
    """The upper clipping range. The default is `clip`, or 0.28 for `dapo`."""
    updates_per_batch: Count = 1
    """How many times each batch is trained on. The paper calls it μ."""
    mini_batches: Count = added(1)
    """Into how many parts a batch's groups are divided, with an optimizer step for each."""
    denominator: Literal["output", "constant", "batch"] | None = added(None)
    """What a token's loss is divided by: its rollout's length (`output`), `max_new_tokens` (`constant`), or
    the batch's tokens (`batch`). The default is the method's own."""
    entropy_coef: NonNegative = added(0.0)
    """The weight of a bonus for the policy's mean entropy over the batch's tokens."""
    mask_truncated: bool = added(False)
    """Whether rollouts that a limit cut off are left out of the loss. Their rewards still count in
    their group."""
    skip_no_signal: bool = added(False)
    """Whether groups whose rewards are all equal are left out of the update, even if there is a KL term. See
    docs/guides/speed.md#training-on-fewer-rollouts."""
    train_rollouts: Annotated[int, Field(ge=2)] | None = added(None)
    """Only this many rollouts of each group are trained on: those whose rewards differ the most."""
    oversample: Count | None = None
    """A step samples this many times `prompts_per_step` groups. The default is 1, or 2 for `dapo`."""
    beta: Positive = 0.1
    """The scale of the implicit reward in `dpo` and `gvpo`."""
    variance_coef: float = 0.5
    """The weight of the reward's variance in `mean_variance`."""
    gamma: Share = 1.0
    """The discount of `ppo`."""
    gae_lambda: Share = 0.95
    """The λ of the generalised advantage estimate in `ppo`."""
    ppo_kl: Literal["reference_in_reward", "old_in_loss"] = "reference_in_reward"
    """Where `ppo` has its KL term: `reference_in_reward` or `old_in_loss`."""
    critic_learning_rate: Positive | None = None
    """The learning rate of the critic, which follows the policy's schedule. The default is 5 times the
    policy's."""
    advantage: FunctionPath | None = None
    """Your own advantage function, as `file.py:name`.
    See docs/reference/other-methods.md#your-own-advantage-or-loss."""
    loss: FunctionPath | None = None
    """Your own loss, as `file.py:name`. See docs/reference/other-methods.md#your-own-advantage-or-loss."""

    @property
    def recipe(self) -> Recipe:
        """What the method computes and needs."""
        recipe = RECIPES[self.name]
        return replace(recipe, denominator=self.denominator or recipe.denominator)

    def resolved(self) -> Self:
        """Fill in the method's defaults. A run stores them unfilled, so that a fork can change the method."""
        keys = ("kl_coef", "reset_reference", "clip_high", "oversample")
        return self.model_copy(
            update={key: getattr(self.recipe, key) for key in keys if getattr(self, key) is None}
        )

    @property
    def needs_reference(self) -> bool:
        """Whether the loss or the advantages use the reference's log-probs."""
        is_to_old = self.recipe.has_critic and self.ppo_kl == "old_in_loss"
        return self.recipe.takes_pairs or (bool(self.resolved().kl_coef) and not is_to_old)
