"""Reward factories, decorators, what functions log, and `check --call`."""

import dataclasses

import pytest
import transformers
from runs import ids, table, train_until

from grpo_flow.flows.api import audit, check, train
from grpo_flow.storage import UserError, open_run

SOURCE = """
import time

def hiding(function):
    return lambda *arguments, **keywords: function(*arguments, **keywords)

class Hiding:
    def __init__(self, function):
        self.function = function
    def __call__(self, *arguments, **keywords):
        return self.function(*arguments, **keywords)

@Hiding
@hiding
def decorated(data_source, solution_str, ground_truth, extra_info):
    return {"score": 1 / (extra_info["num_turns"] or 4), "size": len(solution_str), "guess": solution_str[:2]}

def factory(factor, **others):
    return lambda completions, **_: [factor] * len(completions)

class Constant:
    def __init__(self, value=3):
        self.value = value
    def __call__(self, completions):
        return [self.value] * len(completions)

def logging(completions, trainer_state, log_metric, log_extra, **_):
    log_metric("fields", len(vars(trainer_state)))
    log_metric("clock", time.time())
    log_extra("first", [each[:1] for each in completions])
    return [trainer_state.epoch] * len(completions)

def faulty(completions, **_):
    return [1 / 0]

def no_list(completions, **_):
    return 1.0
"""


def rewards(folder, *entries):
    (folder / "own.py").write_text(SOURCE)
    listed = (
        f"{{kind: function, path: '{folder}/own.py:{name}', {rest}}}"
        for name, _, rest in (e.partition(" ") for e in entries)
    )
    return ["reward_model=null", f"rewards=[{', '.join(listed)}]"]


def test_each_form_is_called_and_what_it_logs_is_stored(small, tmp_path):
    own = rewards(tmp_path, "decorated", "factory kwargs: {factor: 2}", "Constant", "logging")
    settings, run = [*small, *own, "data.train.size=12"], tmp_path / "run"
    assert list(check("tiny", settings, call=True)["trial_values"].values()) == [0.25, 2, 3, 0]
    train("tiny", run, settings, direct=True)
    steps = open_run(run).steps()
    assert steps["reward/logging"].tolist() == [step * 3 / 12 for step in range(6)]
    assert (steps.reward - steps["reward/logging"]).tolist() == [5.25] * 6
    assert set(steps["logged/logging/fields"]) == {len(dataclasses.fields(transformers.TrainerState))}
    texts = table(run, "round-001/step-0001/sample/rollouts").completion
    logged = table(run, "round-001/step-0001/score/logged").groupby("name")
    assert logged.get_group("size").number.tolist() == texts.str.len().tolist()
    assert logged.get_group("guess").text.tolist() == texts.str[:2].tolist()
    assert logged.get_group("first").text.tolist() == texts.str[:1].tolist()
    for trust_code in (False, True):
        assert audit(run, recompute=True, trust_code=trust_code).sound


def test_a_run_that_logs_resumes(small, tmp_path):
    settings = [*small, *rewards(tmp_path, "decorated"), "rounds=1"]
    train_until("round-001/step-0002/update", tmp_path / "stopped", settings)
    for name in ("stopped", "whole"):
        train("tiny", tmp_path / name, settings, direct=True)
    assert ids(tmp_path / "stopped") == ids(tmp_path / "whole")


@pytest.mark.parametrize(("name", "message"), [("faulty", "ZeroDivisionError"), ("no_list", "return a list")])
def test_a_trial_call_shows_a_fault(small, tmp_path, name, message):
    settings = [*small, *rewards(tmp_path, name)]
    assert check("tiny", settings)["trial_values"] is None
    with pytest.raises(UserError, match=f"made-up rollout.*own.py:{name} .*{message}"):
        check("tiny", settings, call=True)
