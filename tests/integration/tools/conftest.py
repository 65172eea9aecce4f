import json

import pytest
from runs import table
from scripted import one_step, play

from grpo_flow.flows.api import train


@pytest.fixture
def calls_made(tmp_path, monkeypatch):
    """Returns the calls that `toolbox` has had so far."""
    monkeypatch.setenv("CALLS", str(file := tmp_path / "calls"))
    file.touch()
    return lambda: file.read_text().splitlines()


@pytest.fixture
def played(tmp_path, monkeypatch, chat_model):
    """Trains for one step on a group that follows the scripts, and returns its rollouts with their scores."""

    def run(scripts, *overrides, **options):
        play(monkeypatch, chat_model, *scripts)
        size = max(2, len(scripts))
        train(
            "tiny", tmp_path / "run", one_step(tmp_path, chat_model, size, *overrides, **options), direct=True
        )
        step = tmp_path / "run/round-001/step-0001"
        rows = table(step, "sample/rollouts").merge(table(step, "score/scores"), on="rollout_id")
        return rows.assign(**{name: rows[name].map(json.loads) for name in ("messages", "tool_calls")})

    return run
