"""Special tokens, and the dates of chat templates."""

import shutil
from datetime import date, datetime

import pytest
import transformers
from places import CASES
from runs import tables
from templates import TAGS, real_template, tokenizer_with

from grpo_flow.flows.api import advance, audit
from grpo_flow.grpo_stages.core.tokenizing import decode
from grpo_flow.grpo_stages.engines.reward_text import RewardEncoder
from grpo_flow.grpo_stages.rewards.math.extraction import final_answer
from grpo_flow.grpo_stages.stages.common.reasoning_steps import split_steps

CHANNELS = ["<|channel|>", "<|message|>", "<|end|>", "<|start|>"]
HARMONY = "<|channel|>analysis<|message|>It is 4<|end|><|start|>assistant<|channel|>final<|message|>5"


@pytest.mark.parametrize(
    ("special", "text", "answer"),
    [
        (CHANNELS, HARMONY, "5"),
        (CHANNELS, HARMONY.partition("<|end|>")[0], None),
        (["<|channel>", "<channel|>"], "<|channel>thought\n4<channel|>5", "5"),
        (["[THINK]", "[/THINK]"], "[THINK]\\boxed{4}[/THINK]5", "5"),
    ],
)
def test_channels_stay_apart_and_only_the_last_one_answers(special, text, answer):
    tokenizer = tokenizer_with(special)
    assert decode(tokenizer, [tokenizer.pad_token_id, *tokenizer(text).input_ids]) == text
    assert final_answer(text) == answer


@pytest.mark.parametrize("stored", ["<think>1\n2</think>\n3", "1\n2\n3"], ids=["today's text", "version 1's"])
def test_reasoning_steps_add_up_to_the_stored_text(stored):
    tokenizer = tokenizer_with(TAGS)
    ids = tokenizer("<think>1\n2</think>\n3").input_ids
    steps = split_steps(tokenizer, ids, stored, False, "\n")
    assert [step.text for step in steps] == stored.splitlines(keepends=True)


def test_a_reward_model_with_gpt_osss_template_reads_a_reply_with_channels():
    tokenizer = tokenizer_with(CHANNELS, real_template("gptoss"))
    text = tokenizer.decode(RewardEncoder(tokenizer, 4096).on(date(2001, 2, 3)).encode("2+3", HARMONY, 4096))
    assert text.endswith(f"2+3<|end|><|start|>assistant{HARMONY}")
    assert "2001-02-03" in text


@pytest.fixture
def a_week_later(monkeypatch):
    class Later(datetime):
        @classmethod
        def now(cls, zone=None):
            return datetime(2099, 1, 2)

    return lambda: monkeypatch.setattr(transformers.utils.chat_template_utils, "datetime", Later)


def test_a_run_from_before_special_tokens_were_kept_recomputes_and_goes_on(tmp_path, a_week_later):
    shutil.unpack_archive(CASES / "format_1_special_tokens.tar.gz", tmp_path)
    run = tmp_path / "run"

    def has_tags(round):
        return tables(run, f"round-00{round}/*/sample/rollouts").completion.str.contains("<answer>").any()

    a_week_later()
    result = audit(run, recompute=True)
    assert (result.sound, has_tags(1)) == (True, False)
    assert ["another version of grpo-flow checked" in note for note in result.notes] == [True]
    advance(run, 1, direct=True)
    assert has_tags(2)
    assert audit(run, recompute=True).sound
