import pytest
import torch
import transformers
from models import CPU, make_episodes, make_module
from runs import ids, table, tables, train_until

from grpo_flow.flows.api import audit, export, prune, train
from grpo_flow.grpo_stages.engines.models import adapters
from grpo_flow.grpo_stages.engines.models.causal_model import CausalModel
from grpo_flow.grpo_stages.engines.options import LoraOptions
from grpo_flow.storage import UserError

peft = pytest.importorskip("peft")


@pytest.fixture(scope="module")
def settings(small):
    return [
        *small,
        "lora={rank: 4}",
        "reward_model.lora={rank: 2}",
        "optimizer.learning_rate=2e-3",
        "sft={steps: 2}",
    ]


@pytest.fixture(scope="module")
def run(settings, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora") / "run"
    train("tiny", folder, settings, direct=True)
    return folder


def test_kl_is_zero_after_a_reset_and_positive_after_an_update(run):
    kl = tables(run, "*/*/update/metrics").kl.tolist()
    assert max(kl[0], kl[3]) < 1e-8 < 1e-5 < min(kl[2], kl[5])


def test_only_adapters_are_stored_and_a_resume_finds_them(run, settings, tmp_path):
    whole = (run / "round-000/model/policy/model.safetensors").stat().st_size
    for folder in ("checkpoint/policy", "reward_train/reward_model"):
        assert (run / "round-001" / folder / "trainable.safetensors").stat().st_size < whole / 8
    assert table(run, "round-001/reward_train/heldout_scores").score_after.nunique() > 1
    train_until("round-002/step-0002/score", tmp_path / "run", settings)
    train("tiny", tmp_path / "run", settings, direct=True)
    assert ids(tmp_path / "run") == ids(run)
    prune(tmp_path / "run")
    assert audit(tmp_path / "run", recompute=True).model_dump(
        include={"broken", "not_reproducible_here"}
    ) == {
        "broken": [],
        "not_reproducible_here": [],
    }


def test_it_exports_merged_or_as_an_adapter(run, tiny_run, tmp_path):
    export(run, tmp_path / "merged")
    export(run, tmp_path / "adapter", adapter=True)
    row = table(run, "round-002/evaluate/rollouts").iloc[0]
    inputs = torch.tensor([[*row.prompt_ids, *row.completion_ids]])
    models = [
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged"),
        peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter"),
    ]
    for model in models:
        logprobs = (
            model(inputs)
            .logits[0, :-1]
            .log_softmax(-1)
            .gather(1, inputs[0, 1:, None])[len(row.prompt_ids) - 1 :, 0]
        )
        assert logprobs.tolist() == pytest.approx(row.sampler_logprobs.tolist(), abs=1e-4)
    with pytest.raises(UserError, match="no adapter"):
        export(tiny_run, tmp_path / "none", adapter=True)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_synced_weights_are_the_adapted_models_and_100_syncs_leave_the_base_alone(kind):
    module, plain, episodes = make_module(kind), make_module(kind, seed=1), make_episodes()
    model = CausalModel(module, CPU, adapters.add_adapters(module, LoraOptions(), 0))
    for parameter in adapters.trainable(module).values():
        torch.nn.init.normal_(parameter, std=0.05)
    before = {name: weight.clone() for name, weight in module.state_dict().items()}
    for _ in range(100):
        plain.load_state_dict(dict(model.named_weights()))
    assert all(torch.equal(weight, before[name]) for name, weight in module.state_dict().items())
    torch.testing.assert_close(
        *(each.logprobs(episodes, 1.0, 99) for each in (CausalModel(plain, CPU), model)), atol=1e-4, rtol=0
    )


def test_the_reference_shares_the_base(run):
    from grpo_flow.grpo_stages.execution.model_specs import ModelSpecs
    from grpo_flow.storage.run_folder import RunFolder

    folder = RunFolder(run)
    first, second = folder.artifacts("checkpoint")
    assert ModelSpecs(folder).reward_model(folder.artifacts("reward_train")[-1]).build(CPU).takes_trees
    policy = ModelSpecs(folder).policy(second).build(CPU)
    reference = ModelSpecs(folder).policy(first).build(CPU, policy)
    for ours, theirs in zip(policy.module.parameters(), reference.module.parameters(), strict=True):
        assert (ours.data_ptr() == theirs.data_ptr()) != ours.requires_grad
