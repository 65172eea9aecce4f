from itertools import combinations
from statistics import pvariance

import pytest
from hypothesis import given
from hypothesis import strategies as st

from grpo_flow.grpo_stages.algorithms.selection import has_signal, most_varied
from grpo_flow.grpo_stages.algorithms.streaks import Streak

REWARDS = st.lists(st.none() | st.integers(-4, 4).map(lambda number: number / 4), min_size=2, max_size=8)


@given(REWARDS, st.integers(2, 8))
def test_no_other_subset_has_a_higher_variance(rewards, count):
    places, scored = most_varied(rewards, count), [each for each in rewards if each is not None]
    assert places == sorted(set(places))
    assert len(places) == min(count, len(scored))
    if places:
        best = max(map(pvariance, combinations(scored, len(places))))
        assert pvariance(rewards[place] for place in places) == pytest.approx(best)


def test_a_signal_needs_two_rewards_further_apart_than_the_tolerance():
    assert has_signal([0.0, None, 0.25])
    assert not has_signal([0.0, 0.25], tolerance=0.25)
    assert not has_signal([1.0, None])
    assert not has_signal([None, None])


@pytest.mark.parametrize(
    ("groups", "length"),
    [
        ([[0, 0], [0, 0], [0, 0]], 3),
        ([[0, 0], [0, 0], [0, 1]], 0),
        ([[0, 0], [0, 0], [1, 1]], 1),  # It has been learnt in between, and deserves another look.
        ([[1, 1], [None, None], [1, None], [1, 1]], 2),  # A reward that was down shows nothing.
    ],
)
def test_a_streak_counts_the_last_groups_with_one_reward(groups, length):
    streak = Streak()
    for rewards in groups:
        streak = streak.after(rewards, 0.0)
    assert streak.groups == length
