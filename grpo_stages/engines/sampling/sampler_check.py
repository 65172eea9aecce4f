"""The guard that rollouts come from the policy: the sampler's log-probs must be close to the learner's."""

from ..protocols import Completion, Episode, Reference, Request, Truncation

DEFAULT_MAX_GAP = {"float32": 0.01, "bfloat16": 0.1}
CHECKED_ROLLOUTS = 8
CHECKED_TOKENS = 64  # The most tokens that are checked in each rollout.


def max_gap(chosen: float | None, *precisions: str) -> float:
    """Return the limit on the mean gap: `chosen`, or the default for the coarsest of these precisions."""
    return chosen or max(DEFAULT_MAX_GAP[precision] for precision in precisions)


def sampled_gap(
    model: Reference,
    requests: list[Request],
    completions: list[Completion],
    temperature: float,
    budget: int,
    truncation: Truncation | None = None,
    count: int = CHECKED_ROLLOUTS,
) -> float:
    """Return the mean absolute gap per token between the model's log-probs and the sampler's.

    It is measured on the first tokens of `count` rollouts from all parts of the batch.
    """
    chosen = range(0, len(requests), -(-len(requests) // count))
    episodes = [Episode(requests[i].prompt_ids, completions[i].ids[:CHECKED_TOKENS]) for i in chosen]
    own = model.logprobs(episodes, temperature or 1.0, budget, truncation)
    sampled = own.new_tensor([value for i in chosen for value in completions[i].logprobs[:CHECKED_TOKENS]])
    return (own - sampled).abs().mean().item()


def describe_gap(gap: float, limit: float, consequence: str) -> str:
    """Return the error message for a gap above the limit."""
    return (
        f"The sampler's log-probs differ from the learner's by {gap:.3g} per token, which is above "
        f"sampling.max_logprob_gap ({limit:g}), so the rollouts may not come from the policy. {consequence} "
        "Resume with sampling.engine=torch, or with a higher limit if low precision explains the gap."
    )
