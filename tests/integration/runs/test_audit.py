"""Audits, traces and frames."""

import json
import random
import re
import shutil

import pyarrow.parquet as pq
import pytest
from forgery import edit, forge
from places import ROOT
from runs import manifest, snapshot, table, tables

from grpo_flow.flows.api import audit, fork, train
from grpo_flow.storage import UserError, open_run
from grpo_flow.storage.files import hash_file

STEP = "round-001/step-0002"


def first_broken(run, **options):
    return [finding.address for finding in audit(run, **options).broken[:1]]


def test_a_copy_is_sound_and_recomputes_bit_for_bit(tiny_copy, cli):
    before = snapshot(tiny_copy)
    code, output, _ = cli("audit", tiny_copy, "--recompute", "--json")
    result = json.loads(output)
    assert (code, result["sound"], result["not_reproducible_here"], result["notes"]) == (0, True, [], [])
    assert result["recomputed"] == 12 * 5 + 4 * 2 + 3
    assert snapshot(tiny_copy) == before


def test_a_flipped_bit_or_a_deleted_file_is_found_anywhere(tiny_copy):
    generator = random.Random(0)
    files = sorted(path for path in tiny_copy.glob("round-*/**/*") if path.is_file())
    for path in generator.sample(files, 25):
        address = re.match(r"round-\d+(/step-\d+)?/\w+", path.relative_to(tiny_copy).as_posix())[0]
        content = path.read_bytes()
        place = generator.randrange(len(content))
        path.write_bytes(content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :])
        assert first_broken(tiny_copy) == [address], (path, place)
        path.unlink()
        assert first_broken(tiny_copy) == [address], path
        path.write_bytes(content)


@pytest.mark.parametrize("address", [f"{STEP}/logprobs", "round-001/evaluate", "round-003/evaluate"])
def test_a_deleted_artifact_is_found(address, tiny_copy):
    shutil.rmtree(tiny_copy / address)
    assert first_broken(tiny_copy) == [address]


def test_a_mark_does_not_excuse_the_newest_checkpoints_weights(tiny_copy):
    (tiny_copy / "round-003/checkpoint/PRUNED").touch()
    (tiny_copy / "round-003/checkpoint/optimizer.safetensors").unlink()
    assert first_broken(tiny_copy) == ["round-003/checkpoint"]


def test_an_added_file_and_an_edited_record_are_found(tiny_copy):
    (tiny_copy / "round-001/checkpoint/policy/adapter_config.json").write_text("{}")
    assert first_broken(tiny_copy) == ["round-001/checkpoint"]
    record = tiny_copy / "run.json"
    record.write_text(record.read_text().replace('"seed": 0', '"seed": 1'))
    assert first_broken(tiny_copy) == ["run.json"]


def test_an_edited_reward_with_its_hash_mended_is_found_with_what_depends_on_it(tiny_copy, cli):
    file = f"{STEP}/score/scores.parquet"
    old = hash_file(tiny_copy / file)
    edit(tiny_copy, file, "reward", lambda reward: reward + 1)
    path = tiny_copy / STEP / "score/manifest.json"
    path.write_text(path.read_text().replace(old, hash_file(tiny_copy / file)))
    code, output, _ = cli("audit", tiny_copy)
    assert code == 1
    assert f"First broken: {STEP}/score" in output
    dependents = audit(tiny_copy).dependents
    assert dependents[:2] == [f"{STEP}/advantage", f"{STEP}/update"]
    assert dependents[-1] == "round-003/evaluate"
    assert f"{STEP}/logprobs" not in dependents


@pytest.mark.parametrize(
    ("file", "column", "change"),
    [
        (f"{STEP}/sample/rollouts", "completion", lambda text: text + "!"),
        (f"{STEP}/score/scores", "reward", lambda reward: reward + 1e-3),
        (f"{STEP}/logprobs/logprobs", "reference_logprobs", lambda values: [value - 1 for value in values]),
        (f"{STEP}/advantage/advantages", "advantages", lambda values: [value + 0.01 for value in values]),
        (f"{STEP}/update/metrics", "weights_digest", lambda digest: digest[::-1]),
        ("round-001/reward_data/examples", "replayed", lambda replayed: not replayed),
        ("round-000/evaluate/metrics", "accuracy", lambda _: 0.99),
    ],
)
def test_recomputing_finds_a_forgery_that_every_hash_agrees_with(file, column, change, tiny_copy):
    edit(tiny_copy, f"{file}.parquet", column, change)
    forge(tiny_copy)
    assert audit(tiny_copy).sound
    assert first_broken(tiny_copy, recompute=True) == [file.rpartition("/")[0]]


def test_a_column_of_another_type_is_found(tiny_copy):
    file = tiny_copy / STEP / "score/scores.parquet"
    pq.write_table(pq.read_table(file).drop_columns("reward"), file)
    forge(tiny_copy)
    assert "no column reward" in audit(tiny_copy).broken[0].message


def test_a_users_function_runs_only_when_trusted(small, tmp_path):
    code, mark, run = tmp_path / "rewards.py", tmp_path / "ran", tmp_path / "run"
    code.write_text(
        f"open({str(mark)!r}, 'w').close()\n"
        "def size(completions, **_): return [len(text) or None for text in completions]\n"
        "def judge(completions, **_): return [float('#' in text) for text in completions]\n"
    )
    settings = [f"rewards=[{{kind: function, path: '{code}:size'}}]", f"judge={code}:judge", "rounds=1"]
    train("tiny", run, [*small, *settings], direct=True)
    mark.unlink()
    result = audit(run, recompute=True)
    assert result.sound
    assert not mark.exists()
    assert all("--trust-code" in note for note in result.notes) and len(result.notes) == 2

    for column in ("size", "reward"):
        edit(run, "round-001/step-0001/score/scores.parquet", column, lambda value: value + 1)
    forge(run)
    assert first_broken(run, recompute=True, trust_code=True) == ["round-001/step-0001/score"]
    assert mark.exists()


def test_a_trace_names_the_policy_the_scorer_and_the_reward_models_trained(tiny_run, cli):
    examples = table(tiny_run, "round-002/reward_data/examples")
    rollout = examples[examples.source_round == 1].rejected_rollout_id.iloc[0]
    step = rollout.partition("/sample")[0]
    trace = json.loads(cli("trace", tiny_run, rollout, "--json")[1])
    assert trace["policy_digest"] == manifest(tiny_run, trace["sampled_by"])["summary"]["weights_digest"]
    assert (trace["scored_by"], trace["updated"]) == ("round-000/reward_train", f"{step}/update")
    assert trace["trained"][:2] == [
        {"reward_model": "round-001/reward_train", "replayed": False},
        {"reward_model": "round-002/reward_train", "replayed": True},
    ]
    assert open_run(tiny_run).trace("round-002/evaluate:g0.0").sampled_by == "round-002/checkpoint"
    assert cli("trace", tiny_run, "nothing")[0] == 2


def test_frames_span_the_steps(tiny_run):
    run = open_run(tiny_run)
    rollouts, steps = run.rollouts(), run.steps()
    assert rollouts.reward.tolist() == tables(tiny_run, "*/*/score/scores").reward.tolist()
    assert rollouts.groupby(["round", "step"]).reward.mean().tolist() == pytest.approx(steps.reward.tolist())
    assert steps.global_step.tolist() == list(range(1, 13))
    assert rollouts.prompt.str.endswith("=").all()
    assert run.rounds().heldout_accuracy.tolist() == run.table("evaluate/metrics").accuracy.tolist()
    assert list(run.table("reward_train/losses"))[:2] == ["round", "step"]
    with pytest.raises(UserError, match="score/scores"):
        run.table("scores")


def test_the_docs_duckdb_query_gives_what_pandas_does(tiny_run):
    duckdb = pytest.importorskip("duckdb")
    page = (ROOT / "docs/guides/auditing.md").read_text()
    query = re.search(r"```sql\n(.*?)```", page, re.DOTALL)[1].replace("runs/tiny", str(tiny_run))
    expected = open_run(tiny_run).steps()
    assert duckdb.sql(query).df().reward.tolist() == pytest.approx(expected.reward.tolist())


def test_a_forks_audit_names_the_parent_whose_file_is_broken(tiny_copy, tmp_path, cli):
    fork(tiny_copy, "round-003/evaluate", child := tmp_path / "child", direct=True)
    (tiny_copy / "round-001/step-0001/score/scores.parquet").write_text("lost")
    code, output, _ = cli("audit", child)
    assert (code, "its own files are intact" in output) == (1, True)
    assert f"round-001/step-0001/score of the parent run {tiny_copy}: " in output
    (child / "round-003/evaluate/rates.parquet").write_text("lost")
    assert [each.parent for each in audit(child).broken] == [str(tiny_copy), None]
    assert f"{child} is broken" in cli("audit", child)[1]
