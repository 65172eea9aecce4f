"""A run folder that an earlier version wrote opens whole."""

import shutil

import pytest
from places import CASES
from runs import manifest

from grpo_flow.flows.api import advance, audit, export, rerun
from grpo_flow.grpo_stages.rewards.math.checker import AnswerChecker, Verdict
from grpo_flow.grpo_stages.stages.common import rates
from grpo_flow.storage import open_run


def test_format_1(tmp_path):
    shutil.unpack_archive(CASES / "format_1.tar.gz", tmp_path)
    run = tmp_path / "run"
    assert "ranks" not in manifest(run, "round-001/checkpoint")["runtime"]
    result = audit(run, recompute=True)
    assert result.sound and result.recomputed > 10
    assert len(open_run(run).rollouts()) == 16
    assert export(run, tmp_path / "model") == "round-001/step-0002/update"
    assert advance(run, 1, direct=True).steps_done == 4
    warm_start = rerun(run, "round-000/sft", tmp_path / "sft", direct=True).differences
    assert all(each.largest < 0.01 for each in warm_start if each.column == "loss"), "it saw the same batches"
    for round in (1, 2):
        assert rerun(
            run, f"round-00{round}/step-0001/advantage", tmp_path / f"{round}", direct=True
        ).identical
    assert audit(run, recompute=True).sound


@pytest.mark.parametrize("name", ["format_1", "format_1_special_tokens"])
def test_verdicts_of_an_older_checker_are_taken_as_stored(tmp_path, monkeypatch, name):
    shutil.unpack_archive(CASES / f"{name}.tar.gz", tmp_path)
    expected = audit(tmp_path / "run", recompute=True).recomputed
    monkeypatch.setattr(AnswerChecker, "check", lambda *_: Verdict(True))
    monkeypatch.setattr(rates, "final_answer", lambda text, *_: text)
    result = audit(tmp_path / "run", recompute=True)
    assert (result.sound, result.recomputed) == (True, expected)
    assert any("math_answer were taken as stored" in note for note in result.notes)


def test_verdicts_of_this_checker_are_recomputed(tiny_run, monkeypatch):
    monkeypatch.setattr(AnswerChecker, "check", lambda *_: Verdict(True))
    assert not audit(tiny_run, recompute=True).sound
