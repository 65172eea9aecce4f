"""Every method's gradient, and the evaluation's rates, against their oracles."""

import math
import random
from itertools import combinations

import oracle
import pytest
import torch
from models import assert_same_gradient, gradient, make_batch, make_episodes, make_model

from grpo_flow.grpo_stages.algorithms import pass_rates
from grpo_flow.grpo_stages.algorithms.advantages import generalised_advantages
from grpo_flow.grpo_stages.config.loading import load_config
from grpo_flow.grpo_stages.config.recipes import RECIPES
from grpo_flow.grpo_stages.config.runtime import EarlierRounds
from grpo_flow.grpo_stages.engines.options import AdamWOptions
from grpo_flow.grpo_stages.engines.training.learner import TorchLearner
from grpo_flow.grpo_stages.stages import advantage, update
from grpo_flow.grpo_stages.stages.update import optimise
from grpo_flow.storage.address import Address

EPISODES = make_episodes()
LENGTHS = [len(episode.completion_ids) for episode in EPISODES]
# As after a call of a tool, whose result the policy did not sample.
MASKED = [each._replace(loss_mask=[place % 3 != 1 for place in range(each.length)]) for each in EPISODES]
REWARDS = [1.0, 0.0, 0.3, 0.9, 0.5, 0.5, 0.5, 0.5, 0.1, 0.2, 1.5, 0.0]


class Watched(TorchLearner):
    """Keeps, for each step, the gradient and the oracle's way to it."""

    def __init__(self, model, oracle_gradient):
        super().__init__(model, None, lambda: TorchLearner(make_model()))
        self.module, self.oracle_gradient, self.pairs = model.module, oracle_gradient, []

    def step(self, *arguments):
        ours = gradient(self.module)
        self.pairs.append((ours, self.oracle_gradient(self.module)))
        return super().step(*arguments)


@pytest.mark.parametrize("masked", [False, True], ids=["all tokens", "masked"])
@pytest.mark.parametrize(
    ("name", "option"),
    [
        *((name, "clip=0.2") for name in RECIPES),
        ("ppo", "ppo_kl=old_in_loss"),
        ("grpo", "kl_gradient=corrected"),
        *((name, "kl_coef=0") for name in ("grpo", "dr_grpo", "ppo")),  # Some leave outputs out.
    ],
)
def test_the_gradient_is_the_oracles_in_the_first_update_and_off_policy(name, option, masked):
    episodes = MASKED if masked else EPISODES
    chosen = [f"algorithm.{each}" for each in (f"name={name}", option, "updates_per_batch=2")]
    config = load_config("tiny", [*chosen, "optimizer.learning_rate=3e-3"])
    model, generator = make_model(), random.Random(0)
    old = [
        part.tolist()
        for part in model.logprobs(episodes, 1.0, 99).double().split([each.length for each in episodes])
    ]
    outputs = [
        {"old": own, "reward": reward, "correct": reward > 0.4}
        | {
            "reference": [value + generator.gauss(0, 0.5) for value in own],
            "values": [generator.random() for _ in own],
        }
        for own, reward in zip(old, REWARDS, strict=True)
    ]
    batch = make_batch(episodes)
    batch.reward, batch.correct = REWARDS, [output["correct"] for output in outputs]
    batch.sampler_logprobs = batch.old_logprobs = batch.on_all_tokens(old)
    batch.reference_logprobs = batch.on_all_tokens(output["reference"] for output in outputs)
    batch.values = batch.on_all_tokens(output["values"] for output in outputs)
    batch, _ = advantage.add_advantages(batch, advantage.settings(config))
    algorithm = config.algorithm.resolved()

    def objective(values):
        flat = iter(values)
        now = [output | {"now": [next(flat) for _ in output["old"]]} for output in outputs]
        options = (algorithm.kl_coef, 28, algorithm.ppo_kl, algorithm.kl_gradient == "corrected")
        return oracle.objective(name, [now[:4], now[4:8], now[8:]], *options)

    def oracle_gradient(module):
        """By central differences, pushed back through the model one sequence at a time."""
        logprobs = torch.cat(
            [
                oracle.token_logprobs(module, prompt, completion)[mask or slice(None)]
                for prompt, completion, mask in episodes
            ]
        )
        point = logprobs.detach().double()
        nudges = 1e-6 * torch.eye(len(point), dtype=torch.float64)
        slopes = [(objective((point - e).tolist()) - objective((point + e).tolist())) / 2e-6 for e in nudges]
        parts = torch.autograd.grad(logprobs, list(module.parameters()), torch.tensor(slopes))
        return torch.cat([part.flatten() for part in parts])

    learner = Watched(model, oracle_gradient)
    metrics = optimise(
        learner, batch, Address(1, 1, "update"), update.settings(config), 20, 1.0, EarlierRounds()
    )
    for ours, expected in learner.pairs:
        assert_same_gradient(ours, expected, 3e-4)
    assert (metrics[1]["clip_fraction"] > 0) == (RECIPES[name].loss in ("clipped", "gspo"))


def test_gae_is_one_step_td_at_lambda_0_and_monte_carlo_at_1():
    rewards, values = [0.1, -0.2, 1.0], [0.5, 0.3, 0.8]
    assert generalised_advantages(rewards, values, 0.9, 0) == pytest.approx(
        [0.1 + 0.27 - 0.5, -0.2 + 0.72 - 0.3, 0.2]
    )
    assert generalised_advantages(rewards, values, 0.9, 1) == pytest.approx(
        [0.1 - 0.18 + 0.81 - 0.5, 0.7 - 0.3, 0.2]
    )


def test_the_critic_learns_and_its_gradient_is_that_of_the_squared_error():
    from models import CPU, make_module

    from grpo_flow.grpo_stages.algorithms.losses import ValueLoss, per_output_mean_weights
    from grpo_flow.grpo_stages.engines.models.critic import ValueModel

    model = ValueModel(make_module(), CPU)
    critic, module = TorchLearner(model), model.module
    loss, losses = ValueLoss(per_output_mean_weights(LENGTHS), torch.ones(sum(LENGTHS))), []
    for _ in range(5):
        losses.append(loss(critic.backward(EPISODES, loss, 1.0, 20)).item())
        critic.step(AdamWOptions(), 3e-3)
    assert losses[0] == pytest.approx(1) and losses[-1] < 0.7
    critic.backward(EPISODES, loss, 1.0, 20)
    ours = gradient(module)
    module.zero_grad()
    for prompt, completion, _ in EPISODES:
        states = module.model(torch.tensor([[*prompt, *completion]])).last_hidden_state[
            0, len(prompt) - 1 : -1
        ]
        (((module.value_head(states) - 1) ** 2).mean() / len(EPISODES)).backward()
    assert_same_gradient(ours, gradient(module))


@pytest.mark.parametrize("k", [1, 2, 3, 6])
def test_pass_majority_and_best_of_k_are_means_over_all_subsets(k):
    answers, scores = [1, 2, 2, None, 1, 3], [0.3, 0.9, 0.1, 0.5, 0.5, 0.2]
    correct, subsets = [answer == 1 for answer in answers], list(combinations(range(6), k))

    def winners(subset, key):
        return oracle.mean(
            [correct[i] for i in subset if key(i, subset) == max(key(j, subset) for j in subset)]
        )

    def votes(i, subset):
        return sum(answers[j] == answers[i] is not None for j in subset)

    assert pass_rates.pass_at_k(correct, k) == pytest.approx(
        oracle.mean([any(correct[i] for i in s) for s in subsets])
    )
    assert pass_rates.majority_at_k(correct, answers, k) == pytest.approx(
        oracle.mean([winners(s, votes) for s in subsets])
    )
    best = oracle.mean([winners(s, lambda i, _: scores[i]) for s in subsets])
    assert pass_rates.best_of_k(correct, scores, k) == pytest.approx(best)


def test_the_interval_is_where_a_score_test_just_rejects():
    for bound in pass_rates.wilson_interval([1] * 30 + [0] * 70):
        assert abs(0.3 - bound) / math.sqrt(bound * (1 - bound) / 100) == pytest.approx(1.96)
