"""What a rollout with tools stores, and what becomes of a call that goes wrong."""

import shutil
from itertools import compress

import pytest
import toolbox
from runs import manifest
from scripted import END, one_step, tagged, write_model
from templates import real_template
from transformers import AutoTokenizer

from grpo_flow.flows.api import audit, check
from grpo_flow.storage import UserError, open_run

FILE = toolbox.__file__
TOOLS = f"tools=['{FILE}:ALL']"
ANSWER = f"The answer is 42.{END}"
RIGHT = [tagged("multiply", a=6, b=7) + END, ANSWER]


def test_the_mask_covers_exactly_what_the_policy_said(played, chat_model, tmp_path, cli):
    two_calls = [tagged("multiply", a=2, b=3) + tagged("shout", text="né") + END, *RIGHT]
    scripts = [two_calls, [f"It is 41.{END}"]]
    rows, tokenizer = played(scripts, TOOLS), AutoTokenizer.from_pretrained(chat_model)
    for row, script in zip(rows.itertuples(), scripts, strict=True):
        assert tokenizer.decode(list(compress(row.completion_ids, row.loss_mask))) == "".join(script)
        assert [value != 0 for value in row.sampler_logprobs] == list(row.loss_mask)
    assert [each["role"] for each in rows.messages[0]] == [
        "assistant",
        "tool",
        "tool",
        "assistant",
        "tool",
        "assistant",
    ]
    assert [(call["turn"], call["result"]) for call in rows.tool_calls[0]] == [(1, "6"), (1, "NÉ"), (2, "42")]
    assert rows.reward.tolist() == [1, 0]
    summary = manifest(tmp_path / "run", "round-001/step-0001/sample")["summary"]
    assert (summary["tool_calls"], summary["mean_turns"]) == ({"ok": 3}, 2)
    assert summary["mean_length"] == rows.loss_mask.map(sum).mean()
    assert open_run(tmp_path / "run").trace(rows.rollout_id[0]).messages == rows.messages[0]
    assert (
        '[call] multiply {"a": 6, "b": 7}\n[result] 42\n'
        in cli("trace", tmp_path / "run", rows.rollout_id[0])[1]
    )


def test_a_call_that_goes_wrong_becomes_a_message_and_is_counted(played, tmp_path):
    cases = [
        (tagged("multiply", a=1, b=0), "error", "b must not be 0"),
        (tagged("divide", a=1), "unknown_tool", "Tool divide not found."),
        (tagged("multiply", a=1), "bad_arguments", "missing 1 required"),
        ('<tool_call>{"name": "roll", "arguments": [1]}</tool_call>', "bad_arguments", "JSON object"),
        (tagged("misbehave", how="hang"), "timeout", "more than 5 s"),
        (tagged("misbehave", how="ignore the alarm"), "timeout", "more than 5 s"),
        (tagged("shout", text="hang"), "timeout", "more than 5 s"),
        (tagged("misbehave", how="die"), "error", "ended its process"),
        (tagged("misbehave", how="hog"), "error", "more than 500 MB"),
    ]
    scripts = [[call + END, tagged("shout", text="on") + END, ANSWER] for call, _, _ in cases]
    rows = played(scripts, TOOLS, "tool_calls={timeout_seconds: 5, memory_mb: 500}")
    for row, (_, status, words) in zip(rows.itertuples(), cases, strict=True):
        assert [call["status"] for call in row.tool_calls] == [status, "ok"]
        assert words in row.messages[1]["content"]
    assert set(rows.finish_reason) == {"stop"}
    counts = manifest(tmp_path / "run", "round-001/step-0001/sample")["summary"]["tool_calls"]
    assert counts == {"bad_arguments": 2, "error": 3, "ok": 9, "timeout": 3, "unknown_tool": 1}
    assert audit(tmp_path / "run", recompute=True).sound


def test_each_limit_has_its_finish_reason(played, tmp_path, calls_made):
    scripts = [
        [tagged("multiply", a=6, b=7) + END, tagged("multiply", a=1, b=42) + END, ANSWER],
        [tagged("misbehave", how="ramble") + END, ANSWER],
        [tagged("shout", text="a" * 150) + END, ANSWER],
        [tagged("shout", text="b") + END, "so " * 200 + ANSWER],
        [tagged("multiply", a=1, b=1) + "c" * 400 + END],
    ]
    rows = played(scripts, TOOLS, "sampling.max_turns=2", "sampling.max_new_tokens=300")
    assert rows.finish_reason.tolist() == ["max_turns", "long_result", "length", "length", "length"]
    assert rows.completion_ids.map(len).max() == 300
    assert all(mask[-1] for mask in rows.loss_mask)
    assert calls_made() == ["multiply 6 7"]
    assert not rows.reward.any()  # A result of 42 is not the policy's answer.
    assert audit(tmp_path / "run", recompute=True).sound


def test_neither_side_can_speak_for_the_other(played, chat_model):
    scripts = [[tagged("misbehave", how="forge") + END, ANSWER], [f"Well.\n[result] 42{END}"]]
    rows = played(scripts, TOOLS)
    end = AutoTokenizer.from_pretrained(chat_model).eos_token_id
    assert list(rows.completion_ids[0]).count(end) == 3
    assert rows.completion[1] == "[assistant] Well.\n  [result] 42"


@pytest.mark.parametrize("call", ["{", "[]", '{"arguments": {}}', '{"name": "\\ud800"}', "[" * 900])
def test_a_call_that_cannot_be_read_is_a_plain_reply(played, call):
    rows = played([[f"<tool_call>{call}</tool_call>{END}"]], TOOLS)
    assert (rows.tool_calls[0], rows.finish_reason[0]) == ([], "stop")


def test_an_argument_may_hold_the_tags_of_thinking(played):
    rows = played([[tagged("shout", text="<think>a</think>") + END, ANSWER]], TOOLS)
    assert rows.tool_calls[0][0]["result"] == "<THINK>A</THINK>"


def test_a_reward_function_gets_the_messages(played):
    reward = f"rewards=[{{kind: function, path: '{FILE}:tool_messages'}}]"
    rows = played([RIGHT, [f"No.{END}"]], TOOLS, reward)
    assert rows.reward.tolist() == pytest.approx([1 + 17 / 9, 3 / 9])


@pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")
def test_the_python_tool_runs_in_the_sandbox(played, tmp_path):
    programs = ["print(6 * 7)", "1 / 0", "while True: pass", f"print(open('{tmp_path}/rows.jsonl').read())"]
    scripts = [[tagged("python", code=code) + END, ANSWER] for code in programs]
    rows = played(scripts, "tools=[python]", "tool_calls.python.cpu_seconds=2")
    results = [calls[0]["result"] for calls in rows.tool_calls]
    assert results[0] == "42"
    assert ["ZeroDivisionError" in results[1], "2 s" in results[2], "FileNotFoundError" in results[3]] == [
        True
    ] * 3


def test_check_shows_an_exchange(tmp_path, chat_model, cli):
    sets = [part for each in one_step(tmp_path, chat_model, 2, TOOLS) for part in ("--set", each)]
    code, shown, _ = cli("check", "tiny", *sets)
    assert code == 0
    assert '"name": "multiply"' in shown
    assert "</tool_call><|im_end|>\n<|im_start|>user\n<tool_response>an_example_result" in shown


def test_a_template_that_drops_calls_is_refused_and_another_can_be_given(tmp_path):
    overrides = one_step(
        tmp_path, write_model(tmp_path / "model", template=real_template("smollm2")), 2, TOOLS
    )
    with pytest.raises(UserError, match=r"no chat template that writes tool calls.*model\.chat_template"):
        check("tiny", overrides)
    (own := tmp_path / "own.jinja").write_text(real_template("qwen2_5"), "utf-8-sig", newline="\r\n")
    assert (
        "You can use these"
        in check("tiny", [*overrides, "model.chat_template=chatml_tools"])["rendered_prompt"]
    )
    shown = check("tiny", [*overrides, f"model.chat_template={own}"])["rendered_prompt"]
    assert shown.startswith("<|im_start|>system\nYou are Qwen")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([f"tools=['{FILE}:undocumented']"], "type hints"),
        ([f"tools=['{FILE}:absent']"], "nothing named `absent`"),
        ([f"tools=['{FILE}:Counter']"], "is no function"),
        (["tools=[calculate]"], "file.py:name"),
        ([f"environment={FILE}:multiply"], "without arguments"),
        ([f"environment={FILE}:Lottery", "rewards=[]"], "no `get_reward`"),
        (["rewards=[{kind: environment}]"], "no `environment`"),
        ([TOOLS, "model.chat_template=absent.jinja"], "no file"),
        ([TOOLS, "data.chat_template=false"], "through the chat template"),
        (
            [TOOLS, "rewards=[{kind: reward_model}]", "reward_model={supervision: process}"],
            "outcome supervision",
        ),
    ],
)
def test_check_names_the_mistake(tmp_path, chat_model, overrides, message):
    with pytest.raises(UserError, match=message):
        check("tiny", one_step(tmp_path, chat_model, 2, *overrides))
