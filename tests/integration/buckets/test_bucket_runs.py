"""Runs, data and exports in a bucket, used from machines that share no disk."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
from runs import ids, stopping_before, write_jsonl

from grpo_flow.flows.api import advance, audit, evaluate, export, fork, prune, report, rerun, train
from grpo_flow.grpo_stages.data.readers.tasks import generate
from grpo_flow.storage import GrpoFlowError, RunFolder, UserError, open_run, read_status
from grpo_flow.storage.buckets import client, uploads
from grpo_flow.storage.buckets.lease import Lease
from grpo_flow.storage.buckets.mirror import BucketMirror


def weights_in(cache):
    return sorted(str(path).partition("/round-")[2] for path in cache.rglob("*.safetensors"))


def test_machines_with_empty_disks_share_one_run(s3, new_machine, small, unbroken, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run, s3.relay.requests[:] = f"{s3.new_folder()}/実験 1", []
    with stopping_before("round-002/step-0002/update"):
        train("tiny", run, small, direct=True)
    puts = [line for line in s3.relay.requests if line.startswith("PUT") and "/round-001/checkpoint/" in line]
    assert len(puts) > 3 and puts[-1].endswith("manifest.json")

    cache = new_machine()
    status = read_status(run)
    assert (status.run, status.state, status.steps_done) == (run, "interrupted", 4)
    assert not list(cache.rglob("*.parquet"))
    report(run, f"{run}.html")
    assert len(open_run(run).rollouts()) == 5 * 12 and weights_in(cache) == []

    cache = new_machine()
    assert advance(run, direct=True).weights_digest == read_status(unbroken).weights_digest
    assert not [name for name in weights_in(cache) if name.startswith("000/reward_train")]
    assert ids(s3.copy(run, tmp_path / "synced")) == ids(unbroken)
    assert audit(tmp_path / "synced").sound

    new_machine()
    assert audit(run, recompute=True).sound
    new_machine()
    forked = fork(run, "round-001", other := s3.new_folder(), direct=True)
    assert forked.weights_digest == read_status(unbroken).weights_digest
    assert not [name for name in s3.objects(other) if name.startswith("round-001")]

    freed = prune(run, reward_models=True)
    assert freed.pruned == ["round-001/checkpoint"] and len(freed.reward_models) == 2
    assert not [name for name in s3.objects(run) if name.startswith("round-001") and "safetensors" in name]
    new_machine()
    assert audit(run).sound and audit(other).sound
    export(other, model := s3.new_folder())
    assert {"config.json", "model.safetensors", "README.md"} <= s3.objects(model).keys()
    with pytest.raises(UserError, match="already exists"):
        export(other, model)
    assert evaluate(other, model).difference.value == 0
    assert not list(tmp_path.glob("s3*"))


def test_an_audit_checks_the_bucket_and_not_the_cache(s3, unbroken):
    fork(unbroken, "last", run := s3.new_folder(), direct=True)
    advance(run, 1, direct=True)
    assert audit(run).sound
    s3.put(f"{run}/round-003/step-0001/score/scores.parquet", b"other bytes")
    s3.put(f"{run}/round-003/checkpoint/policy/added.safetensors", b"")
    assert [(each.address, each.message) for each in audit(run).broken] == [
        ("round-003/step-0001/score", "scores.parquet has changed since it was committed"),
        ("round-003/checkpoint", "policy/added.safetensors is not in the manifest"),
    ]


def test_a_fork_of_a_local_run_takes_its_parent_into_the_bucket(
    s3, new_machine, tiny_copy, tiny_run, tmp_path
):
    fork(tiny_copy, "round-002", run := s3.new_folder(), ["rounds=0"], direct=True)
    tiny_copy.rename(tmp_path / "gone")
    new_machine()
    assert advance(run, 1, direct=True).weights_digest == read_status(tiny_run).weights_digest
    assert audit(run).sound


def test_what_one_cache_lacks_changes_no_answer(s3, new_machine, unbroken, tmp_path):
    fork(unbroken, "last", run := s3.new_folder(), direct=True)
    advance(run, 1, direct=True)
    fork(run, "last", local := tmp_path / "local", direct=True)
    evaluate(run, into=(kept := s3.new_folder()))
    again = [run, "round-003/step-0001/score", s3.new_folder(), ["rewards.0.weight=2"]]
    first = rerun(*again, direct=True)
    shutil.rmtree(next(Path(os.environ["GRPO_FLOW_CACHE"]).rglob("round-003/checkpoint/policy")))
    cache = new_machine()
    assert not RunFolder(f"{run}/round-009/checkpoint/policy").exists() and not cache.exists()
    assert rerun(*again, direct=True) == first and first.rerun.startswith("s3://") and not first.identical
    assert audit(local).sound
    with pytest.raises(UserError, match="holds another"):
        evaluate(run, at="round-001", into=kept)


def test_the_bucket_keeps_a_checkpoint_and_a_stalled_writers_files(s3, small, monkeypatch):
    """The uploads are so slow that the checkpoint of step 4 is deleted before its turn comes."""
    send, run = uploads.Uploads.send, s3.new_folder()

    def slow_send(self, path):
        if "step-0002/checkpoint" in str(path):
            send(self, path)
            self.wait()
        elif "checkpoint" not in str(path):
            send(self, path)

    with monkeypatch.context() as patch, stopping_before("round-001/step-0005/sample"):
        patch.setattr(uploads.Uploads, "send", slow_send)
        train("tiny", run, [*small, "steps_per_round=6"], direct=True)
    assert "round-001/step-0002/checkpoint/manifest.json" in s3.objects(run)
    s3.put(stalled := f"{run}/round-001/step-0005/sample/rollouts.parquet", b"its manifest is on its way")
    prune(run, dry_run=True)
    assert stalled.removeprefix(f"{run}/") in s3.objects(run)
    advance(run, 1, direct=True)
    assert audit(run).sound and not [
        name for name in s3.objects(run) if re.match(r".*step.*/checkpoint", name)
    ]


def test_a_folder_of_prompts_in_a_bucket_grows(s3, new_machine, small, tmp_path):
    rows, folder, run = list(generate("sums", "train", 60)), s3.new_folder(), s3.new_folder()

    def add(name, part):
        s3.put(f"{folder}/{name}", write_jsonl(tmp_path / "part", part).read_bytes())

    add("part-1.jsonl", rows[:40])
    train("tiny", run, [*small, "rounds=1", f"data={{train: '{folder}/*.jsonl'}}"], direct=True)
    add("part-2.jsonl", rows[40:])
    new_machine()
    advance(run, 1, direct=True, new_prompts=True)
    sampled = open_run(run).rollouts().query("round == 2")
    assert set(sampled.prompt) <= {row["prompt"] for row in rows[40:]}
    assert evaluate(run, data=f"{folder}/part-2.jsonl").prompts == 20


def test_large_files_and_long_journals_go_in_parts(s3, new_machine, small, tmp_path, monkeypatch):
    from judges import CountingJudge

    content = os.urandom(client.PART_BYTES + 2**20)
    (tmp_path / "large").write_bytes(content)
    bucket = client.Bucket(client.BucketPath.parse(folder := s3.new_folder()))
    with pytest.raises(GrpoFlowError):
        bucket.upload("refused", tmp_path / "large", lambda: (_ for _ in ()).throw(GrpoFlowError("lost")))
    bucket.upload("large", tmp_path / "large", lambda: bucket.read("lease.json"))
    assert list(s3.objects(folder)) == ["large"] and bucket.read("large")[0] == content

    monkeypatch.setattr(BucketMirror, "journal_bytes", 1000)
    judge = CountingJudge(tmp_path / "judge")
    model = ["model.name=scratch:384x3", "reward_model=null", "rewards=[{kind: math_answer}]", "rounds=1"]
    train("tiny", run := s3.new_folder(), [*small, *model, f"judge={judge.path}"], direct=True)
    assert "-" in s3.objects(run)["round-001/checkpoint/optimizer.safetensors"], "an ETag of several parts"
    new_machine()
    assert len([name for name in s3.objects(run) if name.startswith("verdicts")]) > 3
    assert read_status(run).usage.judge_calls == len(judge.asked) and audit(run).sound


def test_work_that_an_outage_kept_back_is_uploaded_by_the_next_command(
    s3, new_machine, small, unbroken, tmp_path, monkeypatch
):
    def send_and_cut(self, path):
        send(self, path)
        s3.relay.is_down |= "round-002" in str(path)

    monkeypatch.setattr(uploads, "OUTAGE_SECONDS", 0)
    send, run = uploads.Uploads.send, s3.new_folder()
    with monkeypatch.context() as patch, pytest.raises(GrpoFlowError, match="is kept in"):
        patch.setattr(uploads.Uploads, "send", send_and_cut)
        train("tiny", run, small, direct=True)
    s3.relay.is_down = False
    assert not [name for name in s3.objects(run) if name.startswith("round-002/evaluate")]
    finished_at = open_run(run).steps().seconds.tolist()
    acquire = Lease.acquire  # A reader comes just as the lease changes hands.
    monkeypatch.setattr(Lease, "acquire", lambda *arguments: (acquire(*arguments), read_status(run)))
    advance(run, direct=True)
    new_machine()
    assert open_run(run).steps().seconds.tolist() == finished_at, "nothing was done again"
    assert ids(s3.copy(run, tmp_path / "synced")) == ids(unbroken) and read_status(run).state == "finished"


def test_mistakes_get_one_message_and_write_nothing(s3, unbroken, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    s3.put(f"{(taken := s3.new_folder())}/notes.txt", b"mine")
    for arguments, words in [
        (["export", unbroken, "ftp://host/model"], "ftp:// is not supported"),
        (["train", "tiny", "--run", "hdfs://host/run"], "hdfs:// is not supported"),
        (["check", "tiny", "--set", "data.train=https://host/a.jsonl"], "https:// is not supported"),
        (["report", unbroken, "--out", "oss://a/b.html"], "oss:// is not supported"),
        (["status", "s3://user:secret@runs/a"], "malformed"),
        (["export", unbroken, "s3://absent/model"], "no bucket absent"),
        (["train", "tiny", "--run", "s3://absent/run"], "no bucket absent"),
        (["train", "tiny", "--run", taken], "holds other files"),
        (["status", s3.new_folder()], "is not a run folder"),
        (["check", "tiny", "--set", f"data.train={taken}/a.jsonl"], "nothing at"),
    ]:
        code, _, error = cli(*arguments)
        assert (code, words in error, "secret" in error) == (2, True, False), error
    assert {path.name for path in tmp_path.iterdir()} <= {"cache-0"}
    assert list(s3.objects(taken)) == ["notes.txt"]
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    assert "no keys" in cli("status", taken)[2]


def test_the_keys_are_never_stored(s3, unbroken, tmp_path):
    fork(unbroken, "last", run := s3.new_folder(), direct=True)
    files = [path for path in s3.copy(run, tmp_path / "synced").rglob("*") if path.is_file()]
    assert files and not [path for path in files if b"test-secret" in path.read_bytes()]
    assert json.loads((tmp_path / "synced/lease.json").read_text())["expires_at"] == 0
