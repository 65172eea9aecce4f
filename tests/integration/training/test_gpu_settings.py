"""Runs on a CPU with the settings that a GPU would use."""

from dataclasses import replace

import pytest
import torch
from models import CPU, make_model

from grpo_flow.flows.api import check, train
from grpo_flow.grpo_stages.config.loading import load_config
from grpo_flow.grpo_stages.config.runtime import Runtime
from grpo_flow.grpo_stages.engines.options import HostOptions
from grpo_flow.grpo_stages.engines.sampling import engine_choice
from grpo_flow.grpo_stages.execution.services import Services
from grpo_flow.storage import UserError
from grpo_flow.storage.run_folder import RunFolder


def test_padding_can_be_forced_and_a_tree_only_where_it_is_right(small, tmp_path, monkeypatch):
    with pytest.raises(UserError, match=r"has a window.*learner\.batching=auto"):
        make_model("mistral", replace(CPU, batching="tree"))
    monkeypatch.setattr("grpo_flow.grpo_stages.engines.models.causal_model.tree_batches", None)
    assert (
        train("tiny", tmp_path, [*small, "rounds=1", "learner.batching=padded"], direct=True).steps_done == 3
    )


def test_in_bfloat16_a_run_holds_its_frozen_models_in_it(small, tmp_path, monkeypatch):
    held, close = {}, Services.close

    def noting(self):
        models = {
            "policy": self.policies._live["policy"].model,
            "reference": self.policies._frozen["reference"][1],
        }
        models["scoring"] = self.reward_models.learned(RunFolder(tmp_path).artifacts("reward_train")[-1])
        held.update(
            {role: model.module.model.layers[0].mlp.up_proj.weight.dtype for role, model in models.items()}
        )
        close(self)

    monkeypatch.setattr(Services, "close", noting)
    settings = ["rounds=1", "steps_per_round=2", "optimizer.learning_rate=0", "learner.precision=bfloat16"]
    status = train("tiny", tmp_path, [*small, *settings], direct=True)
    assert held == {"policy": torch.float32, "reference": torch.bfloat16, "scoring": torch.bfloat16}
    assert status.rounds[1].kl == 0


@pytest.fixture
def with_vllm_for_gpus(monkeypatch):
    monkeypatch.setattr(engine_choice, "find_spec", lambda _: object())
    monkeypatch.setattr(engine_choice, "version", lambda _: "0.35.0")
    return lambda *overrides: Runtime.of(load_config("tiny", ["sampling.engine=auto", *overrides])).to(
        HostOptions
    )


@pytest.mark.parametrize("hot", ["sampling.temperature=2.5", "evaluation={samples: 2, temperature: 2.5}"])
def test_a_temperature_that_vllm_refuses_is_found_early(hot, with_vllm_for_gpus, tmp_path):
    assert engine_choice.engine_for(with_vllm_for_gpus(hot), "cuda", shares_process=True)[0] == "torch"
    with pytest.raises(UserError, match="at most 2"):
        check("tiny", ["sampling.engine=vllm", hot])
    with pytest.raises(UserError, match="at most 2"):
        train("tiny", tmp_path, ["sampling.engine=vllm", hot], direct=True)
