"""The formulas in plain Python, written from the paper and sharing no code with the product."""

import math
import statistics


def advantages(rewards):
    known = [reward for reward in rewards if reward is not None and not math.isnan(reward)]
    if len(set(known)) < 2:
        return [0.0] * len(rewards)
    mean, std = statistics.mean(known), statistics.stdev(known)
    return [(reward - mean) / (std + 1e-4) if reward in known else 0.0 for reward in rewards]


def grpo(groups, clip, beta):
    """Minus J, and its derivative by each token's log-prob.

    A group is a list of outputs, an output a list of (log-prob, old, reference, sampler, advantage).
    """
    loss, derivatives = 0.0, []
    for group in groups:
        for output in group:
            for logprob, old, reference, sampler, advantage in output:
                share = min(math.exp(old - sampler), 2) / (len(groups) * len(group) * len(output))
                ratio, u = math.exp(logprob - old), math.exp(reference - logprob)
                surrogate = min(ratio * advantage, max(1 - clip, min(1 + clip, ratio)) * advantage)
                loss -= share * (surrogate - beta * (u - math.log(u) - 1))
                is_clipped = ratio > 1 + clip if advantage > 0 else ratio < 1 - clip
                derivatives.append(-share * ((0 if is_clipped else ratio * advantage) + beta * (u - 1)))
    return loss, derivatives


def auc(outputs):
    pairs = [(a > b) + (a == b) / 2 for a, high in outputs for b, low in outputs if high > low]
    return sum(pairs) / len(pairs) if pairs else None


def token_logprobs(module, prompt_ids, completion_ids, temperature=1.0):
    """One sequence alone, through the model's ordinary forward pass."""
    import torch

    ids = torch.tensor([[*prompt_ids, *completion_ids]], device=module.device)
    logprobs = (module(input_ids=ids, use_cache=False).logits[0] / temperature).log_softmax(-1)
    return torch.stack([logprobs[len(prompt_ids) - 1 + t, token] for t, token in enumerate(completion_ids)])
