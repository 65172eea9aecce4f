"""Writers that die, stall, collide or lose their server, as real processes."""

import json
import os
import random
import signal
import time

import pytest
from judges import CountingJudge
from processes import finish, start, wait_for
from runs import ids

from grpo_flow.flows.api import audit
from grpo_flow.storage import UserError, read_status
from grpo_flow.storage.buckets import lease
from grpo_flow.storage.buckets.client import Bucket
from grpo_flow.storage.buckets.locations import BucketPath


@pytest.fixture
def writer(s3, new_machine, small, tmp_path):
    """Starts `train` with an empty cache."""
    processes = []

    def begin(run, *overrides):
        (log := new_machine().with_suffix(".log")).touch()
        processes.append(
            start("train", "tiny", "--run", run, "--direct", "--set", *small, *overrides, log=log)
        )
        processes[-1].log = log
        return processes[-1]

    yield begin
    for process in processes:
        process.kill()


def commits(s3, run):
    return sum(name.endswith("manifest.json") for name in s3.objects(run))


def as_from_another_machine(s3, run):
    """A dead writer of this machine is known to be dead at once. One elsewhere must be waited for."""
    claim = json.loads(bytes(s3.store.get(f"{run.removeprefix('s3://runs/')}/lease.json").bytes()))
    s3.put(f"{run}/lease.json", json.dumps(claim | {"machine": "another"}).encode())


@pytest.mark.parametrize(("kills", "rounds"), [(3, 2), pytest.param(30, 8, marks=pytest.mark.slow)])
def test_kills_with_an_empty_cache_after_each(kills, rounds, s3, writer, new_machine, tmp_path, monkeypatch):
    monkeypatch.setenv("GRPO_FLOW_LEASE_SECONDS", "2")
    run, generator, settings = s3.new_folder(), random.Random(0), [f"rounds={rounds}"]
    assert finish(writer(tmp_path / "unbroken", *settings)) == 0
    expected = ids(tmp_path / "unbroken")
    for goal in sorted(generator.sample(range(1, len(expected) - 12), kills)):
        process = writer(run, *settings)
        wait_for(lambda: commits(s3, run) >= goal and "sampled" in process.log.read_text(), process)  # noqa: B023
        os.kill(process.pid, signal.SIGKILL)
        assert finish(process) == -signal.SIGKILL
        as_from_another_machine(s3, run)
    assert finish(writer(run, *settings)) == 0
    assert ids(s3.copy(run, tmp_path / "synced")) == expected
    new_machine()
    assert audit(run).sound


def test_of_two_writers_that_start_at_once_one_is_refused(s3, writer, unbroken, tmp_path, monkeypatch):
    monkeypatch.setenv("GRPO_FLOW_LEASE_SECONDS", "10")
    both = [writer(run := s3.new_folder()), writer(run)]
    assert sorted(map(finish, both)) == [0, 2]
    assert "is in use by process" in max(both, key=finish).log.read_text()
    assert ids(s3.copy(run, tmp_path / "synced")) == ids(unbroken)


def test_a_stalled_writer_that_lost_its_lease_commits_nothing(s3, writer, unbroken, tmp_path, monkeypatch):
    monkeypatch.setenv("GRPO_FLOW_LEASE_SECONDS", "2")
    stalled = writer(run := s3.new_folder())
    wait_for(lambda: commits(s3, run) >= 7, stalled)
    os.kill(stalled.pid, signal.SIGSTOP)
    assert finish(writer(run)) == 0
    before = s3.objects(run)
    os.kill(stalled.pid, signal.SIGCONT)
    assert finish(stalled) == 1 and "Another writer has taken" in stalled.log.read_text()
    assert s3.objects(run) == before
    assert ids(s3.copy(run, tmp_path / "synced")) == ids(unbroken)


@pytest.mark.parametrize("seconds", [4, pytest.param(60, marks=pytest.mark.slow)])
def test_an_outage_loses_nothing(seconds, s3, writer, new_machine, unbroken, tmp_path):
    process = writer(run := s3.new_folder())
    wait_for(lambda: commits(s3, run) >= 3, process)
    s3.relay.is_down, began = True, time.monotonic()
    wait_for(
        lambda: "Round 2: held-out" in process.log.read_text() and "stalled" in process.log.read_text(),
        process,
    )
    assert commits(s3, run) < len(ids(unbroken))
    time.sleep(max(0, began + seconds - time.monotonic()))
    s3.relay.is_down = False
    assert finish(process) == 0
    assert ids(s3.copy(run, tmp_path / "synced")) == ids(unbroken)


def test_verdicts_that_never_reached_the_bucket_join_it_later(s3, writer, small, tmp_path, monkeypatch):
    """Its machine bought them in an outage and was killed, and another machine took the run over."""
    from grpo_flow.flows.api import advance

    judge = CountingJudge(tmp_path / "judge")
    first = writer(run := s3.new_folder(), f"judge={judge.path}")
    first_cache = os.environ["GRPO_FLOW_CACHE"]
    wait_for(lambda: commits(s3, run) >= 3, first)
    s3.relay.is_down = True
    wait_for(lambda: "Round 2: held-out" in first.log.read_text(), first)
    first.kill()
    finish(first)
    s3.relay.is_down, bought = False, len(judge.asked)
    assert finish(writer(run, f"judge={judge.path}", "rounds=1")) == 0
    again = len(judge.asked)
    monkeypatch.setenv("GRPO_FLOW_CACHE", first_cache)
    assert advance(run, overrides=["rounds=2"], direct=True).rounds_done == 2
    assert len(judge.asked) == again and read_status(run).usage.judge_calls >= bought


def test_a_server_that_ignores_conditions_is_refused(s3, monkeypatch):
    write = Bucket.write
    monkeypatch.setattr(Bucket, "write", lambda self, name, content, mode=None: write(self, name, content))
    with pytest.raises(UserError, match="ignores conditional writes"):
        lease.Lease(Bucket(BucketPath.parse(s3.new_folder()))).acquire((), lambda _: None)
