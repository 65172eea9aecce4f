"""What a stage is given."""

from contextlib import closing
from dataclasses import replace

import pytest

from grpo_flow.flows.api import train
from grpo_flow.grpo_stages import plan
from grpo_flow.grpo_stages.config.loading import stored_config
from grpo_flow.grpo_stages.config.runtime import Runtime
from grpo_flow.grpo_stages.execution.reapplying import Reapplier
from grpo_flow.grpo_stages.execution.services import Services
from grpo_flow.storage.run_folder import RunFolder


def test_a_stage_gets_only_the_services_that_it_lists(small, tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "LOGPROBS", replace(plan.LOGPROBS, needs=("scorer",)))
    with pytest.raises(AttributeError, match="policies"):
        train("tiny", tmp_path, [*small, "reward_model=null", "rewards=[{kind: length}]"], direct=True)


def test_two_policies_can_be_live_at_once(tiny_run):
    folder = RunFolder(tiny_run)
    updates = {"policy": folder.artifacts("update")[4], "older": folder.artifacts("update")[3]}
    with closing(Services(folder, Runtime.of(stored_config(folder)), Reapplier(folder))) as services:
        live = {role: services.policies.live(update, role) for role, update in updates.items()}
        for role, update in updates.items():
            assert services.policies.live(update, role) is live[role]
            assert live[role].learner.weights_digest() == update.summary["weights_digest"]
