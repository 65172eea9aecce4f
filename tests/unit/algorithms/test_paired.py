"""The intervals and the test behind `evaluate`, against enumeration, tables and simulation."""

import random
from itertools import product

import pytest

from grpo_flow.grpo_stages.algorithms.paired import mean_interval, share_difference_interval, sign_flip_p


@pytest.mark.parametrize("values", [(-1, 0, 1), (-0.5, 0.25, 1, 0, 2)])
@pytest.mark.parametrize("seed", range(4))
def test_the_p_value_is_the_share_of_all_signs_that_go_as_far(values, seed):
    differences = random.Random(seed).choices(values, k=12)
    sums = [abs(sum(map(lambda a, b: a * b, signs, differences))) for signs in product((-1, 1), repeat=12)]
    exact = sum(total >= abs(sum(differences)) for total in sums) / len(sums)
    assert sign_flip_p(differences) == pytest.approx(exact, abs=0.015 if len(values) > 3 else 1e-12)


@pytest.mark.parametrize(("count", "t"), [(4, 3.182), (6, 2.571), (30, 2.045)])
def test_a_means_interval_has_students_quantile(count, t):
    low, high = mean_interval([0, 2] * (count // 2))
    assert (low + high) / 2 == pytest.approx(1)
    assert (high - 1) * (count - 1) ** 0.5 == pytest.approx(t, rel=0.01)


@pytest.mark.parametrize(("better", "worse"), [(0.02, 0.02), (0.2, 0.05), (0.1, 0.3)])
def test_a_differences_interval_covers_the_truth(better, worse):
    generator, weights = random.Random(0), (better, worse, 1 - better - worse)
    intervals = [share_difference_interval(generator.choices((1, -1, 0), weights, k=60)) for _ in range(1000)]
    assert sum(low <= better - worse <= high for low, high in intervals) >= 930
    assert sum(high - low for low, high in intervals) / 1000 < 4.2 * ((better + worse + 1 / 60) / 60) ** 0.5
