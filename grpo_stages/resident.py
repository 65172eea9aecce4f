"""Models in memory, as a cache: each is asked for by the artifact that defines it.

Torch is imported on first use, so that a finished run, or a refused one, answers at once.
"""

import logging
from collections.abc import Callable
from datetime import date
from functools import cached_property
from typing import TYPE_CHECKING, Any

from grpo_flow.grpo_stages.config import Runtime
from grpo_flow.grpo_stages.data.prompt_table import PromptTable
from grpo_flow.grpo_stages.data.rendering import Renderer
from grpo_flow.grpo_stages.engines.engine_choice import choose_engine
from grpo_flow.grpo_stages.engines.protocols import Learner, Reference, Sampler
from grpo_flow.grpo_stages.rewards.scorer import Scorer
from grpo_flow.grpo_stages.stage import NotReproducibleError
from grpo_flow.grpo_stages.stages.update import replay
from grpo_flow.storage.artifact import Artifact
from grpo_flow.storage.errors import DamagedRunError
from grpo_flow.storage.run_folder import RunFolder

if TYPE_CHECKING:
    from grpo_flow.grpo_stages.engines.causal_model import CausalModel
    from grpo_flow.grpo_stages.engines.compute import Compute
    from grpo_flow.grpo_stages.engines.loading import ModelSource
    from grpo_flow.grpo_stages.engines.reward_model import RewardModel

log = logging.getLogger("grpo_flow")


def _refuse(error: NotReproducibleError) -> None:
    raise error


class Resident:
    def __init__(
        self,
        folder: RunFolder,
        runtime: Runtime,
        on_inexact: Callable[[NotReproducibleError], None] = _refuse,
    ) -> None:
        """Where `on_inexact` returns, a replay that gives other bits goes on with them."""
        self._folder = folder
        self._runtime = runtime
        self._on_inexact = on_inexact
        self.is_inexact = False  # The policy in memory equals the recorded one only up to rounding.
        # Role -> id of the artifact that the model in memory equals. No entry means absent, or dirty.
        self._holds: dict[str, str] = {}
        self._changing: str | None = None
        self._policy: CausalModel | None = None
        self._learner: Learner | None = None
        self._sampler: Sampler | None = None
        self._reference: Reference | None = None
        self._reward_model: RewardModel | None = None
        self._classifiers: dict[str, RewardModel] = {}
        self.scorer = Scorer()
        self._prompts: dict[tuple[str, str], PromptTable] = {}

    @cached_property
    def compute(self) -> "Compute":
        from grpo_flow.grpo_stages.engines.compute import Compute

        compute = Compute.choose(self._runtime.learner)
        is_gpu = compute.device.type == "cuda"
        if is_gpu and compute.deterministic and choose_engine(self._runtime.engine, "cuda")[0] == "vllm":
            from grpo_flow.grpo_stages.engines.vllm_sampler import use_batch_invariant_kernels

            use_batch_invariant_kernels()
        return compute

    @cached_property
    def engine(self) -> str:
        engine, reason = choose_engine(self._runtime.engine, self.compute.device.type)
        log.info("Sampling with %s, because %s.", engine, reason)
        return engine

    def _pinned(self, stage: str) -> Artifact:
        return self._folder.artifacts(stage)[0]

    @cached_property
    def model(self) -> Artifact:
        return self._pinned("model")

    @cached_property
    def tokenizer(self) -> Any:
        from grpo_flow.grpo_stages.engines.loading import ModelSource, load_tokenizer

        return load_tokenizer(ModelSource(str(self.model.folder("tokenizer"))))

    @cached_property
    def renderer(self) -> Renderer:
        prompts = self._pinned("prompts")
        data, today = prompts.manifest.settings["data"], date.fromisoformat(prompts.summary["date"])
        return Renderer(self.tokenizer, data["system_prompt"], data["chat_template"], today)

    def prompts(self, artifact: Artifact, split: str = "train") -> PromptTable:
        if (artifact.id, split) not in self._prompts:
            self._prompts[artifact.id, split] = PromptTable(
                artifact.table(split), artifact.summary[split]["layout"]
            )
        return self._prompts[artifact.id, split]

    def begin_stage(self) -> None:
        self._changing = None  # What a failed stage changed stays dirty.

    def committed(self, artifact: Artifact) -> None:
        """The model that the stage changed, if any, is now that artifact."""
        if self._changing is not None:
            self._holds[self._changing] = artifact.id
        self._changing = None

    def forget_policy(self) -> None:
        self._holds.pop("policy", None)

    def _make_room(self) -> None:
        if self._sampler is not None:
            self._sampler.sleep()

    def _source(self, artifact: Artifact, role: str = "policy") -> "ModelSource":
        from grpo_flow.grpo_stages.engines.loading import ModelSource

        if artifact.has_folder(role):
            return ModelSource(str(artifact.folder(role)))
        (row,) = (row for row in artifact.rows("sources") if row["role"] == role)
        return ModelSource(row["name"], row["revision"])

    def _load_policy(self, artifact: Artifact) -> "CausalModel":
        from grpo_flow.grpo_stages.engines.causal_model import CausalModel
        from grpo_flow.grpo_stages.engines.loading import load_causal_model

        return CausalModel(load_causal_model(self._source(artifact)), self.compute)

    def stored(self, policy: Artifact) -> Artifact | None:
        """The artifact that holds this policy's weights, if one does."""
        if policy.address.stage != "update":
            return None if policy.is_pruned else policy
        for step in (policy.address.step, None):
            checkpoint = self._folder.find(policy.address._replace(step=step, stage="checkpoint"))
            if (
                checkpoint
                and not checkpoint.is_pruned
                and checkpoint.manifest.inputs["policy"].id == policy.id
            ):
                return checkpoint
        return None

    def _rebuild(self, policy: Artifact) -> None:
        from grpo_flow.grpo_stages.engines.learner import TorchLearner

        if self._sampler is not None and self._sampler.name == "torch":
            self._sampler = None  # It is a view of the model that is about to go.
        self._policy = self._learner = None
        updates = []
        while (stored := self.stored(policy)) is None:
            updates += [] if policy.is_pruned else [policy]
            policy = self._folder.input_of(policy, "policy")
        self._policy = self._load_policy(stored)
        is_checkpoint = stored.address.stage == "checkpoint"
        self._learner = TorchLearner(
            self._policy, stored.file("optimizer.safetensors") if is_checkpoint else None
        )
        if stored.summary.get("weights_digest") not in (None, self._learner.weights_digest()):
            raise DamagedRunError(
                f"The weights of {stored.address} load with another digest than they were saved with. "
                f"Use the library versions in {stored.path}/manifest.json."
            )
        if obstacle := self._policy.obstacle_to_trees:
            log.info("Batches are padded, not prefix trees, because %s.", obstacle)
        if updates:
            log.info("Replaying %d stored update(s) on %s.", len(updates), stored.address)
        self.is_inexact = False
        for update in reversed(updates):
            try:
                replay(self._folder, self._learner, update)
            except NotReproducibleError as error:
                if not (self.is_inexact and self._folder.inherits(update.address)):
                    self._on_inexact(error)
                self.is_inexact = True

    def _ensure_policy(self, policy: Artifact) -> Learner:
        wanted = policy.manifest.inputs["policy"].id if policy.address.stage == "checkpoint" else policy.id
        if self._holds.get("policy") != wanted:
            self._holds.pop("policy", None)
            self._make_room()
            self._rebuild(policy)
            self._holds["policy"] = wanted
        assert self._learner is not None
        return self._learner

    def learner(self, policy: Artifact, *, to_train: bool = False) -> Learner:
        """A learner taken `to_train` is dirty until the commit, so a retry never applies an update twice."""
        self._make_room()
        learner = self._ensure_policy(policy)
        if to_train:
            self._changing = "policy"
            del self._holds["policy"]
        return learner

    def _start_sampler(self) -> Sampler:
        from grpo_flow.grpo_stages.engines.torch_sampler import TorchSampler
        from grpo_flow.grpo_stages.engines.vllm_sampler import VllmSampler

        def policy() -> "CausalModel":
            assert self._policy is not None
            return self._policy

        if self.engine == "torch":
            return TorchSampler(policy(), self._runtime.learner.token_budget)
        longest = self._pinned("prompts").summary["longest_prompt"] + self._runtime.max_new_tokens
        config = self.model.folder("tokenizer")
        return VllmSampler(
            config, lambda: policy().named_weights(), longest, self.compute, self._runtime.vllm
        )

    def sampler(self, policy: Artifact) -> Sampler:
        learner = self._ensure_policy(policy)
        if self._sampler is None:
            self._sampler = self._start_sampler()
        self._sampler.sync(learner.weights_digest())
        return self._sampler

    def reference(self, reference: Artifact) -> Reference:
        """`reference` is the policy of round 0, or a pointer to a checkpoint."""
        self._make_room()
        if self._reference is None or self._holds.get("reference") != reference.id:
            self._reference = None
            is_pointer = reference.address.stage == "reset_reference"
            policy = self._folder.input_of(reference, "policy") if is_pointer else reference
            if policy.is_pruned:
                self._ensure_policy(policy)
                assert self._policy is not None
                self._reference = self._policy.frozen_copy()
            else:
                self._reference = self._load_policy(policy)
            self._holds["reference"] = reference.id
        return self._reference

    def _load_scoring_model(self, weights: "ModelSource", role: str) -> "RewardModel":
        from grpo_flow.grpo_stages.engines.loading import load_score_model, load_tokenizer
        from grpo_flow.grpo_stages.engines.reward_model import RewardModel

        # Always the pinned one: a tokenizer saves its last call's options, and a reloaded one differs.
        tokenizer = load_tokenizer(self._source(self.model, role))
        module = load_score_model(weights, self.model.manifest.seed)
        return RewardModel(
            module, tokenizer, self.compute, self.model.summary["rewarded_classes"].get(role, 0)
        )

    def _load_reward_model(self, artifact: Artifact) -> "RewardModel":
        while artifact.address.stage == "reward_train" and not artifact.has_folder("reward_model"):
            artifact = self._folder.input_of(artifact, "reward_model")  # That round kept the old model.
        role = "reward_model" if "reward_model" in self.model.summary["rewarded_classes"] else "policy"
        is_trained = artifact.address.stage == "reward_train"
        return self._load_scoring_model(self._source(artifact, "reward_model" if is_trained else role), role)

    def classifier(self, column: str) -> "RewardModel":
        """The frozen model of the reward with this score column."""
        self._make_room()
        if (role := f"classifier_{column}") not in self._classifiers:
            self._classifiers[role] = self._load_scoring_model(self._source(self.model, role), role)
        return self._classifiers[role]

    def reward_model(self, artifact: Artifact, *, to_train: bool = False) -> "RewardModel":
        """`artifact` is a trained reward model, or the pretrained model that the first one starts from."""
        self._make_room()
        if self._reward_model is None or self._holds.get("reward_model") != artifact.id:
            self._reward_model = None
            self._reward_model = self._load_reward_model(artifact)
            self._holds["reward_model"] = artifact.id
        if to_train:
            self._changing = "reward_model"
            del self._holds["reward_model"]
        return self._reward_model

    def close(self) -> None:
        self.scorer.close()
        self._classifiers.clear()
        if self._sampler is not None:
            self._sampler.close()
        self._policy = self._learner = self._sampler = self._reference = self._reward_model = None
        self._holds.clear()
