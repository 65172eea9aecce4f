"""Special tokens, and the options and dates of chat templates."""

import json
import shutil
from datetime import date, datetime
from importlib import resources
from pathlib import Path

import pytest
import transformers
from models import make_module
from runs import manifest, table, tables, write_jsonl

from grpo_flow.flows.api import advance, audit, check, train
from grpo_flow.grpo_stages.core.tokenizing import decode
from grpo_flow.grpo_stages.engines.models.scratch_model import make_tokenizer
from grpo_flow.grpo_stages.engines.reward_text import RewardEncoder
from grpo_flow.grpo_stages.rewards.math.extraction import final_answer
from grpo_flow.grpo_stages.stages.common.reasoning_steps import split_steps
from grpo_flow.storage import UserError

TAGS = ["<think>", "</think>", "<answer>", "</answer>"]
CHANNELS = ["<|channel|>", "<|message|>", "<|end|>", "<|start|>"]
HARMONY = "<|channel|>analysis<|message|>It is 4<|end|><|start|>assistant<|channel|>final<|message|>5"
TEMPLATE = (
    "{{ strftime_now('%d %b %Y') }}{% for m in messages %}{{ m.content }} {% endfor %}"
    "{% if enable_thinking is defined and not enable_thinking %}<think></think>{% endif %}"
)


def tokenizer_with(special_tokens, template=TEMPLATE):
    tokenizer = make_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": special_tokens})
    tokenizer.chat_template = template
    return tokenizer


def real_template(name):
    return (resources.files(pytest.importorskip("trl")) / f"chat_templates/{name}.jinja").read_text()


@pytest.fixture(scope="module")
def tagged(tmp_path_factory):
    """Overrides for a model whose tags are special tokens, and for two sums to answer with them."""
    folder, tokenizer = tmp_path_factory.mktemp("tagged"), tokenizer_with(TAGS)
    shape = {
        "vocab_size": len(tokenizer),
        "eos_token_id": 0,
        "num_hidden_layers": 1,
        "initializer_range": 0.05,
    }
    make_module(**shape).save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    rows = [
        {"prompt": p, "answer": "5", "solution": "<think>4</think><answer>5</answer>"} for p in ("2+3", "1+4")
    ]
    data = f"data={{train: {write_jsonl(folder / 'sums.jsonl', rows)}}}"
    sizes = ["rounds=1", "steps_per_round=1", "prompts_per_step=2", "sampling.group_size=2"]
    return [f"model.name={folder / 'model'}", data, "evaluation.max_prompts=0", *sizes]


def test_rewards_see_tags_that_are_special_tokens(tagged, tmp_path):
    settings = [
        "sft={steps: 60, batch_size: 2, learning_rate: 1e-2}",
        "sampling.temperature=0.1",
        "reward_model=null",
    ]
    train(
        "tiny", tmp_path, [*tagged, *settings, "rewards=[{kind: format}, {kind: math_answer}]"], direct=True
    )
    assert set(tables(tmp_path, "*/*/sample/rollouts").completion) == {"<think>4</think><answer>5</answer>"}
    assert set(tables(tmp_path, "*/*/score/scores").reward) == {2}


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


def test_a_reward_models_template_sees_the_runs_date(tagged, tmp_path, a_week_later):
    pairs = write_jsonl(tmp_path / "pairs.jsonl", [{"prompt": "9+9", "chosen": "18", "rejected": "no"}])
    settings = ["sft=null", f"reward_model={{pairs: {pairs}, learning_rate: 0.05, epochs: 3}}"]
    train("tiny", tmp_path / "run", [*tagged, *settings], direct=True)
    assert tables(tmp_path / "run", "*/*/score/scores").reward_model.nunique() > 1
    a_week_later()
    result = audit(tmp_path / "run", recompute=True)
    assert result.sound and not result.not_reproducible_here


def test_a_run_from_before_special_tokens_were_kept_recomputes_and_goes_on(tmp_path, a_week_later):
    shutil.unpack_archive(Path(__file__).parent / "cases/format_1_special_tokens.tar.gz", tmp_path)
    run = tmp_path / "run"

    def has_tags(round):
        return tables(run, f"round-00{round}/*/sample/rollouts").completion.str.contains("<answer>").any()

    a_week_later()
    result = audit(run, recompute=True)
    assert (result.sound, result.notes, has_tags(1)) == (True, [], False)
    advance(run, 1, direct=True)
    assert has_tags(2)
    assert audit(run, recompute=True).sound


def test_template_options_reach_check_and_the_sampler(tagged, tmp_path):
    settings = [*tagged, "sft=null", "reward_model=null", "rewards=[{kind: format}]"]
    assert not check("tiny", settings)["rendered_prompt"].endswith("</think>")
    train("tiny", tmp_path / "without", [*settings, "rounds=0"], direct=True)
    assert "chat_template_kwargs" not in json.dumps(manifest(tmp_path / "without", "round-000/prompts"))

    settings.append("data.chat_template_kwargs={enable_thinking: false}")
    report = check("tiny", settings)
    assert report["rendered_prompt"].endswith("<think></think>") and not report["warnings"]
    train("tiny", tmp_path / "run", settings, direct=True)
    ids = table(tmp_path / "run", "round-001/step-0001/sample/rollouts").prompt_ids[0]
    assert tokenizer_with(TAGS).decode(ids).endswith("<think></think>")
    with pytest.raises(UserError, match="enable_thinking: False in the run, True now"):
        train(
            "tiny",
            tmp_path / "run",
            [*settings, "data.chat_template_kwargs.enable_thinking=true"],
            direct=True,
        )


def test_qwen3s_thinking_can_be_turned_off(tagged, tmp_path):
    shutil.copytree(tagged[0].partition("=")[2], tmp_path / "model")
    (tmp_path / "model/chat_template.jinja").write_text(real_template("qwen3"))
    settings = [
        *tagged,
        f"model.name={tmp_path / 'model'}",
        "data.chat_template_kwargs.enable_thinking=false",
    ]
    assert check("tiny", settings)["rendered_prompt"].endswith("assistant\n<think>\n\n</think>\n\n")


def test_a_template_option_that_cannot_act_is_named(tagged):
    (warning,) = check("tiny", [*tagged, "data.chat_template_kwargs={enable_thinkng: false}"])["warnings"]
    assert "`enable_thinkng`" in warning
    with pytest.raises(UserError, match="`add_generation_prompt` is set by grpo-flow"):
        check("tiny", [*tagged, "data.chat_template_kwargs={add_generation_prompt: false}"])
