"""An environment's instances, observations and rewards."""

import pytest
import toolbox
from runs import manifest, table, tables
from scripted import END, tagged
from transformers import AutoTokenizer

from grpo_flow.flows.api import audit, rerun
from grpo_flow.storage import UserError

FILE = toolbox.__file__
DONE = f"Done.{END}"
COUNTING = [
    [tagged("add", step=1) + END, tagged("add", step=4) + END, DONE],
    [tagged("add", step=2) + END, DONE],
    [f"No.{END}"],
]
ROWS = [{"prompt": "Play.", "target": 5}]


@pytest.mark.parametrize("workers", [2, 256])
def test_each_rollout_has_its_own_instance(played, chat_model, tmp_path, calls_made, workers):
    functions = [
        f"{{kind: function, path: '{FILE}:{name}'}}" for name in ("count_reached", "count_by_keyword")
    ]
    settings = [f"rewards=[{', '.join(functions)}]", f"tool_calls.workers={workers}"]
    rows = played([*COUNTING[:2], *COUNTING[:2]], f"environment={FILE}:Counter", *settings, rows=ROWS)
    assert [[call["result"] for call in calls] for calls in rows.tool_calls] == [["1", "5"], ["2"]] * 2
    assert rows.reward.tolist() == pytest.approx([1.55, 0.22] * 2)
    assert "Play. Count to 5.<|im_end|>" in AutoTokenizer.from_pretrained(chat_model).decode(
        rows.prompt_ids[0]
    )
    before = calls_made()
    assert sorted(before) == ["add"] * 6 + ["get_reward"] * 4 + ["reset"] * 4
    for trust_code in (False, True):
        assert audit(tmp_path / "run", recompute=True, trust_code=trust_code).sound
    assert calls_made() == before


def test_an_environment_needs_no_prompts_and_no_other_reward(played):
    rows = played(COUNTING, f"environment={FILE}:Counter", "rewards=[]", "data.train={task: blank}")
    assert rows.reward.tolist() == [0, 0, 0]
    assert set(rows.observation) == {" Count to 3."}


def test_a_column_picks_the_environment_and_a_group_shares_its_draws(played, tmp_path):
    rows = [{"environment": "lottery"}, {"environment": "lottery"}, {"environment": "counter", "target": 2}]
    found = played(COUNTING[1:], f"environment={FILE}:GAMES", "rewards=[]", "prompts_per_step=3", rows=rows)
    assert found.observation.value_counts().tolist() == [2, 2, 2]
    is_counter = found.observation == " Count to 2."
    assert found[is_counter].reward.tolist() == [1, 0]
    assert {call["status"] for calls in found[~is_counter].tool_calls for call in calls} == {"unknown_tool"}
    assert audit(tmp_path / "run", recompute=True).sound


def test_a_call_that_ends_its_environment_ends_only_that_rollout(played):
    rows = played([[tagged("leave") + END, DONE], [f"It is 42.{END}"]], f"environment={FILE}:Lottery")
    assert rows.finish_reason.tolist() == ["lost", "stop"]
    assert rows.reward.isna().tolist() == [True, False]


def test_a_reset_that_fails_stops_the_run(played):
    with pytest.raises(UserError, match=r"reset raised OSError: the server is down.*same command again"):
        played(COUNTING, f"environment={FILE}:Broken")


def test_evaluation_plays_the_environment_too(played, tmp_path):
    rows = [{"prompt": "Play.", "target": 5}] * 20
    settings = ["rewards=[]", "evaluation={max_prompts: 2}", f"judge={FILE}:count_reached"]
    played(COUNTING, f"environment={FILE}:Counter", *settings, rows=rows)
    assert tables(tmp_path / "run", "round-001/evaluate/rollouts").label.tolist() == pytest.approx([0.5, 0.2])
    assert audit(tmp_path / "run", recompute=True).sound


def test_an_environments_own_generators_give_new_tasks_in_training_and_the_same_in_evaluation(
    played, tmp_path, calls_made
):
    settings = ["rewards=[]", "data.train={task: blank}", "prompts_per_step=3", "evaluation={max_prompts: 2}"]
    rows = played(COUNTING[2:], f"environment={FILE}:OwnGenerators", *settings)
    assert rows.observation.str.split(expand=True).nunique().tolist() == [3, 3]
    first, second = (table(tmp_path / "run", f"round-00{n}/evaluate/rollouts").observation for n in (0, 1))
    assert first.tolist() == second.tolist() and first.is_unique
    assert manifest(tmp_path / "run", "round-001/evaluate")["summary"]["environment_reward"] == 0.25
    assert calls_made().count("closed") >= 6 + 2 * 2


def test_an_observation_that_is_too_long_is_cut(played, tmp_path, caplog):
    rows = played(COUNTING[2:], f"environment={FILE}:OwnGenerators", "rewards=[]", rows=[{"padding": 9999}])
    assert 2000 < len(rows.prompt_ids[0]) <= 2500
    assert "was cut from" in caplog.text
    assert audit(tmp_path / "run", recompute=True).sound


def test_a_stored_reward_does_not_stand_in_for_another_function(played, tmp_path):
    reward = "rewards=[{{kind: function, name: count, path: '{}:{}'}}]".format
    played(COUNTING, f"environment={FILE}:Counter", reward(FILE, "count_reached"))
    step, other = "round-001/step-0001", [reward(FILE, "count_by_keyword")]
    with pytest.raises(UserError, match=f"rerun {step}/sample"):
        rerun(tmp_path / "run", f"{step}/score", tmp_path / "again", other, direct=True)
