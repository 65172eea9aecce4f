"""No stop throws finished work away, also where arithmetic does not repeat, as on a GPU."""

import os
import re
import shutil
import signal
from collections import Counter

import pytest
from forgery import edit, forge
from noise import noisy_gradients
from processes import finish, start, wait_for
from runs import ids, manifest, manifests, snapshot, train_until

from grpo_flow.flows.api import advance, audit, export, fork, prune, train
from grpo_flow.grpo_stages.engines.sampling.torch_sampler import TorchSampler
from grpo_flow.grpo_stages.engines.training.learner import TorchLearner
from grpo_flow.storage import GrpoFlowError, UserError, read_status
from grpo_flow.storage.run_folder import RunFolder

COUNTING = """
def compute_score(completions, trainer_state, log, **_):
    with open(log, "a") as file:
        print(trainer_state.global_step + 1, file=file)
    return [len(text) / 100 for text in completions]
"""


@pytest.fixture(scope="module")
def plain(small):
    return [*small, "checkpoint.every_steps=0"]


@pytest.fixture(scope="module")
def finished(plain, tmp_path_factory):
    run = tmp_path_factory.mktemp("finished") / "run"
    train("tiny", run, plain, direct=True)
    return run


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


def slow(value):
    return pytest.param(value, marks=pytest.mark.slow)


def events(run, kind):
    return [event.details for event in RunFolder(run).record().events if event.kind == kind]


def checkpoints(run):
    return sorted(address for address in ids(run) if address.endswith("checkpoint"))


def work(run):
    """What was paid for. A checkpoint in mid-round comes and goes."""
    return {address: each for address, each in manifests(run).items() if not address.endswith("checkpoint")}


def damage(path):
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("ending", [signal.SIGTERM, slow(signal.SIGKILL)])
def test_four_stops_ten_steps_apart_sample_and_score_no_finished_step_twice(ending, small, run, tmp_path):
    (tmp_path / "counting.py").write_text(COUNTING)
    calls, log = tmp_path / "calls", tmp_path / "log"
    counted = f"{{kind: function, path: {tmp_path}/counting.py, kwargs: {{log: {calls}}}}}"
    settings = [*small, "rounds=1", "steps_per_round=50", "checkpoint.every_steps=25", "reward_model=null"]
    settings += [f"rewards=[{{kind: math_answer}}, {counted}]", "evaluation.max_prompts=0"]
    for stop in (10, 20, 30, 40, None):
        before = work(run)
        sampled, scored = (
            sum(address.endswith(stage) for address in before) for stage in ("sample", "score")
        )
        calls.write_text("")
        process = start(
            "train", "tiny", "--run", run, "--direct", "--set", *settings, log=log, noise=stop or 0
        )
        if stop:
            wait_for((run / f"round-001/step-{stop:04d}/update").exists, process)
            os.kill(process.pid, ending)
        assert finish(process) == (0 if not stop else 130 if ending == signal.SIGTERM else -ending), (
            log.read_text()
        )
        now = work(run)
        assert before.items() <= now.items()
        steps = Counter(map(int, calls.read_text().split()))
        assert min(steps) == scored + 1 and set(steps.values()) == {1}
        committed = sum(address.endswith("sample") for address in now) - sampled
        assert len(re.findall("(?m)^sampled", log.read_text())) - committed in ((0, 1) if stop else (0,))
    assert read_status(run).steps_done == 50
    assert not (run / "superseded").exists()
    assert ending == signal.SIGTERM or len(events(run, "inexact_replay")) == 4
    with noisy_gradients():
        assert audit(run, recompute=True).sound


@pytest.mark.parametrize(
    "stop", ["round-002/step-0003/update", *map(slow, ["round-002/step-0003/sample", "round-002/checkpoint"])]
)
def test_updates_that_repeat_only_up_to_rounding_are_kept(stop, plain, run, tmp_path, caplog):
    with noisy_gradients():
        train_until(stop, run, plain)
        before = manifests(run)
        assert export(run, tmp_path / "model") == max(
            address for address in before if address.endswith("update")
        )
        assert train("tiny", run, plain, direct=True).state == "finished"
        assert "only up to rounding" in caplog.text
        assert before.items() <= manifests(run).items()
        (event,) = events(run, "inexact_replay")
        assert (event["first"], event["at"]) == ("round-002/step-0001/update", stop)
        assert advance(run, 1, direct=True).steps_done == 9
        result = audit(run, recompute=True)
    assert result.sound and result.not_reproducible_here
    assert "round-002/checkpoint" in prune(run, dry_run=True).kept_inexact


def test_rollouts_of_rebuilt_weights_outlive_a_second_stop_and_an_edit_is_still_found(plain, run):
    with noisy_gradients():
        train_until("round-001/step-0002/sample", run, plain)
        train_until("round-001/step-0002/update", run, plain)
        before = manifests(run)
        train("tiny", run, plain, direct=True)
        assert before.items() <= manifests(run).items()
        edit(run, "round-002/step-0002/update/metrics.parquet", "grad_norm", lambda norm: 2 * norm + 0.1)
        forge(run)
        assert audit(run, recompute=True).broken[0].address == "round-002/step-0002/update"


def test_updates_that_really_diverge_are_set_aside_and_done_again(plain, run, tmp_path, monkeypatch, caplog):
    train_until("round-002/step-0003/update", run, plain)
    before, step = manifests(run), TorchLearner.step
    monkeypatch.setattr(TorchLearner, "step", lambda self, settings, rate: step(self, settings, 3 * rate))
    with pytest.raises(GrpoFlowError, match=r"beyond rounding.*Export a round's end"):
        export(run, tmp_path / "out")
    with pytest.raises(UserError, match=r"Fork at that address.*beyond rounding"):
        fork(run, "round-002/step-0003/update", tmp_path / "fork", direct=True)

    assert train("tiny", run, plain, direct=True).state == "finished"
    assert "beyond rounding" in caplog.text
    kept, now = manifests(run / "superseded/attempt-001"), manifests(run)
    assert all(content == kept.get(address, now[address]) for address, content in before.items())
    assert audit(run).sound


def test_an_edit_of_the_users_loss_is_never_taken_for_rounding(plain, run, tmp_path):
    code, file = (
        "def loss(logprobs, batch): return {}(batch.weights * batch.advantages * logprobs).sum()",
        tmp_path / "own.py",
    )
    settings = [*plain, f"algorithm.loss={file}:loss", "optimizer.learning_rate=1e-6"]
    file.write_text(code.format("-"))
    train_until("round-001/step-0002/sample", run, settings)
    log = tmp_path / "log"
    file.write_text(code.format("+ "))
    assert finish(start("train", "tiny", "--run", run, "--direct", "--set", *settings, log=log)) == 0
    assert "own.py:loss has changed since round-001/step-0001/update" in log.read_text()
    assert events(run, "superseded") and not events(run, "inexact_replay")


def on_call(monkeypatch, kind, name, number, action, *, after=False):
    """Does something just before, or after, the call of a method that has this number."""
    original, calls = getattr(kind, name), []

    def counted(*arguments):
        calls.append(None)
        if len(calls) == number and not after:
            action()
        result = original(*arguments)
        if len(calls) == number and after:
            action()
        return result

    monkeypatch.setattr(kind, name, counted)


def terminate():
    signal.raise_signal(signal.SIGTERM)


def fail():
    raise GrpoFlowError("It broke.")


@pytest.mark.parametrize(
    ("kind", "name", "number", "action", "code"),
    [
        (TorchLearner, "backward", 3, terminate, 130),
        (TorchLearner, "backward", 3, fail, 1),
        (TorchSampler, "sample", 6, terminate, 130),  # After the three of round 0.
    ],
)
def test_sigterm_and_a_failure_leave_a_checkpoint(
    kind, name, number, action, code, plain, finished, run, cli
):
    command = ["train", "tiny", "--run", run, "--direct", "--set", *plain]
    with pytest.MonkeyPatch.context() as patch:
        on_call(patch, kind, name, number, action, after=True)
        assert cli(*command)[0] == code
    assert checkpoints(run) == ["round-001/step-0002/checkpoint"]
    assert audit(run).sound
    code, _, error = cli(*command)
    assert code == 0 and "stored update" not in error
    assert ids(run) == ids(finished)


def test_weights_that_are_ahead_of_the_last_commit_are_never_saved(plain, finished, run, cli):
    command = ["train", "tiny", "--run", run, "--direct", "--set", *plain]
    with pytest.MonkeyPatch.context() as patch:
        on_call(patch, TorchLearner, "step", 3, terminate, after=True)
        assert cli(*command)[0] == 130
    assert checkpoints(run) == []
    assert cli(*command)[0] == 0
    assert ids(run) == ids(finished)


def test_a_checkpoint_that_cannot_be_saved_does_not_hide_the_failure(plain, run, cli, monkeypatch):
    on_call(monkeypatch, TorchLearner, "backward", 2, fail)
    monkeypatch.setattr(TorchLearner, "save_optimizer", lambda *_: 1 / 0)
    code, _, error = cli("train", "tiny", "--run", run, "--direct", "--set", *plain)
    assert (code, read_status(run).error) == (1, "It broke.")
    assert "No checkpoint was saved" in error


@pytest.mark.parametrize(
    ("file", "harm"), [("optimizer.safetensors", damage), ("policy/model.safetensors", os.remove)]
)
def test_a_damaged_checkpoint_is_rebuilt_bit_for_bit(file, harm, plain, finished, run):
    train("tiny", run, [*plain, "rounds=1"], direct=True)
    harm(run / "round-001/checkpoint" / file)
    assert not audit(run).sound
    assert advance(run, direct=True).rounds_done == 1
    assert audit(run).sound
    advance(run, 1, direct=True)
    assert events(run, "checkpoint_rebuilt") == [{"checkpoint": "round-001/checkpoint", "exact": True}]
    assert ids(run) == ids(finished)
    assert audit(run).sound


def test_so_are_one_in_mid_round_and_the_reference(small, finished, run):
    train_until("round-002/step-0003/logprobs", run, small)
    for address in ("round-001/checkpoint", "round-002/step-0002/checkpoint"):
        damage(run / address / "policy/model.safetensors")
    train("tiny", run, small, direct=True)
    assert ids(run) == ids(finished)
    assert audit(run).sound


@pytest.mark.parametrize("file", [slow("optimizer.safetensors"), "policy/model.safetensors"])
def test_one_that_comes_back_only_up_to_rounding_gets_a_stand_in(file, small, run, caplog):
    with noisy_gradients():
        train("tiny", run, [*small, "rounds=1"], direct=True)
        damage(run / "round-001/checkpoint" / file)
        before = snapshot(run / "round-001/checkpoint")
        advance(run, direct=True)
        shutil.rmtree(run / "round-001/step-0003/checkpoint")
        assert audit(run).broken[0].message == f"{file} is missing"
        train_until("round-002/step-0003/sample", run, small)
        assert before.items() - snapshot(run).items() == {
            (path := run / "round-001/checkpoint" / file, before[path])
        }
        assert checkpoints(run) == [
            "round-001/checkpoint",
            "round-001/step-0003/checkpoint",
            "round-002/step-0002/checkpoint",
        ]
        assert audit(run).sound
        caplog.clear()
        assert train("tiny", run, small, direct=True).state == "finished"
        assert "stored update" not in caplog.text and "is missing" not in caplog.text
        assert manifest(run, "round-002/step-0001/update")["summary"]["kl"] < 1e-8
        assert audit(run, recompute=True).sound


def test_a_checkpoints_table_and_a_manifest_in_mid_round_need_no_copy(small, run):
    with noisy_gradients():
        train_until("round-002/step-0003/sample", run, small)
        damage(run / "round-001/checkpoint/checkpoint.parquet")
        (run / "round-002/step-0002/checkpoint/manifest.json").write_text("")
        assert [each.address for each in audit(run).broken] == [
            "round-001/checkpoint",
            "round-002/step-0002/checkpoint",
        ]
        assert read_status(run).steps_done == 5
        assert train("tiny", run, small, direct=True).state == "finished"
    assert checkpoints(run) == ["round-001/checkpoint", "round-002/checkpoint"]
    assert audit(run).sound


def test_readers_rebuild_a_damaged_checkpoint_and_change_nothing(finished, run, tmp_path):
    shutil.copytree(finished, run)
    weights = "round-001/checkpoint/policy/model.safetensors"
    damage(run / weights)
    before = snapshot(run)
    export(run, tmp_path / "model", "round-001/checkpoint")
    assert (tmp_path / "model/model.safetensors").read_bytes() == (finished / weights).read_bytes()
    forked = fork(run, "round-002/step-0001/sample", tmp_path / "fork", direct=True)
    assert forked.weights_digest == read_status(finished).weights_digest
    assert snapshot(run) == before


def test_damage_that_nothing_can_rebuild_is_refused(finished, run):
    shutil.copytree(finished, run)
    damage(run / "round-002/checkpoint/optimizer.safetensors")
    damage(run / "round-002/step-0002/advantage/advantages.parquet")
    before = manifests(run)
    with pytest.raises(GrpoFlowError, match=r"advantages\.parquet is missing, or has changed"):
        advance(run, 1, direct=True)
    assert manifests(run) == before
