"""Process supervision: steps, their labels, their rewards and the advantages that follow."""

import oracle
import pytest
from reports import Report
from runs import table

from grpo_flow.flows.api import audit, train
from grpo_flow.storage import UserError

STEP = "round-001/step-0001"


def assert_advantages_follow_the_steps(run):
    steps = table(run, f"{STEP}/score/steps")
    stored = table(run, f"{STEP}/advantage/advantages").set_index("rollout_id").advantages
    for _, group in steps.groupby(steps.rollout_id.str.rpartition(".")[0]):
        outputs = {
            name: list(zip(own.end_token, own.reward, strict=True))
            for name, own in group.groupby("rollout_id")
        }
        for name, expected in zip(outputs, oracle.process_advantages(list(outputs.values())), strict=True):
            assert stored[name].tolist() == pytest.approx(expected, abs=1e-9)


def test_a_process_model_is_trained_on_completed_prefixes_and_rewards_each_step(small, page, tmp_path):
    run = tmp_path / "run"
    train(
        "tiny",
        run,
        [*small, "rounds=1", "reward_model.supervision=process", "process.labels=soft"],
        direct=True,
    )
    labels, completions = (table(run, f"round-001/step_labels/{name}") for name in ("labels", "completions"))
    labels.index = labels.rollout_id + "/" + labels.step.astype(str)
    for name, own in completions.groupby("group_id"):
        assert own.completion.str.startswith(labels.prefix[name]).all()
        assert (len(own), own.correct.mean(), own.correct.any()) == (
            4,
            labels.soft_label[name],
            labels.hard_label[name],
        )
    assert completions.completion_ids.map(len).max() <= 28
    examples = table(run, "round-001/reward_data/examples")
    assert examples[~examples.replayed].target.tolist() == labels[~labels.heldout].soft_label.tolist()
    assert examples.replayed.mean() == pytest.approx(0.1, abs=0.03)

    steps, scores = (
        table(run, f"{STEP}/score/steps"),
        table(run, f"{STEP}/score/scores").set_index("rollout_id"),
    )
    assert steps.groupby("rollout_id").reward_model.min().to_dict() == scores.reward_model.to_dict()
    assert steps.reward.tolist() == pytest.approx(
        (0.25 * steps.reward_model + steps.math_answer.fillna(0)).tolist()
    )
    assert steps.math_answer.count() == len(scores)
    assert_advantages_follow_the_steps(run)
    first = next(steps.itertuples())
    assert (
        f"step 1: {first.text.strip()}\n{first.reward:.3f}"
        in Report(page, run, tmp_path).find(first.rollout_id).inner_text()
    )


def test_a_users_function_may_reward_each_step(small, tmp_path):
    (code := tmp_path / "mine.py").write_text(
        "def sizes(steps, **_): return [[len(step) for step in own] for own in steps]\n"
        "def one(completions, **_): return [[1.0]] * len(completions)\n"
    )

    def settings(name):
        reward = f"rewards=[{{kind: function, path: '{code}:{name}', per_step: true}}]"
        return [*small, "rounds=1", "reward_model=null", reward]

    train("tiny", tmp_path / "run", settings("sizes"), direct=True)
    steps = table(tmp_path / "run", f"{STEP}/score/steps")
    assert steps.reward.tolist() == steps.text.str.len().tolist()
    assert_advantages_follow_the_steps(tmp_path / "run")
    assert audit(tmp_path / "run", recompute=True).sound
    with pytest.raises(UserError, match=r"a reward for each of the \d steps"):
        train("tiny", tmp_path / "wrong", settings("one"), direct=True)
