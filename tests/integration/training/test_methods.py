"""Every method in whole runs: its kills, audits and plug-ins."""

import math
import sys

import pyarrow.parquet as pq
import pytest
import transformers
from processes import finish, start
from runs import ids, stopping_before, table, tables, write_jsonl

from grpo_flow.flows.api import audit, export, fork, train
from grpo_flow.grpo_stages.config.recipes import RECIPES
from grpo_flow.grpo_stages.engines.models.digest import weights_digest
from grpo_flow.grpo_stages.engines.training.learner import TorchLearner
from grpo_flow.grpo_stages.rewards.functions.plugins import Plugin
from grpo_flow.storage import GrpoFlowError, UserError
from grpo_flow.storage.frames import open_run

VARIANTS = [
    *(f"algorithm.name={name}" for name in RECIPES if name != "grpo"),
    "reward_model.supervision=process",
    "lora={}",
]


def has_state_of_its_own(variant):
    return any(name in variant for name in ("ppo", "dpo", "lora", "process"))


@pytest.mark.parametrize(
    "variant",
    [each if has_state_of_its_own(each) else pytest.param(each, marks=pytest.mark.slow) for each in VARIANTS],
)
def test_a_killed_run_resumes_to_the_same_artifacts_and_recomputes(variant, small, warm_model, tmp_path):
    settings = [*small, variant, "process.max_outputs=8"]
    train("tiny", tmp_path / "whole", settings, direct=True)
    command = ("train", "tiny", "--run", tmp_path / "killed", "--direct", "--set", *settings)
    assert finish(start(*command, log=tmp_path / "log", crash=("before", "round-002/step-0002/update"))) == -9
    train("tiny", tmp_path / "killed", settings, direct=True)
    assert ids(tmp_path / "killed") == ids(tmp_path / "whole")
    result = audit(tmp_path / "killed", recompute=True)
    assert (result.broken, result.not_reproducible_here, result.notes) == ([], [], [])
    assert tables(tmp_path / "whole", "*/*/update/metrics").weights_digest.nunique() > 1

    files = sorted(tmp_path.glob("whole/*/*/sample/rollouts.parquet"))
    digests = [set(pq.read_table(file)["policy_digest"].to_pylist()) for file in files]
    updates = tables(tmp_path / "whole", "*/*/update/metrics").weights_digest.tolist()
    warm = weights_digest(transformers.AutoModelForCausalLM.from_pretrained(warm_model))
    expected = {"sft": [None] * 6, "rft": [warm] * 6, "dpo": [warm] * 6}.get(variant.partition("=")[2])
    first = 1 if variant == "lora={}" else 0  # The digest of new adapters is nowhere on record.
    assert digests[first:] == [{digest} for digest in expected or [warm, *updates[:-1]]][first:]


def test_dapo_samples_extra_groups_and_trains_on_those_with_signal(small, tmp_path, monkeypatch):
    run, step, seen, backward = tmp_path / "run", "round-001/step-0001", [], TorchLearner.backward
    (tmp_path / "fixed.py").write_text(
        "def compute_score(completions): return [1,1, 0,1, 1,0, 0,0, 0,1, 1,0]"
    )
    monkeypatch.setattr(
        TorchLearner, "backward", lambda s, batch, *a: seen.extend(batch) or backward(s, batch, *a)
    )
    settings = ["reward_model=null", f"rewards=[{{kind: function, path: {tmp_path}/fixed.py}}]", "rounds=1"]
    settings += ["steps_per_round=1", "algorithm.name=dapo", "sampling.group_size=2"]
    train("tiny", run, [*small, *settings], direct=True)

    groups, rollouts = table(run, f"{step}/advantage/groups"), table(run, f"{step}/sample/rollouts")
    assert groups.has_signal.tolist() == [False, True, True, False, True, True]
    assert groups.kept.tolist() == [False, True, True, False, True, False]  # A step takes three.
    kept = rollouts.iloc[[2, 3, 4, 5, 8, 9]]
    assert [each[:2] for each in seen] == [
        (list(a), list(b)) for a, b in zip(kept.prompt_ids, kept.completion_ids, strict=True)
    ]
    traces = map(open_run(run).trace, rollouts.rollout_id)
    updated = {each.rollout_id: each.updated for each in traces if each.updated}
    assert updated == dict.fromkeys(kept.rollout_id, f"{step}/update")


def test_dpo_learns_from_given_pairs(small, tmp_path):
    rows = [{"prompt": f"{n}+1=", "chosen": "yes", "rejected": "no"} for n in range(9)]
    data = [f"data={{train: {write_jsonl(tmp_path / 'pairs.jsonl', rows)}}}", "rewards=[{kind: length}]"]
    train("tiny", tmp_path / "run", [*small, *data, "reward_model=null", "algorithm.name=dpo"], direct=True)
    losses = tables(tmp_path / "run", "*/*/update/metrics").loss.tolist()
    assert losses[0] == pytest.approx(math.log(2)) and losses[-1] < losses[0]
    assert table(tmp_path / "run", "round-001/step-0001/sample/rollouts").completion.tolist()[:2] == [
        "yes",
        "no",
    ]


def test_a_users_advantage_and_loss_can_be_a_built_in_method(small, tmp_path):
    code = tmp_path / "mine.py"
    code.write_text(
        "def correct(rewards, outputs): return [float(output['correct']) for output in outputs]\n"
        "def likelihood(logprobs, batch): return -(batch.weights * batch.advantages * logprobs).sum()\n"
        "def wrong(*_): return 'no'\n"
    )
    own = [f"algorithm.advantage={code}:correct", f"algorithm.loss={code}:likelihood", "algorithm.kl_coef=0"]
    train("tiny", tmp_path / "built-in", [*small, "rounds=1", "algorithm.name=online_rft"], direct=True)
    with stopping_before("round-001/step-0002/sample"):
        train("tiny", tmp_path / "own", [*small, *own], direct=True)
    ours, theirs = (
        table(tmp_path / run, "round-001/step-0001/update/metrics") for run in ("own", "built-in")
    )
    assert [ours.loss[0], ours.grad_norm[0]] == pytest.approx([theirs.loss[0], theirs.grad_norm[0]], rel=1e-4)

    assert "--trust-code" in audit(tmp_path / "own", recompute=True).notes[0]
    assert audit(tmp_path / "own", recompute=True, trust_code=True).notes == []
    with pytest.raises(GrpoFlowError, match="--trust-code"):
        export(tmp_path / "own", tmp_path / "model")
    for key in ("advantage", "loss"):
        with pytest.raises(UserError, match=r"mine\.py:wrong must return"):
            fork(
                tmp_path / "own",
                "round-001/step-0001/advantage",
                tmp_path / key,
                [f"algorithm.{key}={code}:wrong"],
                direct=True,
            )


def test_a_loss_in_a_module_is_found_in_the_working_folder_and_follows_edits(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", [*sys.path])
    for value in (1, 22):
        (tmp_path / "edited_losses.py").write_text(f"def loss(): return {value}\n")
        assert Plugin.of("edited_losses:loss")() == value


def test_evaluation_samples_every_named_test_set(small, tmp_path):
    extra = write_jsonl(
        tmp_path / "long.jsonl", [{"prompt": f"1+1+1+1+{n}=", "answer": 4 + n} for n in range(3)]
    )
    train(
        "tiny",
        tmp_path / "run",
        [*small, "rounds=0", "evaluation.samples=6", f"data.test_sets={{long: {extra}}}"],
        direct=True,
    )
    rates = (
        table(tmp_path / "run", "round-000/evaluate/rates")
        .set_index(["test_set", "metric", "k"])
        .sort_index()
    )
    samples = table(tmp_path / "run", "round-000/evaluate/samples").query("test_set == 'test'")
    assert rates.loc["test", "pass"].index.tolist() == [1, 2, 4, 6]
    assert rates.value["test", "pass", 6] == samples.groupby("prompt_id").correct.any().mean()
    assert rates.value["test", "best_of", 1] == pytest.approx(samples.correct.mean())
    assert rates.prompts["long", "greedy", 1] == 3
    assert ((rates.low <= rates.value + 1e-9) & (rates.value <= rates.high + 1e-9)).all()
    assert audit(tmp_path / "run", recompute=True).sound
