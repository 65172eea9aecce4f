"""Whole runs of a model that really samples its calls: kills, audits and every method."""

import json
from itertools import compress

import pytest
from processes import finish, start
from runs import ids, tables
from scripted import one_step
from transformers import AutoTokenizer

from grpo_flow.flows.api import audit, check, train
from grpo_flow.grpo_stages.config.recipes import RECIPES
from grpo_flow.grpo_stages.engines.training.learner import TorchLearner
from grpo_flow.storage import UserError

CALL = {"type": "function", "function": {"name": "roll", "arguments": '{"sides": 6}'}}
EXCHANGE = [
    {"role": "user", "content": "Roll."},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": "4"},
]


@pytest.fixture
def trained(monkeypatch):
    """The episodes of every backward pass."""
    seen, backward = [], TorchLearner.backward
    monkeypatch.setattr(
        TorchLearner,
        "backward",
        lambda self, batch, *more: seen.extend(batch) or backward(self, batch, *more),
    )
    return seen


def test_kills_change_nothing_and_no_call_is_made_twice(with_tools, tmp_path, calls_made):
    train("tiny", tmp_path / "whole", with_tools, direct=True)
    needed = len(calls_made())
    sampled = tables(tmp_path / "whole", "*/*/sample/rollouts")
    assert needed > len(sampled) and sampled.completion.nunique() > 2
    command = ("train", "tiny", "--run", tmp_path / "killed", "--direct", "--set", *with_tools)
    for address in ("round-001/step-0002/sample", "round-001/evaluate", "round-002/step-0002/update"):
        assert finish(start(*command, log=tmp_path / "log", crash=("before", address))) == -9
    train("tiny", tmp_path / "killed", with_tools, direct=True)
    assert ids(tmp_path / "killed") == ids(tmp_path / "whole")
    assert tables(tmp_path / "whole", "*/*/update/metrics").weights_digest.nunique() > 1
    for trust_code in (False, True):
        result = audit(tmp_path / "killed", recompute=True, trust_code=trust_code)
        assert (result.broken, result.not_reproducible_here) == ([], [])
    assert len(calls_made()) == 2 * needed


VARIANTS = [*(f"algorithm.name={name}" for name in RECIPES), "lora={}", "labels={share: 0.5}"]


@pytest.mark.parametrize(
    "variant",
    [
        each
        if any(name in each for name in ("ppo", "=sft", "labels"))
        else pytest.param(each, marks=pytest.mark.slow)
        for each in VARIANTS
    ],
)
def test_every_method_trains_on_the_policys_tokens_alone(with_tools, tmp_path, variant, trained):
    judge = []
    if "labels" in variant:
        (tmp_path / "judge.py").write_text(
            "def judge(completions): return [len(each) > 1 for each in completions]"
        )
        judge = [f"judge={tmp_path}/judge.py:judge", "rewards=[{kind: reward_model}]"]
    train("tiny", tmp_path / "run", [*with_tools, "rounds=1", variant, *judge], direct=True)
    rows = tables(tmp_path / "run", "*/*/sample/rollouts")
    stored = {tuple(row.completion_ids): list(row.loss_mask) for row in rows.itertuples()}
    assert not all(all(episode.loss_mask) for episode in trained)
    assert all(episode.loss_mask == stored[tuple(episode.completion_ids)] for episode in trained)
    assert audit(tmp_path / "run", recompute=True).sound


def test_the_warm_start_learns_the_assistants_turns(chat_model, tmp_path, trained):
    rows = [
        {
            "prompt": EXCHANGE[:1],
            "completion": [*EXCHANGE[1:], {"role": "assistant", "content": "4!"}],
            "answer": "4",
        }
    ]
    settings = one_step(tmp_path, chat_model, 2, "sft={steps: 1, batch_size: 1}", "rounds=0", rows=rows)
    train("tiny", tmp_path / "run", settings, direct=True)
    ((_, tokens, mask),) = trained
    decode = AutoTokenizer.from_pretrained(chat_model).decode
    assert decode(list(compress(tokens, mask))) == (
        '<tool_call>{"name": "roll", "arguments": {"sides": 6}}</tool_call><|im_end|>4!<|im_end|>'
    )
    assert "<tool_response>4</tool_response>" in decode(tokens)


def test_pairs_keep_their_calls(chat_model, tmp_path):
    other = {"role": "assistant", "function_call": {"name": "roll", "arguments": '{"sides": 8}'}}
    rows = [{"prompt": EXCHANGE[:1], "chosen": EXCHANGE[:2], "rejected": [other], "answer": "4"}]
    train(
        "tiny",
        tmp_path / "run",
        one_step(tmp_path, chat_model, 2, "algorithm.name=dpo", rows=rows),
        direct=True,
    )
    stored = tables(tmp_path / "run", "*/*/sample/rollouts").completion.tolist()
    assert stored == ['[call] roll {"sides": 6}', '[call] roll {"sides": 8}']
    assert audit(tmp_path / "run", recompute=True).sound


def test_calls_in_a_prompt_need_a_template_that_writes_them(tmp_path):
    with pytest.raises(UserError, match="no chat template that writes tool calls"):
        check(
            "tiny",
            one_step(
                tmp_path,
                "scratch:32x1",
                2,
                "data.max_prompt_tokens=500",
                rows=[{"prompt": EXCHANGE, "answer": "4"}],
            ),
        )


@pytest.mark.parametrize("write", [list, json.dumps, repr, lambda tools: list(map(json.dumps, tools))])
def test_a_prompt_may_hold_calls_and_a_column_of_tools(chat_model, tmp_path, write):
    tools = [{"type": "function", "function": {"name": "roll", "description": "Roll a die."}}]
    rows = [{"prompt": EXCHANGE, "tools": write(tools), "answer": "4"}]
    settings = one_step(tmp_path, chat_model, 2, "sampling.max_new_tokens=4", rows=rows)
    shown = check("tiny", settings)["rendered_prompt"]
    assert "Roll a die." in shown
    assert '"arguments": {"sides": 6}}</tool_call>' in shown
    train("tiny", tmp_path / "run", settings, direct=True)
    prompt = tables(tmp_path / "run", "*/*/sample/rollouts").prompt_ids[0]
    assert AutoTokenizer.from_pretrained(chat_model).decode(prompt) == shown
    assert audit(tmp_path / "run", recompute=True).sound
