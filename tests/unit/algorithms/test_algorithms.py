import math
import random
from collections import Counter
from dataclasses import replace

import oracle
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from grpo_flow.grpo_stages.algorithms import ranking, reward_losses
from grpo_flow.grpo_stages.algorithms.advantages import outcome_advantages
from grpo_flow.grpo_stages.algorithms.losses import GrpoLoss, kl_estimate, per_output_mean_weights
from grpo_flow.grpo_stages.algorithms.replay import draw_evenly, replay_count
from grpo_flow.grpo_stages.algorithms.schedule import learning_rate
from grpo_flow.grpo_stages.config.sections.optimizer import Optimizer


@given(st.lists(st.floats(-100, 100) | st.sampled_from([None, math.nan, 0.0, 1.0]), min_size=1, max_size=12))
def test_advantages_match_the_oracle(rewards):
    assert outcome_advantages(rewards) == pytest.approx(oracle.advantages(rewards), abs=1e-9)


@pytest.mark.parametrize("rewards", [[0.35] * 8, [0.1] * 3, [1.0, None], [None, math.nan], [0.7, 0.7, None]])
def test_a_group_without_contrast_has_advantages_of_exactly_zero(rewards):
    assert outcome_advantages(rewards) == [0.0] * len(rewards)


def test_none_and_nan_stay_out_of_the_baseline():
    low, high = outcome_advantages([0.0, 1.0])
    assert outcome_advantages([0.0, None, 1.0, math.nan]) == [low, 0.0, high, 0.0]


@pytest.mark.parametrize("seed", range(10))
def test_loss_and_gradient_match_the_oracle(seed):
    generator = random.Random(seed)

    def output():
        advantage = generator.gauss(0, 1)
        return [
            (*(generator.gauss(-2, 0.5) for _ in range(4)), advantage) for _ in range(generator.randint(1, 6))
        ]

    groups = [[output() for _ in range(4)] for _ in range(3)]
    outputs = [output for group in groups for output in group]
    logprobs, old, reference, sampler, advantages = torch.tensor([t for output in outputs for t in output]).T
    logprobs = logprobs.clone().requires_grad_()
    loss = GrpoLoss(
        per_output_mean_weights(list(map(len, outputs))), advantages, reference, sampler, old, 0.2, 0.1
    )
    loss(logprobs).backward()

    expected, derivatives = oracle.grpo(groups, 0.2, 0.1)
    assert loss(logprobs).item() == pytest.approx(expected, abs=1e-6)
    assert logprobs.grad.tolist() == pytest.approx(derivatives, abs=1e-6)
    clipped = [derivative == 0 for derivative in oracle.grpo(groups, 0.2, 0.0)[1]]
    assert 0 < sum(clipped) < len(clipped)
    assert loss.metrics(logprobs.detach())["clip_fraction"] == pytest.approx(sum(clipped) / len(clipped))


@pytest.mark.parametrize("field", ["old_logprobs", "reference_logprobs", "sampler_logprobs"])
@pytest.mark.parametrize("log_ratio", [-200.0, 200.0])
def test_gradients_are_finite_at_extreme_log_ratios(field, log_ratio):
    logprobs = torch.full((2,), -201.0, requires_grad=True)
    same = logprobs.detach()
    loss = GrpoLoss(torch.ones(2), torch.tensor([1.0, -1.0]), same, same, same, 0.2, 0.04)
    value = replace(loss, **{field: same + log_ratio})(logprobs)
    value.backward()
    assert value.isfinite()
    assert logprobs.grad.norm().isfinite()


def test_kl_keeps_its_precision_near_zero():
    assert kl_estimate(torch.tensor(0.0), torch.tensor(1e-4)).item() == pytest.approx(5e-9, rel=0.01)


def test_reward_losses_match_their_formulas():
    def sigmoid(x):
        return 1 / (1 + math.exp(-x))

    scores, others = torch.tensor([0.3, -2.0]), torch.tensor([1.5, -4.0])
    pairwise = reward_losses.bradley_terry(scores, others).tolist()
    assert pairwise == pytest.approx([-math.log(sigmoid(-1.2)), -math.log(sigmoid(2.0))], rel=1e-5)
    pointwise = reward_losses.cross_entropy(scores, torch.tensor([True, False])).tolist()
    assert pointwise == pytest.approx([-math.log(sigmoid(0.3)), -math.log(1 - sigmoid(-2.0))], rel=1e-5)


@given(st.lists(st.tuples(st.integers(0, 4).map(float), st.sampled_from([0, 1, 2.5])), max_size=20))
def test_auc_matches_the_oracle(outputs):
    assert ranking.auc(outputs) == oracle.auc(outputs)


def test_pair_accuracy_compares_only_within_a_group():
    groups = [[(1.0, True), (0.0, False)], [(9.0, True), (8.0, False), (10.0, False)], [(5.0, False)]]
    assert ranking.pair_accuracy(groups) == (2 / 3, 3)


def test_replay_is_a_share_of_the_mix_or_of_the_history():
    assert replay_count(90, 1000, 0.1, "mix") == 10
    assert replay_count(90, 1000, 0.1, "history") == 100
    assert replay_count(90, 4, 0.1, "mix") == 4
    assert replay_count(0, 1000, 0.1, "history") == 0


def test_replay_draws_evenly_and_without_repeats():
    rounds = [[(round, number) for number in range(size)] for round, size in enumerate([100, 2, 30, 0])]
    drawn = draw_evenly(rounds, 12, random.Random(0))
    assert len(set(drawn)) == 12
    assert Counter(round for round, _ in drawn) == {0: 5, 1: 2, 2: 5}


@pytest.mark.parametrize(("schedule", "at_a_quarter"), [("linear", 0.775), ("cosine", 0.868198)])
def test_the_schedule_warms_up_decays_and_stays(schedule, at_a_quarter):
    optimizer = Optimizer(learning_rate=1, warmup_steps=2, schedule=schedule, decay_steps=4)
    rates = [learning_rate(optimizer, step) for step in (0, 1, 2, 3, 4, 6, 99)]
    assert rates == pytest.approx([0.5, 1, 1, at_a_quarter, 0.55, 0.1, 0.1])
