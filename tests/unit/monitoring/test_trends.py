"""The trends that the reward-hacking warning goes by."""

import math
import random

import pytest

from grpo_flow.grpo_stages.algorithms.hacking_signs import Step, hacking_sign, trends
from grpo_flow.grpo_stages.algorithms.trend import slope


def trend(stretches):
    return slope(stretches).strength


def test_a_trend_is_the_t_statistic_of_the_correlation():
    from statistics import correlation

    generator = random.Random(0)
    points = [(time, 0.1 * time + generator.gauss(0, 1)) for time in range(30)]
    r = correlation(*zip(*points, strict=True))
    assert trend([points]) == pytest.approx(r * math.sqrt(28 / (1 - r * r)))
    assert trend([[(time, 0.35) for time in range(9)]]) == trend([]) == trend([points[:2]]) == 0


def test_a_retrained_models_higher_scale_is_no_rise():
    generator = random.Random(0)

    def steps(scale):
        learned = ([[5 * (time // 4) + generator.gauss(0, 1)] for _ in range(8)] for time in range(12))
        return [Step(scale(time), groups, []) for time, groups in enumerate(learned)]

    assert trends(steps(lambda _: "same"))[0].strength > 10
    assert abs(trends(steps(lambda time: time // 4))[0].strength) < 3


def signs(accuracy, learned_gain, labelled_groups, trials=100):
    """What the check says in each of many made-up runs of 32 steps. `accuracy` maps progress to a chance."""
    generator, found = random.Random(0), []
    for _ in range(trials):
        steps = []
        for progress in (time / 31 for time in range(32)):
            learned = [[learned_gain * progress + generator.gauss(0, 1) for _ in range(8)] for _ in range(4)]
            true = [
                [generator.random() < accuracy(progress) for _ in range(4)] for _ in range(labelled_groups)
            ]
            steps.append(Step(None, learned, [list(map(float, group)) for group in true]))
        found.append(getattr(hacking_sign(steps, 3), "kind", None))
    return found


def test_a_true_score_that_stands_still_is_caught_and_a_rising_one_is_not():
    assert signs(lambda _: 0.4, 3, 8).count("stands still") >= 75
    assert signs(lambda _: 0.4, 3, 1).count("stands still") >= 60
    assert set(signs(lambda _: 0, 2, 1, 5)) == {"stands still"}
    assert signs(lambda progress: 0.7 - 0.7 * progress, 3, 1).count("falls") >= 90
    assert signs(lambda progress: 0.3 + 0.4 * progress, 1.5, 1).count(None) >= 97


def test_there_is_no_sign_at_the_ceiling_without_a_rise_or_without_labels():
    assert set(signs(lambda _: 0.98, 3, 8, 20)) == {None}
    assert set(signs(lambda _: 0.4, 0.5, 8, 20)) == {None}
    assert set(signs(lambda _: 0.4, 3, 0, 2)) == {None}
