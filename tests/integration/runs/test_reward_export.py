"""An exported reward model, used as its card says, gives the scores that the run stored."""

import shutil

import pytest

from grpo_flow.flows.api import export, train
from grpo_flow.storage import UserError, open_run

MINI_LM = "sentence-transformers/all-MiniLM-L6-v2"
CHAT = "{% for m in messages %}{{ m.role }}={{ m.content }}{{ eos_token }}{% endfor %}"


@pytest.mark.parametrize("kind", ["joined", "chat", "pair", "lora"])
def test_the_cards_code_gives_our_scores(small, warm_model, tmp_path, cli, monkeypatch, kind):
    settings = {
        "joined": ["reward_model.max_tokens=16"],
        "chat": [f"reward_model.name={tmp_path}/chat"],
        "pair": [
            f"reward_model.name={MINI_LM}",
            "reward_model.max_tokens=24",
            "reward_model.learning_rate=1e-4",
        ],
        "lora": ["reward_model.lora={rank: 2}"],
    }[kind]
    (shutil.copytree(warm_model, tmp_path / "chat") / "chat_template.jinja").write_text(CHAT)
    run = tmp_path / "run"
    train(
        "tiny",
        run,
        [*small, "rounds=1", "steps_per_round=1", "rewards=[{kind: reward_model}]", *settings],
        direct=True,
    )
    code, shown, _ = cli(
        "export", run, tmp_path / "out", "--model", "reward", "--at", "round-001/step-0001/update"
    )
    assert (code, "round-000/reward_train" in shown) == (0, True)
    card, names = (tmp_path / "out/README.md").read_text(), {}
    monkeypatch.chdir(tmp_path / "out")
    exec(card.split("```python")[1].partition("```")[0], names)
    rollouts = open_run(run).rollouts()
    assert rollouts.reward.std() > 1e-4
    assert list(map(names["score"], rollouts.prompt, rollouts.completion)) == pytest.approx(
        rollouts.reward.tolist(), abs=1e-5
    )


def test_a_run_without_a_reward_model_has_none_to_export(tiny_run, tmp_path):
    with pytest.raises(UserError, match="no reward model by round-000/sft"):
        export(tiny_run, tmp_path / "out", "round-000/sft", model="reward")
    assert export(tiny_run, tmp_path / "out", model="reward") == "round-003/reward_train"
