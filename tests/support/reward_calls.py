"""Calling a user's reward function on made-up rollouts."""

from contextlib import closing

from grpo_flow.grpo_stages.config import Function
from grpo_flow.grpo_stages.rewards.caller import Request
from grpo_flow.grpo_stages.rewards.functions.user_function import UserFunction
from grpo_flow.grpo_stages.rewards.outputs import RewardInput, TrainerState
from grpo_flow.grpo_stages.rewards.retries import values_from

PROGRESS = Request(TrainerState(seed=1, global_step=5, max_steps=9))


def output(text, prompt="p", gold="4", columns=None, **changes):
    return RewardInput(
        f"id-{text}", prompt, gold, columns or {}, text, [7] * len(text), True, False
    )._replace(**changes)


def call(tmp_path, source, outputs, name="f", times=1, **settings):
    (tmp_path / "mine.py").write_text(source)
    with closing(UserFunction(Function(path=f"{tmp_path}/mine.py:{name}", **settings))) as function:
        return [[value.number for value in values_from(function, outputs, PROGRESS)] for _ in range(times)][
            -1
        ]
