"""Models in memory, as a cache: each is asked for by the artifact that defines it.

Torch is imported on first use, so that a finished run, or a refused one, answers at once.
"""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from datetime import date
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ...storage.address import Address
from ...storage.artifact import Artifact
from ...storage.errors import DamagedRunError
from ...storage.run_folder import RunFolder
from ..config.root import Data
from ..config.runtime import Runtime
from ..core.errors import UntrustedCodeError
from ..core.tokenizing import decode
from ..data.prompt_table import PromptTable
from ..data.rendering import Renderer
from ..engines.cpu.allocator import MemoryTrimmer
from ..engines.options import HostOptions
from ..engines.protocols import Learner, Reference, Sampler, ScoringModel
from ..rewards.functions.plugins import Plugin
from ..rewards.scorer import Scorer
from ..scaling.cluster import connected
from .reapplying import reapply
from .stored_weights import StoredWeights

if TYPE_CHECKING:
    from ..engines.host import Host, Policy, SamplerSpec
    from .model_specs import ModelSpecs

log = logging.getLogger("grpo_flow")


class Resident:
    def __init__(
        self,
        folder: RunFolder,
        runtime: Runtime,
        on_inexact: Callable[[Address, Address], None] = lambda first, last: None,
    ) -> None:
        """`on_inexact` is told the first and last of the updates that were rebuilt only up to rounding."""
        self._folder = folder
        self._runtime = runtime
        self._on_inexact = on_inexact
        self.is_inexact = False  # The policy in memory equals the recorded one only up to rounding.
        self.trusts_digests = True
        self.checked_digest: str | None = None  # Of the weights with which the sampler was last checked.
        self.weights = StoredWeights(folder)
        # Role -> id of the artifact that the model in memory equals. No entry means absent, or dirty.
        self._holds: dict[str, str] = {}
        self._steps_held = 0  # The learner's count of steps when it was that artifact.
        self._rebuilt_digest: str | None = None  # Of what this stage sampled from, if not the recorded one.
        self._changing: str | None = None
        self._host: Host[Any] | None = None
        self._policy: Policy | None = None
        self._learner: Learner | None = None
        self._frozen: dict[str, Policy] = {}
        self.trusts_code = True  # Whether a user's advantage function or loss may run.
        self._reward_model: ScoringModel | None = None
        self._reward_model_is_frozen = False
        self._classifiers: dict[str, ScoringModel] = {}
        self._trimmer = MemoryTrimmer()
        self._at_close = ExitStack()
        self.scorer = Scorer()
        self._prompts: dict[tuple[str, str], PromptTable] = {}

    @cached_property
    def _on_ray(self) -> Runtime:
        """The connection outlasts any loss of workers."""
        return self._at_close.enter_context(connected(self._runtime))

    @property
    def host(self) -> "Host[Any]":
        if self._host is None and self._runtime.uses_ray:
            runtime = self._on_ray  # First, for it says how to install Ray.
            from ..scaling.ray_host import RayHost

            self._host = RayHost(runtime, self._folder.path)
        elif self._host is None:
            from ..engines.host import LocalHost

            self._host = LocalHost(self._runtime.to(HostOptions))
        return self._host

    def describe(self) -> dict[str, Any]:
        """What a stage has just run on. One that needed no model starts no workers for this."""
        if self._host is None and self._runtime.uses_ray:
            from ..engines.devices.compute import HOST

            return HOST.describe() | {"ranks": None}
        rebuilt = {"rebuilt_digest": self._rebuilt_digest} if self._rebuilt_digest else {}
        return self.host.describe() | rebuilt

    @cached_property
    def engine(self) -> str:
        engine, reason = self.host.choose_engine()
        log.info("Sampling with %s, because %s.", engine, reason)
        return engine

    def _pinned(self, stage: str) -> Artifact:
        return self._folder.artifacts(stage)[0]

    @cached_property
    def model(self) -> Artifact:
        return self._pinned("model")

    @cached_property
    def _pinned_prompts(self) -> Artifact:
        return self._pinned("prompts")

    @cached_property
    def tokenizer(self) -> Any:
        from ..engines.models.loading import ModelSource, load_tokenizer

        return load_tokenizer(ModelSource(str(self.model.folder("tokenizer"))))

    @cached_property
    def renderer(self) -> Renderer:
        data = Data.model_validate(self._pinned_prompts.manifest.settings["data"])
        return Renderer.of(self.tokenizer, data, date.fromisoformat(self._pinned_prompts.summary["date"]))

    def today(self) -> date:
        """The date that the reward models' chat templates are given. It is that of the prompts."""
        return date.fromisoformat(self._pinned_prompts.summary["date"])

    def decode(self, ids: Sequence[int]) -> str:
        return decode(self.tokenizer, ids)

    def prompts(self, artifact: Artifact, split: str = "train") -> PromptTable:
        if (artifact.id, split) not in self._prompts:
            self._prompts[artifact.id, split] = PromptTable(
                artifact.table(split), artifact.summary[split]["layout"]
            )
        return self._prompts[artifact.id, split]

    def begin_stage(self) -> None:
        self._changing = None  # What a failed stage changed stays dirty.
        self._rebuilt_digest = None

    def committed(self, artifact: Artifact) -> None:
        """The model that the stage changed, if any, is now that artifact."""
        if self._changing is not None:
            self._holds[self._changing] = artifact.id
        if self._changing == "policy" and self._learner is not None:
            self._steps_held = self._learner.steps_begun
        self._changing = None
        if artifact.address.stage == "update":
            self._trimmer.after_step()

    def trim_memory(self) -> None:
        """Before work of other shapes than a step's, which could not reuse what the steps have kept."""
        self._trimmer.trim()

    def forget_policy(self) -> None:
        self._holds.pop("policy", None)

    @cached_property
    def store(self) -> "ModelSpecs":
        from .model_specs import ModelSpecs

        return ModelSpecs(self._folder)

    def require_trust(self, plugin: Plugin | None) -> None:
        if plugin is not None and not self.trusts_code:
            raise UntrustedCodeError(f"That would run {plugin.path}, which needs --trust-code.")

    def _load_learner(self, stored: Artifact, policy: "Policy") -> Learner:
        host, store = self.host, self.store

        def critic() -> Learner:
            values = host.policy(store.critic(stored), policy)
            return host.learner(values, store.optimizer(stored, "critic/optimizer"), None)

        learner = host.learner(policy, store.optimizer(stored), critic)
        if stored.has_folder("critic"):
            learner.critic()  # Now, for a checkpoint in mid-round does not stay.
        return learner

    def _rebuild(self, policy: Artifact) -> None:
        self._policy = self._learner = None
        updates = []
        while (stored := self.weights.find(policy)) is None:
            updates += [policy] if policy.address.stage == "update" else []
            policy = self._folder.input_of(policy, "policy")
        self._policy = self.host.policy(self.store.policy(stored), self._frozen.get("reference"))
        self._learner = self._load_learner(stored, self._policy)
        if stored.summary.get("weights_digest") not in (None, self._learner.weights_digest()):
            raise DamagedRunError(
                f"The weights of {stored.address} load with another digest than they were saved with. "
                f"Use the library versions in {stored.path}/manifest.json."
            )
        if obstacle := self._policy.obstacle_to_trees:
            log.info("Batches are padded, not prefix trees, because %s.", obstacle)
        self.is_inexact = False
        if updates:
            log.info("Applying %d stored update(s) again, from %s.", len(updates), stored.address)
            self._reapply(self._learner, updates[::-1])

    def _reapply(self, learner: Learner, updates: list[Artifact]) -> None:
        inexact = []
        for update in updates:
            if function := update.manifest.settings["function"]:
                self.require_trust(Plugin.model_validate(function))
            if not reapply(self._folder, learner, update, self.host.describe()["precision"]):
                inexact.append(update.address)
        if inexact:
            self.is_inexact = True
            log.warning(
                "From %s on, the updates repeat here only up to rounding, as is usual on a GPU or on other "
                "hardware. Those weights are used, and no finished work is done again.",
                inexact[0],
            )
            self._on_inexact(inexact[0], inexact[-1])

    @staticmethod
    def _weights_id(policy: Artifact) -> str:
        """A checkpoint has the weights of its update."""
        return policy.manifest.inputs["policy"].id if policy.address.stage == "checkpoint" else policy.id

    def holds_policy(self, policy: Artifact) -> bool:
        """Whether the learner in memory is this policy, and has begun no optimizer step since."""
        is_unchanged = self._learner is not None and self._learner.steps_begun == self._steps_held
        return is_unchanged and self._holds.get("policy") == self._weights_id(policy)

    def held_learner(self, policy: Artifact) -> Learner:
        """The learner, for work that needs no room on its device. The sampler sleeps only if it must load."""
        if not self.holds_policy(policy):
            self._holds.pop("policy", None)
            self.host.make_room()
            self._rebuild(policy)
            assert self._learner is not None
            self._holds["policy"], self._steps_held = self._weights_id(policy), self._learner.steps_begun
        assert self._learner is not None
        return self._learner

    def learner(self, policy: Artifact, *, to_train: bool = False) -> Learner:
        """From its first step until the commit a learner is dirty, so a retry applies no update twice."""
        self.host.make_room()
        learner = self.held_learner(policy)
        if to_train:
            self._changing = "policy"
        return learner

    def _load_frozen(self, policy: Artifact) -> "Policy":
        stored = self.weights.find(policy, weights_only=True)
        if stored is None:
            self.learner(policy)
        model = self.host.policy(
            self.store.policy(stored or self.model)._replace(is_frozen=True), self._policy
        )
        if stored is None:
            model.take_weights_of(self._policy)
        return model

    def _frozen_model(self, role: str, policy: Artifact) -> "Policy":
        if role not in self._frozen or self._holds.get(role) != policy.id:
            self._frozen.pop(role, None)
            self.trim_memory()  # The loader's threads cannot reuse what the steps have kept.
            offloads = self._runtime.learner.offload
            twins = [model for other, model in self._frozen.items() if self._holds[other] == policy.id]
            model = twins[0] if twins and not offloads else self._load_frozen(policy)
            if offloads and role == "reference":
                model.offload()
            self._frozen[role], self._holds[role] = model, policy.id
            self.trim_memory()  # What loading left behind.
        return self._frozen[role]

    def _sampler_spec(self) -> "SamplerSpec":
        from ..engines.host import SamplerSpec

        longest = self._pinned_prompts.summary["longest_prompt"] + self._runtime.max_new_tokens
        source = self.store.policy(self.model).source if self._runtime.uses_ray else None
        return SamplerSpec(self.engine, source, self.model.folder("tokenizer"), longest)

    def sampler(self, policy: Artifact, *, is_frozen: bool = False) -> Sampler:
        """A frozen policy is held apart from the learner's, as the starting model is for offline methods."""
        if is_frozen:
            model = self._frozen_model("starting", policy)
            digest = policy.summary.get("weights_digest") or model.weights_digest()
        else:
            digest = self.held_learner(policy).weights_digest()
            if digest != policy.summary.get("weights_digest", digest):
                self._rebuilt_digest = digest
            assert self._policy is not None
            model = self._policy
        sampler = self.host.sampler(model, self._sampler_spec)
        sampler.sync(digest)
        return sampler

    def sampled_model(self, policy: Artifact, *, is_frozen: bool = False) -> Reference | None:
        """The model whose weights `sampler` takes, to check it against. None where nothing is sampled."""
        self.host.make_room()
        return self._frozen_model("starting", policy) if is_frozen else self.held_learner(policy)

    def reference(self, reference: Artifact) -> Reference:
        """`reference` is the policy of round 0, or a pointer to a checkpoint."""
        self.host.make_room()
        is_pointer = reference.address.stage == "reset_reference"
        return self._frozen_model(
            "reference", self._folder.input_of(reference, "policy") if is_pointer else reference
        )

    def classifier(self, column: str) -> ScoringModel:
        """The frozen model of the reward with this score column."""
        self.host.make_room()
        if (role := f"classifier_{column}") not in self._classifiers:
            self._classifiers[role] = self.host.reward_model(self.store.classifier(role))
        return self._classifiers[role]

    def reward_model(self, artifact: Artifact, *, to_train: bool = False) -> ScoringModel:
        """`artifact` is a trained reward model, or the pretrained model that the first one starts from."""
        self.host.make_room()
        # While it only scores, it takes half the memory. That is worth loading it again in each round.
        is_frozen = not to_train and self.host.describe()["precision"] == "bfloat16"
        if self._holds.get("reward_model") != artifact.id or is_frozen != self._reward_model_is_frozen:
            self._reward_model = None
            self._holds.pop("reward_model", None)
            spec = self.store.reward_model(artifact)._replace(is_frozen=is_frozen)
            self._reward_model, self._reward_model_is_frozen = self.host.reward_model(spec), is_frozen
            self._holds["reward_model"] = artifact.id
        assert self._reward_model is not None
        if to_train:
            self._changing = "reward_model"
            del self._holds["reward_model"]
        return self._reward_model

    def drop_models(self) -> None:
        """With their host, such as Ray's workers. Whatever is asked for next is rebuilt from the folder."""
        host, self._host = self._host, None
        self._policy = self._learner = self._reward_model = self.checked_digest = None
        for held in (self._classifiers, self._frozen, self._holds):
            held.clear()
        if host is not None:
            host.close()

    def close(self) -> None:
        self.scorer.close()
        self.drop_models()
        self._at_close.close()
