"""Every method: its gradient against the oracle, and its kills, audits and plug-ins in whole runs."""

import math
import random
from itertools import combinations

import oracle
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from models import assert_same_gradient, gradient, make_batch, make_episodes, make_model
from processes import finish, start
from runs import ids, stopping_before, table, tables, write_jsonl

from grpo_flow.flows.api import audit, export, fork, train
from grpo_flow.grpo_stages.algorithms import pass_rates
from grpo_flow.grpo_stages.algorithms.advantages import generalised_advantages
from grpo_flow.grpo_stages.config.loading import load_config
from grpo_flow.grpo_stages.config.recipes import RECIPES
from grpo_flow.grpo_stages.engines.models.digest import weights_digest
from grpo_flow.grpo_stages.engines.options import AdamWOptions
from grpo_flow.grpo_stages.engines.training.learner import TorchLearner
from grpo_flow.grpo_stages.stages import advantage, update
from grpo_flow.grpo_stages.stages.update import optimise
from grpo_flow.storage import GrpoFlowError, UserError
from grpo_flow.storage.address import Address

EPISODES = make_episodes()
LENGTHS = [len(episode.completion_ids) for episode in EPISODES]
# As after a call of a tool, whose result the policy did not sample.
MASKED = [each._replace(loss_mask=[place % 3 != 1 for place in range(each.length)]) for each in EPISODES]
REWARDS = [1.0, 0.0, 0.3, 0.9, 0.5, 0.5, 0.5, 0.5, 0.1, 0.2, 1.5, 0.0]


class Watched(TorchLearner):
    """Keeps, for each step, the gradient and the oracle's way to it."""

    def __init__(self, model, oracle_gradient):
        super().__init__(model, None, lambda: TorchLearner(make_model()))
        self.module, self.oracle_gradient, self.pairs = model.module, oracle_gradient, []

    def step(self, *arguments):
        ours = gradient(self.module)
        self.pairs.append((ours, self.oracle_gradient(self.module)))
        return super().step(*arguments)


@pytest.mark.parametrize("masked", [False, True], ids=["all tokens", "masked"])
@pytest.mark.parametrize(
    ("name", "option"),
    [
        *((name, "clip=0.2") for name in RECIPES),
        ("ppo", "ppo_kl=old_in_loss"),
        ("grpo", "kl_gradient=corrected"),
        *((name, "kl_coef=0") for name in ("grpo", "dr_grpo", "ppo")),  # Some leave outputs out.
    ],
)
def test_the_gradient_is_the_oracles_in_the_first_update_and_off_policy(name, option, masked):
    episodes = MASKED if masked else EPISODES
    chosen = [f"algorithm.{each}" for each in (f"name={name}", option, "updates_per_batch=2")]
    config = load_config("tiny", [*chosen, "optimizer.learning_rate=3e-3"])
    model, generator = make_model(), random.Random(0)
    old = [
        part.tolist()
        for part in model.logprobs(episodes, 1.0, 99).double().split([each.length for each in episodes])
    ]
    outputs = [
        {"old": own, "reward": reward, "correct": reward > 0.4}
        | {
            "reference": [value + generator.gauss(0, 0.5) for value in own],
            "values": [generator.random() for _ in own],
        }
        for own, reward in zip(old, REWARDS, strict=True)
    ]
    batch = make_batch(episodes)
    batch.reward, batch.correct = REWARDS, [output["correct"] for output in outputs]
    batch.sampler_logprobs = batch.old_logprobs = batch.on_all_tokens(old)
    batch.reference_logprobs = batch.on_all_tokens(output["reference"] for output in outputs)
    batch.values = batch.on_all_tokens(output["values"] for output in outputs)
    batch, _ = advantage.add_advantages(batch, advantage.settings(config))
    algorithm = config.algorithm.resolved()

    def objective(values):
        flat = iter(values)
        now = [output | {"now": [next(flat) for _ in output["old"]]} for output in outputs]
        options = (algorithm.kl_coef, 28, algorithm.ppo_kl, algorithm.kl_gradient == "corrected")
        return oracle.objective(name, [now[:4], now[4:8], now[8:]], *options)

    def oracle_gradient(module):
        """By central differences, pushed back through the model one sequence at a time."""
        logprobs = torch.cat(
            [
                oracle.token_logprobs(module, prompt, completion)[mask or slice(None)]
                for prompt, completion, mask in episodes
            ]
        )
        point = logprobs.detach().double()
        nudges = 1e-6 * torch.eye(len(point), dtype=torch.float64)
        slopes = [(objective((point - e).tolist()) - objective((point + e).tolist())) / 2e-6 for e in nudges]
        parts = torch.autograd.grad(logprobs, list(module.parameters()), torch.tensor(slopes))
        return torch.cat([part.flatten() for part in parts])

    learner = Watched(model, oracle_gradient)
    metrics = optimise(learner, batch, Address(1, 1, "update"), update.settings(config), 20, 1.0)
    for ours, expected in learner.pairs:
        assert_same_gradient(ours, expected, 3e-4)
    assert (metrics[1]["clip_fraction"] > 0) == (RECIPES[name].loss in ("clipped", "gspo"))


def test_gae_is_one_step_td_at_lambda_0_and_monte_carlo_at_1():
    rewards, values = [0.1, -0.2, 1.0], [0.5, 0.3, 0.8]
    assert generalised_advantages(rewards, values, 0.9, 0) == pytest.approx(
        [0.1 + 0.27 - 0.5, -0.2 + 0.72 - 0.3, 0.2]
    )
    assert generalised_advantages(rewards, values, 0.9, 1) == pytest.approx(
        [0.1 - 0.18 + 0.81 - 0.5, 0.7 - 0.3, 0.2]
    )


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


def test_the_critic_learns_and_its_gradient_is_that_of_the_squared_error():
    from models import CPU, make_module

    from grpo_flow.grpo_stages.algorithms.losses import ValueLoss, per_output_mean_weights
    from grpo_flow.grpo_stages.engines.models.critic import ValueModel

    model = ValueModel(make_module(), CPU)
    critic, module = TorchLearner(model), model.module
    loss, losses = ValueLoss(per_output_mean_weights(LENGTHS), torch.ones(sum(LENGTHS))), []
    for _ in range(5):
        losses.append(loss(critic.backward(EPISODES, loss, 1.0, 20)).item())
        critic.step(AdamWOptions(), 3e-3)
    assert losses[0] == pytest.approx(1) and losses[-1] < 0.7
    critic.backward(EPISODES, loss, 1.0, 20)
    ours = gradient(module)
    module.zero_grad()
    for prompt, completion, _ in EPISODES:
        states = module.model(torch.tensor([[*prompt, *completion]])).last_hidden_state[
            0, len(prompt) - 1 : -1
        ]
        (((module.value_head(states) - 1) ** 2).mean() / len(EPISODES)).backward()
    assert_same_gradient(ours, gradient(module))


def test_dapo_samples_extra_groups_and_trains_on_those_with_signal(small, tmp_path):
    rules = ["reward_model=null", "rewards=[{kind: math_answer}]", "rounds=1"]
    train(
        "tiny",
        tmp_path / "run",
        [*small, *rules, "algorithm.name=dapo", "sampling.group_size=2"],
        direct=True,
    )
    groups = table(tmp_path / "run", "round-001/step-0001/advantage/groups")
    assert len(groups) == 6
    assert groups[groups.kept].group_id.tolist() == groups[groups.has_signal].group_id.tolist()[:3]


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


@pytest.mark.parametrize("k", [1, 2, 3, 6])
def test_pass_majority_and_best_of_k_are_means_over_all_subsets(k):
    answers, scores = [1, 2, 2, None, 1, 3], [0.3, 0.9, 0.1, 0.5, 0.5, 0.2]
    correct, subsets = [answer == 1 for answer in answers], list(combinations(range(6), k))

    def winners(subset, key):
        return oracle.mean(
            [correct[i] for i in subset if key(i, subset) == max(key(j, subset) for j in subset)]
        )

    def votes(i, subset):
        return sum(answers[j] == answers[i] is not None for j in subset)

    assert pass_rates.pass_at_k(correct, k) == pytest.approx(
        oracle.mean([any(correct[i] for i in s) for s in subsets])
    )
    assert pass_rates.majority_at_k(correct, answers, k) == pytest.approx(
        oracle.mean([winners(s, votes) for s in subsets])
    )
    best = oracle.mean([winners(s, lambda i, _: scores[i]) for s in subsets])
    assert pass_rates.best_of_k(correct, scores, k) == pytest.approx(best)


def test_the_interval_is_where_a_score_test_just_rejects():
    for bound in pass_rates.wilson_interval([1] * 30 + [0] * 70):
        assert abs(0.3 - bound) / math.sqrt(bound * (1 - bound) / 100) == pytest.approx(1.96)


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
