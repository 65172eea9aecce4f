"""The curriculum, training on fewer rollouts, and the passes that are skipped as their result is known."""

import oracle
import pytest
from judges import CountingJudge
from runs import ids, manifest, table, tables, train_until, write_jsonl

from grpo_flow.flows.api import advance, audit, check, fork, rerun, train
from grpo_flow.grpo_stages.data.readers.tasks import generate
from grpo_flow.grpo_stages.engines.models.causal_model import CausalModel
from grpo_flow.grpo_stages.engines.training.reward_model import RewardModel
from grpo_flow.storage import UserError, open_run

RULES = ["reward_model=null", "rewards=[{kind: math_answer}]", "evaluation.max_prompts=0"]
COIN = """
import random

def coin(completions, lively, **_):
    return [float(random.random() < 0.5) if each else 0.0 for each in lively]
"""


def test_after_two_passes_most_of_what_is_sampled_has_a_signal(small, tmp_path):
    (tmp_path / "coin.py").write_text(COIN)
    rows = [row | {"lively": number % 4 == 0} for number, row in enumerate(generate("sums", "train", 32))]
    settings = [*small, *RULES, f"data={{train: {write_jsonl(tmp_path / 'rows.jsonl', rows)}}}", "rounds=1"]
    settings += [f"rewards=['{tmp_path}/coin.py:coin']", "steps_per_round=20", "prompts_per_step=4"]
    settings += ["sampling={engine: torch, group_size: 8, max_new_tokens: 4}", "curriculum={}"]
    status = train("tiny", run := tmp_path / "run", settings, direct=True)
    groups = tables(run, "*/*/advantage/groups")
    rollouts = tables(run, "*/*/sample/rollouts").merge(groups)
    assert groups.has_signal[:64].mean() <= 0.25 < 0.6 < groups.has_signal[64:].mean()
    assert (
        rollouts.groupby("group_id").size()[groups.group_id].tolist() == (4 + 4 * groups.has_signal).tolist()
    )
    assert groups.kept.equals(groups.has_signal)
    late = rollouts[rollouts.group_id.isin(groups.group_id[64:])]
    assert late.prompt_id.nunique() > 8, "no resting prompt was tried again"
    by_step = groups.groupby(groups.group_id.str[:19]).has_signal.agg(["sum", "size"])
    assert ((by_step["sum"] >= 4) | (by_step["size"] == 16)).all()
    assert status.usage.sampled_tokens == rollouts.completion_ids.map(len).sum()
    assert open_run(run).steps().resting_prompts.iloc[-1] in (24, 25)


@pytest.mark.parametrize("more", [[], ["overlap.lag=1", "algorithm.train_rollouts=2", "labels={share: 0.5}"]])
def test_a_run_with_a_curriculum_resumes_audits_forks_and_advances(small, tmp_path, more):
    settings = [*small, "curriculum={patience: 1, tolerance: 0.3}", "data.train.size=12", *more]
    train("tiny", whole := tmp_path / "whole", settings, direct=True)
    for address in ("round-001/step-0002/curriculum", "round-002/step-0002/sample"):
        train_until(address, tmp_path / "run", settings)
    train("tiny", tmp_path / "run", settings, direct=True)
    assert ids(tmp_path / "run") == ids(whole)
    result = audit(whole, recompute=True)
    assert result.sound and not result.not_reproducible_here
    assert rerun(whole, "round-002/step-0002/sample", tmp_path / "rerun", direct=True).identical
    fork(whole, "round-001/step-0003/sample", tmp_path / "fork", direct=True)
    assert ids(tmp_path / "fork").items() <= ids(whole).items()
    advance(whole, 1, ["curriculum=null"], direct=True)
    advance(whole, 1, ["curriculum={}", "data.train.size=20"], direct=True)
    assert audit(whole, recompute=True).sound


def test_a_fork_can_turn_the_curriculum_on(tiny_run, tmp_path):
    fork(tiny_run, "round-003/step-0003/sample", tmp_path / "fork", ["curriculum={}"], direct=True)
    assert len(table(tmp_path / "fork", "round-003/step-0004/curriculum/streaks")) >= 8
    assert audit(tmp_path / "fork").sound


@pytest.mark.parametrize("is_judge", [False, True])
def test_no_rollout_is_scored_twice(small, tmp_path, is_judge):
    judge = CountingJudge(tmp_path / "judge")
    settings = [*small, *RULES, f"rewards=['{judge.path}']", "curriculum={}"]
    train("tiny", run := tmp_path / "run", settings + [f"judge={judge.path}"] * is_judge, direct=True)
    assert len(judge.asked) == len(tables(run, "*/*/sample/rollouts")) > len(tables(run, "*/*/sample/scores"))
    assert audit(run, recompute=True).sound
    assert audit(run, recompute=True, trust_code=True).sound


def test_the_curriculum_works_with_tools(with_tools, tmp_path):
    train("tiny", run := tmp_path / "run", [*with_tools, "curriculum={}", "rounds=1"], direct=True)
    assert tables(run, "*/*/sample/rollouts").messages.notna().all()
    assert audit(run, recompute=True).sound


def test_only_the_chosen_rollouts_get_a_reference_and_a_gradient(small, tmp_path):
    settings = ["algorithm={train_rollouts: 3, skip_no_signal: true}", "sampling.group_size=6"]
    settings += ["rounds=1", "prompts_per_step=8", "optimizer.learning_rate=1e-3"]
    train("tiny", run := tmp_path / "run", [*small, *RULES, *settings], direct=True)
    step = run / "round-001/step-0002"
    rows = table(step, "sample/rollouts").merge(table(step, "score/scores"))
    rows = rows.merge(table(step, "logprobs/logprobs")).merge(table(step, "advantage/advantages"))
    assert rows.reference_logprobs.notna().equals(rows.kept)
    groups = []
    for _, group in rows.groupby("group_id"):
        kept = group[group.kept]
        assert (len(kept), kept.reward.nunique()) == ((3, 2) if group.reward.nunique() > 1 else (0, 0))
        columns = kept.sampler_logprobs, kept.reference_logprobs, oracle.advantages(list(kept.reward))
        outputs = [
            [(own, own, other, own, advantage) for own, other in zip(sampled, reference, strict=True)]
            for sampled, reference, advantage in zip(*columns, strict=True)
        ]
        groups += [outputs] if outputs else []
    assert 0 < len(groups) < 8
    summary = manifest(step, "update")["summary"]
    assert summary["loss"] == pytest.approx(oracle.grpo(groups, 0.2, 0.04)[0], abs=1e-5)
    assert summary["trained_tokens"] == rows[rows.kept].completion_ids.map(len).sum()


def test_steps_without_any_signal_change_nothing(small, tmp_path, caplog):
    settings = [*small, *RULES, "curriculum={}", "sampling.max_new_tokens=2", "rounds=1"]
    train("tiny", run := tmp_path / "run", settings, direct=True)
    assert tables(run, "*/*/update/metrics").skipped.all()
    assert caplog.text.count("this step trains nothing") == 3
    assert len(table(run, "round-001/step-0003/advantage/groups")) == 4 * 3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["curriculum={}", "algorithm.name=ppo"], "curriculum suits only"),
        (["algorithm={name: dpo, skip_no_signal: true}"], "skip_no_signal suits only"),
        (["algorithm.train_rollouts=9"], "only 8 rollouts"),
        (["curriculum={}", "reward_model.supervision=process"], "outcome supervision"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message):
    with pytest.raises(UserError, match=message):
        check("tiny", settings)


@pytest.mark.parametrize("algorithm", ["{}", "{mini_batches: 2, updates_per_batch: 2}"])
def test_the_reference_does_not_run_while_it_is_the_policy(small, tmp_path, monkeypatch, algorithm):
    from grpo_flow.grpo_stages.stages import logprobs

    settings, passes, compute = [*small, *RULES, f"algorithm={algorithm}"], [], CausalModel.logprobs
    monkeypatch.setattr(CausalModel, "logprobs", lambda *each: passes.append(1) or compute(*each))
    train("tiny", tmp_path / "skipping", settings, direct=True)
    skipping = len(passes)
    monkeypatch.setattr(logprobs, "_is_policy", lambda *_: False)
    train("tiny", tmp_path / "whole", settings, direct=True)
    assert len(passes) - skipping == skipping + 2
    ours, whole = (tables(tmp_path / name, "*/*/update/metrics") for name in ("skipping", "whole"))
    assert ours.kl.tolist() == pytest.approx(whole.kl.tolist(), rel=0.01, abs=1e-9)
    assert ours.grad_norm.tolist() == pytest.approx(whole.grad_norm.tolist(), rel=0.01, abs=1e-5)
    assert ours.kl[0] == 0 < ours.kl.iloc[-1]


def test_a_reward_model_scores_a_text_once_in_a_round(small, tmp_path, monkeypatch):
    settings = [*small, "data.train.size=3", "rounds=1", "steps_per_round=4", "evaluation.max_prompts=0"]
    train_until("round-001/step-0001/sample", run := tmp_path / "run", settings)
    scored, score = [], RewardModel.score
    monkeypatch.setattr(RewardModel, "score", lambda *each: scored.extend(set(each[1])) or score(*each))
    train_until("round-001/step-0003/sample", run, settings)
    train_until("round-001/checkpoint", run, settings)
    rows = tables(run, "*/*/sample/rollouts").merge(tables(run, "*/*/score/scores"))
    texts = rows.groupby(["prompt_id", "completion"])
    assert len(scored) == texts.ngroups < rows.groupby(["group_id", "completion"]).ngroups
    assert (texts.reward_model.nunique() == 1).all()
