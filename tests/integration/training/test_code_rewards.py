"""Training on unit tests."""

import json
import shutil

import pytest
from runs import tables, write_jsonl

from grpo_flow.flows.api import audit, check, train
from grpo_flow.storage import UserError

pytestmark = pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")


def job(folder, rows, *more):
    write_jsonl(folder / "rows.jsonl", rows)
    return [
        f"data={{train: {folder}/rows.jsonl, test: null}}",
        "rewards=[{kind: unit_tests}]",
        "reward_model=null",
        "sft.steps=60",
        "sampling={group_size: 4, max_new_tokens: 10}",
        "rounds=1",
        "steps_per_round=2",
        "prompts_per_step=2",
        *more,
    ]


ROWS = [
    {"prompt": f"Task {number}", "solution": f"print({number % 2})", "tests": [{"input": "", "output": "1"}]}
    for number in range(20)
]


def test_the_tests_reward_and_measure_and_run_once_for_each_rollout(tmp_path):
    run = tmp_path / "run"
    overrides = job(tmp_path, ROWS)
    status = train("tiny", run, overrides, direct=True)
    rows = tables(run, "*/*/sample/rollouts").merge(tables(run, "*/*/score/scores"), on="rollout_id")
    assert rows.reward.tolist() == (rows.completion == "print(1)").tolist() == rows.correct.tolist()
    assert set(rows.reward) == {0, 1}
    held_out = tables(run, "round-001/evaluate/rollouts")
    assert status.rounds[1].heldout_accuracy == (held_out.completion == "print(1)").mean()
    verdicts = (run / "verdicts.jsonl").read_text()
    assert status.usage.judge_calls == check("tiny", overrides)["judge_calls"] == len(rows) + 2 * 2
    assert "Test 1: the output differs" in verdicts
    for trust_code in (False, True):
        assert audit(run, recompute=True, trust_code=trust_code).sound
    assert (run / "verdicts.jsonl").read_text() == verdicts


def test_as_a_judge_with_a_budget(tmp_path):
    more = [
        "judge={kind: unit_tests}",
        "rewards=[{kind: reward_model}]",
        "reward_model={}",
        "labels={share: 0.5}",
    ]
    overrides = job(tmp_path, ROWS, *more, "evaluation.max_prompts=0")
    assert 0 < train("tiny", tmp_path / "run", overrides, direct=True).usage.judge_calls <= 8
    assert audit(tmp_path / "run", recompute=True).sound


def test_a_template_keeps_the_prompts_code_for_the_tests(tmp_path):
    stubs = [f'def f():\n    "{number}"\n' for number in range(3)]
    rows = [{"prompt": stub, "entry_point": "f", "tests": "def check(c): assert c()"} for stub in stubs]
    more = ["data.prompt_template='Finish: {prompt}'", "sft=null", "rounds=0", "evaluation.max_prompts=0"]
    train("tiny", tmp_path / "run", job(tmp_path, rows, *more), direct=True)
    stored = tables(tmp_path / "run", "round-000/prompts/train")["columns"]
    assert [json.loads(each)["starter_code"] for each in stored] == stubs


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([*ROWS, {**ROWS[0], "tests": ["assert f("]}], "line 21 has a test that is not Python"),
        ([{"prompt": "a", "test_list": ["assert 1"]}], "'test_list', but not 'tests'. Set the `column`"),
    ],
)
def test_check_names_what_is_wrong_with_the_tests(tmp_path, rows, message):
    with pytest.raises(UserError, match=message):
        check("tiny", job(tmp_path, rows))
