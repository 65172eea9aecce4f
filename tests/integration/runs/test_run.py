"""What a finished run stores, recomputed from its own files."""

import hashlib
import json
from datetime import datetime

import numpy as np
import oracle
import pandas as pd
import pytest
import torch
from models import assert_same_gradient, gradient
from runs import manifest, manifests, table, tables
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from grpo_flow.flows.api import train
from grpo_flow.grpo_stages.config import load_config
from grpo_flow.grpo_stages.engines.models.digest import weights_digest
from grpo_flow.grpo_stages.execution.policies import PolicyCache

STEP_TABLES = ["sample/rollouts", "score/scores", "logprobs/logprobs", "advantage/advantages"]


def step_rows(run, step):
    return pd.concat([table(run, f"{step}/{name}").set_index("rollout_id") for name in STEP_TABLES], axis=1)


def test_manifests_describe_their_files_and_inputs(tiny_run):
    found = manifests(tiny_run)
    assert len(found) == 6 + 3 * (4 * 5 + 5)
    for address, content in found.items():
        assert content["format_version"] == 1
        assert address.endswith(content["stage"])
        assert datetime.fromisoformat(content["started_at"]) <= datetime.fromisoformat(content["finished_at"])
        assert all(found[link["address"]]["id"] == link["id"] for link in content["inputs"].values())
        for name, record in content["files"].items():
            path = tiny_run / address / name
            assert path.suffix in (".parquet", ".safetensors", ".json", ".jinja")
            assert hashlib.sha256(path.read_bytes()).hexdigest() == record["sha256"]
            assert record["rows"] == (len(pd.read_parquet(path)) if path.suffix == ".parquet" else None)
    assert len({content["seed"] for content in found.values()}) == len(found)


def test_tiny_gives_every_stage_real_work(tiny_run):
    groups = tables(tiny_run, "*/*/advantage/groups")
    assert groups.accuracy.between(0, 1, inclusive="neither").mean() > 0.4
    assert tables(tiny_run, "*/reward_train/metrics").trained.all()
    assert tables(tiny_run, "*/*/update/metrics").weights_digest.nunique() == 12


def test_every_step_samples_from_the_policy_of_the_step_before(tiny_run):
    updates = tables(tiny_run, "*/*/update/metrics")
    before = [manifest(tiny_run, "round-000/sft")["summary"]["weights_digest"], *updates.weights_digest[:-1]]
    assert list(tables(tiny_run, "*/*/sample/rollouts").policy_digest.unique()) == before
    assert updates.logprob_gap_max.max() < 1e-3


def test_rewards_advantages_and_loss_follow_from_the_tables(tiny_run):
    step = "round-002/step-0003"
    rows = step_rows(tiny_run, step)
    assert np.allclose(rows.reward, rows.math_answer + 0.25 * rows.reward_model)
    groups = []
    for _, group in rows.groupby("group_id", sort=False):
        groups.append([])
        for row, advantage in zip(group.itertuples(), oracle.advantages(list(group.reward)), strict=True):
            assert list(row.advantages) == pytest.approx([advantage] * len(row.completion_ids))
            tokens = zip(row.sampler_logprobs.tolist(), row.reference_logprobs.tolist(), strict=True)
            groups[-1].append([(own, own, reference, own, advantage) for own, reference in tokens])
    (metrics,) = table(tiny_run, f"{step}/update/metrics").itertuples()
    assert metrics.loss == pytest.approx(oracle.grpo(groups, 0.2, 0.04)[0], abs=1e-5)
    assert metrics.kl == pytest.approx(oracle.grpo(groups, 0.2, 1.0)[0], abs=1e-4)


def test_signal_that_the_verifier_does_not_back_is_marked(tiny_run):
    rows = tables(tiny_run, "*/*/sample/rollouts").merge(tables(tiny_run, "*/*/score/scores"))
    distinct = rows.groupby("group_id", sort=False)[["correct", "reward"]].nunique()
    expected = (distinct.correct == 1) & (distinct.reward > 1)
    assert expected.any()
    assert list(tables(tiny_run, "*/*/advantage/groups").unverified_signal) == list(expected)


def test_the_reference_is_the_checkpoint_of_the_round_before(tiny_run):
    reference = AutoModelForCausalLM.from_pretrained(tiny_run / "round-001/checkpoint/policy")
    for row in step_rows(tiny_run, "round-002/step-0004")[:5].itertuples():
        expected = oracle.token_logprobs(reference, row.prompt_ids.tolist(), row.completion_ids.tolist())
        assert list(row.reference_logprobs) == pytest.approx(expected.tolist(), abs=1e-4)
    kl = tables(tiny_run, "*/*/update/metrics").kl.to_numpy().reshape(3, 4)
    assert (kl[:, 0] < 1e-8).all()
    assert (kl[:, 1:] > 1e-6).all()


def test_a_round_is_scored_by_the_reward_model_of_the_round_before(tiny_run):
    folder = tiny_run / "round-002/reward_train/reward_model"
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    rows = step_rows(tiny_run, "round-003/step-0001").merge(
        table(tiny_run, "round-000/prompts/train"), on="prompt_id"
    )
    for row in rows[::13].itertuples():
        logit = model(**tokenizer(f"{row.prompt}\n\n{row.completion}", return_tensors="pt")).logits
        assert row.reward_model == pytest.approx(logit.sigmoid().item(), abs=1e-5)


@pytest.mark.parametrize("round", [1, 2, 3])
def test_a_tenth_of_the_reward_data_is_replayed_evenly_from_earlier_rounds(tiny_run, round):
    mix = table(tiny_run, f"round-00{round}/reward_data/examples")
    fresh, replayed = mix[~mix.replayed], mix[mix.replayed]
    assert abs(len(replayed) - 0.1 * len(mix)) <= 0.5
    counts = replayed.source_round.value_counts()
    assert sorted(counts.index) == list(range(round))
    assert counts.max() - counts.min() <= 1
    everything = tables(tiny_run, "*/reward_data/examples").query("not replayed").drop(columns="replayed")
    assert len(replayed.merge(everything)) == len(replayed)
    assert mix.example_id.is_unique

    own = tables(tiny_run, f"round-00{round}/*/sample/rollouts").merge(tables(tiny_run, "*/*/score/scores"))
    right, wrong = (own.set_index("rollout_id").loc[fresh[c]] for c in ("rollout_id", "rejected_rollout_id"))
    assert right.correct.all()
    assert not wrong.correct.any()
    assert list(right.group_id) == list(wrong.group_id)


def test_the_reward_model_is_measured_on_the_current_policy_and_unseen_prompts(tiny_run):
    heldout = table(tiny_run, "round-002/reward_data/heldout")
    assert not set(heldout.prompt_id) & set(tables(tiny_run, "*/reward_data/examples").prompt_id)
    assert set(heldout.policy_digest) == {
        manifest(tiny_run, "round-002/checkpoint")["summary"]["weights_digest"]
    }
    scores, metrics = (
        table(tiny_run, f"round-002/reward_train/{name}") for name in ("heldout_scores", "metrics")
    )
    assert not np.allclose(scores.score_before, scores.score_after)
    for when in ("before", "after"):
        expected = oracle.auc(list(zip(scores[f"score_{when}"], heldout.correct, strict=True)))
        assert metrics[f"auc_{when}"][0] == pytest.approx(expected)


def test_evaluation_is_the_accuracy_on_unseen_sums(tiny_run):
    rows = table(tiny_run, "round-003/evaluate/rollouts").merge(
        table(tiny_run, "round-000/prompts/test"), on="prompt_id"
    )
    assert len(rows) == 128
    assert not set(rows.prompt_id) & set(table(tiny_run, "round-000/prompts/train").prompt_id)
    right = [
        row.completion.endswith(f"#### {sum(map(int, row.prompt[:-1].split('+')))}")
        for row in rows.itertuples()
    ]
    assert table(tiny_run, "round-003/evaluate/metrics").accuracy[0] == pytest.approx(
        np.mean(right), abs=0.02
    )


def test_several_updates_per_batch_clip_against_the_first_ones_policy(small, tmp_path):
    overrides = ["algorithm.updates_per_batch=4", "optimizer.learning_rate=2e-3", "sampling.temperature=0.6"]
    train("tiny", tmp_path, [*small, *overrides, "rounds=1", "prompts_per_step=8"], direct=True)
    metrics = table(tmp_path, "round-001/step-0001/update/metrics")
    assert list(metrics["update"]) == [1, 2, 3, 4]
    assert metrics.clip_fraction[0] == 0 < metrics.clip_fraction[3]
    assert metrics.logprob_gap_max.max() < 1e-3  # So the first ratio is 1, at this temperature too.
    assert metrics.kl[0] < 1e-8 < metrics.kl[1]


def test_status_reports_the_run(tiny_run, cli):
    code, output, _ = cli("status", tiny_run, "--json")
    status = json.loads(output)
    assert (code, status["state"], status["rounds_done"], status["steps_done"]) == (0, "finished", 3, 12)
    assert status["weights_digest"] == table(tiny_run, "round-003/step-0004/update/metrics").weights_digest[0]
    assert f"{table(tiny_run, 'round-003/evaluate/metrics').accuracy[0]:.1%}" in cli("status", tiny_run)[1]


@pytest.mark.parametrize(
    ("at", "policy"),
    [
        (None, "round-003/step-0004/update"),
        ("round-002/step-0003/update", "round-002/step-0003/update"),
        ("round-002/step-0001/score", "round-001/step-0004/update"),
        ("round-001/evaluate", "round-001/step-0004/update"),
        ("round-000/evaluate", "round-000/sft"),
    ],
)
def test_export_gives_the_weights_after_a_stage(tiny_run, tmp_path, cli, at, policy):
    assert cli("export", tiny_run, tmp_path / "out", *(["--at", at] if at else []))[0] == 0
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert weights_digest(model) == manifest(tiny_run, policy)["summary"]["weights_digest"]
    assert model.lm_head.weight is model.model.embed_tokens.weight
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    output = model.generate(torch.tensor([tokenizer("1+2+3+4=").input_ids]), max_new_tokens=30)
    assert "####" in tokenizer.decode(output[0])


def test_mistakes_exit_2_with_one_message(tiny_run, tmp_path, cli):
    (tmp_path / "notes.txt").write_text("mine")
    for arguments, words in [
        (["status", tmp_path], "not a run folder"),
        (["advance", tmp_path / "none", "--rounds", 1], "not a run folder"),
        (["advance", tiny_run, "--rounds", -1], "1 or more"),
        (["export", tiny_run, tmp_path], "already exists"),
        (["export", tiny_run, tmp_path / "out", "--at", "../x"], "not an address"),
        (["export", tiny_run, tmp_path / "out", "--at", "round-009/evaluate"], "no committed round-009"),
        (["train", "tiny", "--run", tmp_path], "holds other files"),
        (["train", "tiny", "--run", tmp_path / "notes.txt"], "Cannot write a run"),
        (["train", "[bold]tinny"], "'[bold]tinny'"),
    ]:
        code, output, error = cli(*arguments)
        assert (code, output) == (2, "")
        assert words in error
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_without_a_kl_term_no_reference_runs_and_skipping_outputs_keeps_the_gradient(
    small, tmp_path, monkeypatch
):
    from grpo_flow.grpo_stages.engines.training.learner import TorchLearner

    sizes, gradients, backward = [], [], TorchLearner.backward

    def spy(self, episodes, *rest):
        logprobs = backward(self, episodes, *rest)
        sizes.append(len(episodes))
        gradients.append(gradient(self._model.module))
        return logprobs

    monkeypatch.setattr(TorchLearner, "backward", spy)
    one_step = [*small, "rounds=1", "steps_per_round=1", "prompts_per_step=12", "sampling.group_size=2"]
    one_step += ["reward_model=null", "rewards=[{kind: math_answer}]"]
    train(
        "tiny", tmp_path / "whole", one_step, direct=True
    )  # At the first step, the KL term has no gradient.
    monkeypatch.setattr(PolicyCache, "reference", lambda *_: pytest.fail("ran the reference"))
    train("tiny", tmp_path / "lean", [*one_step, "algorithm.kl_coef=0"], direct=True)
    assert sizes[1] < sizes[0] == 24
    assert_same_gradient(*gradients)
    assert table(tmp_path / "lean", "round-001/step-0001/update/metrics").kl.isna().all()


def test_deepseekmath_runs_with_the_papers_settings(warm_model, tmp_path):
    """Only the models, the data, the hardware and the run's length are cut down."""
    cuts = [f"model.name={warm_model}", "reward_model.name=null", "data={train: {task: sums}}"]
    cuts += [
        "learner={}",
        "ray={}",
        "sampling.engine=torch",
        "sampling.replicas=null",
        "evaluation.max_prompts=0",
    ]
    cuts += [
        "rounds=1",
        "steps_per_round=1",
        "reward_model.initial_prompts=8",
        "reward_model.heldout_prompts=1",
    ]
    assert load_config("deepseekmath").sampling.max_new_tokens == 1024
    train("deepseekmath", tmp_path, [*cuts, "sampling.max_new_tokens=28"], direct=True)

    rows = step_rows(tmp_path, "round-001/step-0001")
    assert rows.groupby("group_id").size().tolist() == [64] * 16
    assert rows.reward.nunique() > 1 and (rows.reward == rows.reward_model).all()
    (update,) = table(tmp_path, "round-001/step-0001/update/metrics").itertuples()
    assert update.learning_rate == 1e-6 and update.grad_norm > 0
    assert manifest(tmp_path, "round-001/step-0001/update")["settings"]["algorithm"]["kl_coef"] == 0.04
    assert manifest(tmp_path, "round-001/reward_train")["settings"]["learning_rate"] == 2e-5
    assert table(tmp_path, "round-001/reward_data/examples").replayed.mean() == pytest.approx(0.1, abs=0.01)
    assert (tmp_path / "round-001/reset_reference").exists()
