"""The trends that the reward-hacking warning goes by."""

import math
import random

import pytest

from grpo_flow.grpo_stages.algorithms.trend import trend
from grpo_flow.grpo_stages.monitoring.hacking import Step, trends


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
        return [
            Step(
                None,
                scale(time),
                [(5 * (time // 4) + generator.gauss(0, 1), 1 - time / 12) for _ in range(8)],
            )
            for time in range(12)
        ]

    assert trends(steps(lambda _: "same"))[0] > 10
    assert abs(trends(steps(lambda time: time // 4))[0]) < 3
