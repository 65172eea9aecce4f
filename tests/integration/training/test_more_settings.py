"""Mini-batches, masking, truncated sampling, a run's length in epochs, and evaluation within a round."""

import math

import oracle
import pytest
import torch
from runs import ids, manifest, table, tables, train_until
from transformers import AutoModelForCausalLM

from grpo_flow.flows.api import advance, audit, check, fork, train
from grpo_flow.grpo_stages.engines.sampling.torch_sampler import TorchSampler
from grpo_flow.storage import GrpoFlowError, UserError, open_run

RULES = ["reward_model=null", "rewards=[{kind: math_answer}]"]
EVERYTHING = [
    "sampling={group_size: 4, max_new_tokens: 28, top_p: 0.95, top_k: 20, min_p: 0.01, stop: '####'}",
    "algorithm={mini_batches: 3, updates_per_batch: 2, entropy_coef: 0.01, mask_truncated: true}",
    "algorithm.denominator=batch",
    "optimizer={learning_rate: 1e-3, warmup_ratio: 0.25, schedule: linear, final_fraction: 0}",
    *("data.train=[{task: sums, size: 6, weight: 2}, {task: sums_with_slips, size: 9}]", "epochs=2"),
    "evaluation={max_prompts: 4, samples: 2, every_steps: 2}",
]


def test_a_run_with_every_setting_resumes_audits_and_advances(small, tmp_path):
    settings, run = [*small, *EVERYTHING], tmp_path / "run"
    train("tiny", tmp_path / "whole", settings, direct=True)
    train_until("round-002/step-0002/evaluate", run, settings)
    status = train("tiny", run, settings, direct=True)
    assert ids(run) == ids(tmp_path / "whole")
    assert audit(run, recompute=True).sound
    assert status.steps_done == check("tiny", settings)["steps"] == 2 * 9 // 3
    rollouts = tables(run, "*/*/sample/rollouts")
    stopped = rollouts[rollouts.completion.str.contains("####")]
    assert (
        len(stopped)
        and stopped.completion.str.endswith("####").all()
        and set(stopped.finish_reason) == {"stop"}
    )
    assert status.rounds[1].heldout_accuracy == manifest(run, "round-001/evaluate")["summary"]["accuracy"]
    advance(run, 1, direct=True)
    steps = open_run(run).steps()
    assert steps.learning_rate.tolist() == pytest.approx([5e-4, 1e-3, 1e-3, 7.5e-4, 5e-4, 2.5e-4, 0, 0, 0])
    assert steps.heldout_accuracy.notna().tolist() == [False, True, False] * 3
    assert steps["source/sums/reward"].notna().all()
    assert fork(run, "round-002/step-0001/sample", tmp_path / "fork", ["seed=1"], direct=True).steps_done == 9


@pytest.mark.parametrize(("name", "denominator"), [("grpo", "output"), ("grpo", "batch"), ("gspo", "output")])
def test_mini_batches_masking_and_entropy_follow_a_plain_loop(small, warm_model, tmp_path, name, denominator):
    algorithm = f"{{name: {name}, mini_batches: 2, updates_per_batch: 2, kl_coef: 0, clip: 0.02}}"
    settings = [f"algorithm={algorithm}", "algorithm.entropy_coef=0.1", "algorithm.mask_truncated=true"]
    settings += [f"algorithm.denominator={denominator}"]
    settings += ["rounds=1", "steps_per_round=1", "prompts_per_step=4", "optimizer.learning_rate=1e-3"]
    settings += ["sampling.max_new_tokens=25", "sampling.temperature=1.3", "evaluation.max_prompts=0"]
    train("tiny", tmp_path / "run", [*small, *RULES, *settings], direct=True)
    step = tmp_path / "run/round-001/step-0001"
    rows = table(step, "sample/rollouts").merge(table(step, "score/scores"))
    rows["advantage"] = rows.groupby("group_id").reward.transform(lambda own: oracle.advantages(list(own)))
    assert set(rows.finish_reason) == {"stop", "length"} and rows.advantage.any()

    model = AutoModelForCausalLM.from_pretrained(warm_model)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=0)
    with torch.no_grad():
        old = [
            oracle.token_logprobs(model, row.prompt_ids, row.completion_ids, 1.3) for row in rows.itertuples()
        ]
    norms = []
    for part in [rows[:8], rows[8:]] * 2:
        gain, entropies = 0, []
        ended = part[part.finish_reason == "stop"]
        for row in ended.itertuples():
            change = oracle.token_logprobs(model, row.prompt_ids, row.completion_ids, 1.3) - old[row.Index]
            ratio = (change.mean() if name == "gspo" else change).exp()
            share = len(change) / ended.completion_ids.map(len).sum() if denominator == "batch" else 1 / 8
            gain += (
                torch.minimum(ratio * row.advantage, ratio.clamp(0.98, 1.02) * row.advantage).mean() * share
            )
            logits = model(torch.tensor([[*row.prompt_ids, *row.completion_ids[:-1]]])).logits[0] / 1.3
            entropies.append(
                torch.distributions.Categorical(logits=logits[len(row.prompt_ids) - 1 :]).entropy()
            )
        (-gain - 0.1 * torch.cat(entropies).mean()).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        optimizer.step()
        optimizer.zero_grad()
    metrics = table(step, "update/metrics")
    assert metrics.grad_norm.tolist() == pytest.approx(norms, rel=0.01)
    assert metrics.clip_fraction.max() > 0


@pytest.mark.parametrize("name", ["ppo", "dpo", "dapo"])
def test_other_methods_take_mini_batches(small, tmp_path, name):
    settings = [f"algorithm={{name: {name}, mini_batches: 2, mask_truncated: true}}", "rounds=1"]
    train("tiny", tmp_path, [*small, *RULES, *settings, "sampling.max_new_tokens=25"], direct=True)
    assert tables(tmp_path, "*/*/update/metrics")["update"].max() == 2
    assert audit(tmp_path, recompute=True).sound


def test_the_guard_sees_a_sampler_that_is_slightly_off_under_truncation(small, tmp_path, monkeypatch):
    sample, calls = TorchSampler.sample, []

    def drifting(self, *given):
        calls.append(0.03 * (len(calls) > 1))  # Upwards, which truncation alone could explain.
        return [
            each._replace(logprobs=[x + calls[-1] for x in each.logprobs]) for each in sample(self, *given)
        ]

    monkeypatch.setattr(TorchSampler, "sample", drifting)
    with pytest.raises(GrpoFlowError, match="step-0003/sample was not committed"):
        train("tiny", tmp_path, [*small, *RULES, "sampling.top_k=3", "evaluation.max_prompts=0"], direct=True)


@pytest.mark.parametrize("name", ["grpo", "mean_variance"])
def test_huge_rewards_train_and_audit(small, tmp_path, name):
    (tmp_path / "huge.py").write_text(
        "def f(completions, **_): return [1e308 if n % 4 else -1e308 for n in range(len(completions))]"
    )
    rewards = f"rewards=[{{kind: function, path: '{tmp_path}/huge.py:f', weight: 2}}]"
    status = train("tiny", tmp_path / "run", [*small, *RULES, rewards, f"algorithm.name={name}"], direct=True)
    assert math.isfinite(status.rounds[1].reward)
    assert audit(tmp_path / "run", recompute=True, trust_code=True).sound


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("algorithm.mini_batches=9", "lower algorithm.mini_batches"),
        ("sampling.group_size=1000000000", "a batch can hold"),
        ("sampling.top_p=0", "top_p"),
        ("data.train=[]", "at least one source"),
        ("data.train=[{task: sums, wieght: 2}]", r"data.train.0.wieght: unknown key. Did you mean .*weight"),
    ],
)
def test_a_mistake_is_named(setting, message):
    with pytest.raises(UserError, match=message):
        check("tiny", [setting])
