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


def mean(values):
    return sum(values) / len(values)


def gae(rewards, values, gamma, lam):
    deltas = [
        rewards[t] + gamma * (values[t + 1] if t + 1 < len(values) else 0) - values[t]
        for t in range(len(values))
    ]
    return [
        sum((gamma * lam) ** ahead * delta for ahead, delta in enumerate(deltas[t:]))
        for t in range(len(deltas))
    ]


def process_advantages(outputs):
    rewards = [reward for steps in outputs for _, reward in steps]
    centre, std = statistics.mean(rewards), statistics.stdev(rewards)
    return [
        [sum((r - centre) / (std + 1e-4) for end, r in steps if end >= t) for t in range(steps[-1][0] + 1)]
        for steps in outputs
    ]


def objective(name, groups, kl_coef, max_new_tokens, ppo_kl="reference_in_reward", corrected=False):
    """Each method's J, with the default settings, from the rewards on.

    An output is a dict of `now`, `old`, `reference` and `values` (by token), `reward` and `correct`.
    """

    def clipped(ratio, advantage, high=0.2):
        return min(ratio * advantage, max(0.8, min(1 + high, ratio)) * advantage)

    def log_ratio(output, against):
        return sum(output["now"]) - sum(output[against])

    def terms(group, output):
        r, rewards = output["reward"], [each["reward"] for each in group]
        normalised, d = advantages(rewards)[rewards.index(r)], r - mean(rewards)
        spread = mean([(each - mean(rewards)) ** 2 for each in rewards])
        baseline = mean([each["reward"] for other in groups for each in other])
        in_reward = kl_coef * (ppo_kl == "reference_in_reward")
        by_token = [
            -in_reward * (old - ref) for old, ref in zip(output["old"], output["reference"], strict=True)
        ]
        by_token[-1] += r
        estimates = gae(by_token, output["values"], 1.0, 0.95)
        for t, now in enumerate(output["now"]):
            ratio, u = math.exp(now - output["old"][t]), math.exp(output["reference"][t] - now)
            gain = {
                "sft": now,
                "rft": output["correct"] * now,
                "online_rft": output["correct"] * now,
                "reinforce": (r - baseline) * now,
                "ppo": clipped(ratio, estimates[t]),
                "grpo": clipped(ratio, normalised),
                "dr_grpo": clipped(ratio, d),
                "dapo": clipped(ratio, normalised, 0.28),
                "gspo": clipped(math.exp(log_ratio(output, "old") / len(output["now"])), normalised),
                "mean_variance": clipped(ratio, d - 0.5 * (d * d - spread)),
            }[name]
            if name == "ppo":
                yield gain - (kl_coef - in_reward) * (ratio - math.log(ratio) - 1)
            else:
                yield gain - kl_coef * (u - math.log(u) - 1) * (ratio if corrected else 1)

    if name == "dpo":
        ranked = [sorted(group, key=lambda output: output["reward"]) for group in groups]
        pairs = [
            (g[-1 - i], g[i])
            for g in ranked
            for i in range(len(g) // 2)
            if g[-1 - i]["reward"] > g[i]["reward"]
        ]
        return mean(
            [
                -math.log(1 + math.exp(-0.1 * (log_ratio(a, "reference") - log_ratio(b, "reference"))))
                for a, b in pairs
            ]
        )
    if name == "gvpo":
        gaps = [[0.1 * log_ratio(output, "old") - output["reward"] for output in group] for group in groups]
        return -mean([sum((gap - mean(own)) ** 2 for gap in own) / 2 for own in gaps])
    if name == "dapo":
        live = [group for group in groups if len({output["reward"] for output in group}) > 1]
        return mean([term for group in live for output in group for term in terms(group, output)])
    if name == "dr_grpo":
        return mean([sum(terms(group, output)) / max_new_tokens for group in groups for output in group])
    return mean([mean(list(terms(group, output))) for group in groups for output in group])
