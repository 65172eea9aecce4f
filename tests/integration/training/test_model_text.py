"""Special tokens, and the options and dates of chat templates."""

import json
import shutil
from datetime import datetime

import pytest
import transformers
from models import make_module
from runs import manifest, table, tables, write_jsonl
from templates import TAGS, real_template, tokenizer_with

from grpo_flow.flows.api import audit, check, train
from grpo_flow.storage import UserError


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
