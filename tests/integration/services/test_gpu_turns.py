"""Runs that need the same GPU. The card is only a name here, and the locks and the processes are real."""

import fcntl
import threading

import pytest
from served import until

from grpo_flow.flows.api import train
from grpo_flow.grpo_stages.execution import gpu_turns


@pytest.mark.parametrize("shares", [False, True])
def test_a_run_waits_for_the_gpu_unless_told_to_share(shares, small, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(gpu_turns, "gpus_of", lambda _: ["card"])
    monkeypatch.setattr(gpu_turns, "LOCKS", tmp_path)
    monkeypatch.setenv("GRPO_FLOW_SHARE_GPU", str(int(shares)))
    run, lock = tmp_path / "run", tmp_path / "grpo-flow-gpu-card.lock"
    second = threading.Thread(target=train, args=("tiny", run, [*small, "rounds=0"]), kwargs={"direct": True})
    with lock.open("w") as first:
        fcntl.flock(first, fcntl.LOCK_EX)
        second.start()
        until(lambda: "this one waits" in caplog.text or not second.is_alive())
        assert (run / "round-000").exists() == shares
    second.join()
    assert (run / "round-000/evaluate").exists()
    with lock.open() as third:
        fcntl.flock(third, fcntl.LOCK_EX | fcntl.LOCK_NB)
