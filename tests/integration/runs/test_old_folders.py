"""A run folder that an earlier version wrote opens whole."""

import shutil

from places import CASES
from runs import manifest

from grpo_flow.flows.api import advance, audit, export, rerun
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
    for round in (1, 2):
        assert rerun(
            run, f"round-00{round}/step-0001/advantage", tmp_path / f"{round}", direct=True
        ).identical
    assert audit(run, recompute=True).sound
