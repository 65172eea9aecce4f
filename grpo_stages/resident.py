"""Models in memory, as a cache: each is asked for by the artifact that defines it.

Torch is imported on first use, so that a finished run, or a refused one, answers at once.
"""

import logging
import weakref
from collections.abc import Callable
from datetime import date
from functools import cached_property
from typing import TYPE_CHECKING, Any

from grpo_flow.grpo_stages.config import Runtime
from grpo_flow.grpo_stages.data.prompt_table import PromptTable
from grpo_flow.grpo_stages.data.rendering import Renderer
from grpo_flow.grpo_stages.engines.allocator import Trimmer
from grpo_flow.grpo_stages.engines.engine_choice import choose_engine
from grpo_flow.grpo_stages.engines.protocols import Learner, Reference, Sampler
from grpo_flow.grpo_stages.plugins import Plugin, UntrustedCodeError
from grpo_flow.grpo_stages.rewards.scorer import Scorer
from grpo_flow.grpo_stages.stage import NotReproducibleError
from grpo_flow.grpo_stages.stages.update import replay
from grpo_flow.storage.artifact import Artifact
from grpo_flow.storage.errors import DamagedRunError
from grpo_flow.storage.run_folder import RunFolder

if TYPE_CHECKING:
    from grpo_flow.grpo_stages.engines.causal_model import CausalModel
    from grpo_flow.grpo_stages.engines.compute import Compute
    from grpo_flow.grpo_stages.engines.reward_model import RewardModel
    from grpo_flow.grpo_stages.model_store import ModelStore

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
        self._frozen: dict[str, CausalModel] = {}
        self._torch_samplers: dict[str, Sampler] = {}
        self._vllm: Sampler | None = None
        self.trusts_code = True  # Whether a user's advantage function or loss may run.
        self._reward_model: RewardModel | None = None
        self._classifiers: dict[str, RewardModel] = {}
        self._trimmer = Trimmer()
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
        if artifact.address.stage == "update":
            self._trimmer.after_step()

    def trim_memory(self) -> None:
        """Before work of other shapes than a step's, which could not reuse what the steps have kept."""
        self._trimmer.trim()

    def forget_policy(self) -> None:
        self._holds.pop("policy", None)

    def _make_room(self) -> None:
        if self._vllm is not None:
            self._vllm.sleep()

    @cached_property
    def _store(self) -> "ModelStore":
        from grpo_flow.grpo_stages.model_store import ModelStore

        return ModelStore(self._folder, self.compute)

    def require_trust(self, plugin: Plugin | None) -> None:
        if plugin is not None and not self.trusts_code:
            raise UntrustedCodeError(f"That would run {plugin.path}, which needs --trust-code.")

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
        self._policy = self._learner = None
        self._torch_samplers.pop("policy", None)  # It is a view of the model that is about to go.
        updates = []
        while (stored := self.stored(policy)) is None:
            updates += [] if policy.is_pruned else [policy]
            policy = self._folder.input_of(policy, "policy")
        self._policy = self._store.policy(stored, self._frozen.get("reference"))
        self._learner = self._store.learner(stored, self._policy)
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
            if function := update.manifest.settings["function"]:
                self.require_trust(Plugin.model_validate(function))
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

    def _frozen_model(self, role: str, policy: Artifact) -> "CausalModel":
        if role not in self._frozen or self._holds.get(role) != policy.id:
            self._frozen.pop(role, None)
            self._torch_samplers.pop(role, None)
            if twins := [other for other in self._frozen if self._holds[other] == policy.id]:
                model = self._frozen[twins[0]]
            elif policy.is_pruned:
                self._ensure_policy(policy)
                assert self._policy is not None
                model = self._store.policy(self.model, self._policy)
                model.take_weights_of(self._policy)
            else:
                model = self._store.policy(policy, self._policy)
            self._frozen[role], self._holds[role] = model, policy.id
            self.trim_memory()  # What loading left behind.
        return self._frozen[role]

    def _sampler_for(self, role: str, model: "CausalModel") -> Sampler:
        from grpo_flow.grpo_stages.engines.torch_sampler import TorchSampler
        from grpo_flow.grpo_stages.engines.vllm_sampler import VllmSampler

        if self.engine == "torch":
            if role not in self._torch_samplers:
                self._torch_samplers[role] = TorchSampler(model, self._runtime.learner.token_budget)
            return self._torch_samplers[role]
        self._sampled = weakref.proxy(model)
        if self._vllm is None:
            longest = self._pinned("prompts").summary["longest_prompt"] + self._runtime.max_new_tokens
            self._vllm = VllmSampler(
                self.model.folder("tokenizer"),
                lambda: self._sampled.named_weights(),
                longest,
                self.compute,
                self._runtime.vllm,
            )
        return self._vllm

    def sampler(self, policy: Artifact, *, is_frozen: bool = False) -> Sampler:
        """A frozen policy is held apart from the learner's, as the starting model is for offline methods."""
        from grpo_flow.grpo_stages.engines.digest import weights_digest

        if is_frozen:
            model = self._frozen_model("starting", policy)
            digest = policy.summary.get("weights_digest") or weights_digest(model.module)
        else:
            digest = self._ensure_policy(policy).weights_digest()
            assert self._policy is not None
            model = self._policy
        sampler = self._sampler_for("starting" if is_frozen else "policy", model)
        sampler.sync(digest)
        return sampler

    def reference(self, reference: Artifact) -> Reference:
        """`reference` is the policy of round 0, or a pointer to a checkpoint."""
        self._make_room()
        is_pointer = reference.address.stage == "reset_reference"
        return self._frozen_model(
            "reference", self._folder.input_of(reference, "policy") if is_pointer else reference
        )

    def model_of(self, policy: Artifact) -> "CausalModel":
        """For an export, which alone needs more than the protocols offer."""
        self._ensure_policy(policy)
        assert self._policy is not None
        return self._policy

    def classifier(self, column: str) -> "RewardModel":
        """The frozen model of the reward with this score column."""
        self._make_room()
        if (role := f"classifier_{column}") not in self._classifiers:
            self._classifiers[role] = self._store.classifier(role)
        return self._classifiers[role]

    def reward_model(self, artifact: Artifact, *, to_train: bool = False) -> "RewardModel":
        """`artifact` is a trained reward model, or the pretrained model that the first one starts from."""
        self._make_room()
        if self._reward_model is None or self._holds.get("reward_model") != artifact.id:
            self._reward_model = None
            self._reward_model = self._store.reward_model(artifact)
            self._holds["reward_model"] = artifact.id
        if to_train:
            self._changing = "reward_model"
            del self._holds["reward_model"]
        return self._reward_model

    def close(self) -> None:
        self.scorer.close()
        if self._vllm is not None:
            self._vllm.close()
        self._policy = self._learner = self._vllm = self._reward_model = None
        for held in (self._classifiers, self._frozen, self._torch_samplers, self._holds):
            held.clear()
