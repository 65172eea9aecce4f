"""Choosing rollouts for the judge, and what is computed from their labels."""

import math
import random
from collections import Counter
from itertools import combinations
from statistics import fmean, stdev

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from grpo_flow.grpo_stages.algorithms.label_choice import candidates, within_budget
from grpo_flow.grpo_stages.algorithms.label_pairs import pairs_by_grade
from grpo_flow.grpo_stages.algorithms.ranking import is_worse
from grpo_flow.grpo_stages.algorithms.reward_losses import bradley_terry
from grpo_flow.grpo_stages.algorithms.true_score import Tally

GROUPS = [list(range(start, start + 8)) for start in range(0, 32, 8)]


@given(
    st.lists(st.integers(0, 20), min_size=32, max_size=32),
    st.integers(0, 40),
    st.integers(2, 8),
    st.randoms(),
)
def test_a_choice_spends_its_room_and_no_more(texts, room, size, generator):
    def questions(indices):
        return [f"{index // 8}:{texts[index]}" for index in indices]

    known = set(questions([0, 9, 18]))
    for may_cut in (False, True):
        chosen = list(
            within_budget(candidates(GROUPS, size, None, generator), room, may_cut, questions, known)
        )
        indices = [index for each in chosen for index in each.indices]
        assert len(indices) == len(set(indices))
        assert all(len({index // 8 for index in each.indices}) == 1 for each in chosen)
        left = room - len(set(questions(indices)) - known)
        has_seen_every_set = len(chosen) == 4 * math.ceil(8 / size)
        assert left >= 0
        assert has_seen_every_set or left < (1 if may_cut else size)


def test_random_labels_are_a_fair_sample_beside_the_favourites():
    generator, counts = random.Random(0), Counter()
    for _ in range(4000):
        chosen = next(candidates(GROUPS, 2, list(range(32)), generator))
        counts.update(chosen.indices if chosen.is_random else ())
        assert chosen.is_random or [index % 8 for index in chosen.indices] == [7, 6]
    assert len(counts) == 32
    assert 90 < min(counts.values()) < max(counts.values()) < 160  # Each is expected 125 times.


def test_the_interval_of_grades_is_that_of_the_groups_means():
    sets = [[3, 5], [8, 9], [1, 1], [4, 7]]
    means = list(map(fmean, sets))
    half = 1.96 * stdev(means) / 2
    estimate = Tally().plus(sets[:1]).plus(sets[1:]).estimate()
    assert estimate == pytest.approx((fmean(means), fmean(means) - half, fmean(means) + half))
    assert Tally().estimate() == (None, None, None)


@pytest.mark.parametrize(("a", "b"), [(20, 20), (0.5, 0.5), (9, 1)])
def test_the_interval_covers_the_true_share_however_alike_a_group_is(a, b):
    generator, covered, widths = random.Random(0), [], []
    for _ in range(500):
        chances = [generator.betavariate(a, b) for _ in range(20)]
        _, low, high = (
            Tally().plus([float(generator.random() < p) for _ in range(4)] for p in chances).estimate()
        )
        covered.append(low <= a / (a + b) <= high)
        widths.append(high - low)
    assert 0.92 < fmean(covered) < 0.99
    assert fmean(widths) < 0.35


def test_an_unsure_pair_counts_partly_in_each_order():
    chosen, rejected = torch.tensor([1.5]), torch.tensor([-0.5])
    chance = 1 / (1 + math.exp(-2))
    expected = -0.9 * math.log(chance) - 0.1 * math.log(1 - chance)
    assert bradley_terry(chosen, rejected, torch.tensor([0.9])).item() == pytest.approx(expected)


def test_grades_pair_every_two_that_differ():
    labels = [0.2, 0.9, 0.2, 0.5]
    expected = [sorted(pair, key=labels.__getitem__, reverse=True) for pair in combinations(range(4), 2)]
    assert pairs_by_grade(labels, random.Random(0)) == sorted(
        (a, b) for a, b in expected if labels[a] > labels[b]
    )
    assert len(pairs_by_grade(range(64), random.Random(0))) == 256


@pytest.mark.parametrize("pooled", [True, False])
def test_a_model_is_worse_only_beyond_chance(pooled):
    generator = random.Random(0)

    def rejected(before, after, groups=12):
        def scored(skill):
            return [[(skill * y + generator.gauss(0, 1), y) for y in (0, 0, 1, 1)] for _ in range(groups)]

        return fmean(is_worse(scored(before), scored(after), pooled=pooled, seed=0) for _ in range(25))

    assert rejected(2, 0) > 0.75
    assert rejected(1, 1) < 0.15
    assert rejected(0, 2) == rejected(2, -2, groups=4) == 0
