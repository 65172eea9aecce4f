"""The policies in memory, as a cache. Any of them can be rebuilt from the run folder."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from ...storage import PINNED_MODELS, Artifact, DamagedRunError, RunFolder
from ..core.log import log
from ..engines.protocols import Learner, Reference
from .hosting import Hosting
from .reapplying import Reapplier
from .stored_weights import StoredWeights

if TYPE_CHECKING:
    from ..engines.host import Policy


@dataclass
class LivePolicy:
    """A loaded policy with its optimizer. It equals the artifact `weights_id` until its next step begins."""

    model: "Policy"
    learner: Learner
    weights_id: str
    steps_begun: int

    def equals(self, policy: Artifact) -> bool:
        """Say whether it is this policy, and has begun no optimizer step since."""
        return (self.weights_id, self.steps_begun) == (_weights_id(policy), self.learner.steps_begun)


def _weights_id(policy: Artifact) -> str:
    """Return the id of the artifact that made these weights. For a checkpoint, that is its update."""
    return policy.manifest.inputs["policy"].id if policy.address.facts.is_checkpoint else policy.id


class PolicyCache:
    """The `Policies` service. It keeps one policy in memory for each role, such as `reference`.

    A live policy has an optimizer and can be trained. A frozen one is never trained.
    """

    def __init__(self, folder: RunFolder, hosting: Hosting, reapplier: Reapplier) -> None:
        self._folder = folder
        self._hosting = hosting
        self._reapplier = reapplier
        self.weights = StoredWeights(folder)
        self.trusts_digests = True
        self._live: dict[str, LivePolicy] = {}
        self._frozen: dict[str, tuple[str, Policy]] = {}  # Each with the id of its artifact.
        self.in_training: LivePolicy | None = None  # It becomes the running stage's artifact at the commit.

    @property
    def precision(self) -> str:
        """The precision of the models' matrix products."""
        return self._hosting.precision

    def _load(self, stored: Artifact) -> tuple["Policy", Learner]:
        host, specs = self._hosting.host, self._hosting.specs
        model = host.policy(specs.policy(stored), self._frozen.get("reference", ("", None))[1])

        def critic() -> Learner:
            values = host.policy(specs.critic(stored), model)
            return host.learner(values, specs.optimizer(stored, "critic/optimizer"), None)

        learner = host.learner(model, specs.optimizer(stored), critic)
        if stored.has_folder("critic"):
            learner.critic()  # It is loaded now, because a mid-round checkpoint is deleted later.
        if stored.summary.get("weights_digest") not in (None, learner.weights_digest()):
            raise DamagedRunError(
                f"The weights of {stored.address} load with another digest than they were saved with. "
                f"Use the library versions in {stored.path}/manifest.json."
            )
        if obstacle := model.obstacle_to_trees:
            log.info("Batches are padded, not prefix trees, because %s.", obstacle)
        return model, learner

    def _rebuild(self, policy: Artifact) -> LivePolicy:
        """Load the nearest stored weights, and re-apply the updates from there to `policy`."""
        earlier, updates = policy, []
        while (stored := self.weights.find(earlier)) is None:
            updates += [earlier] if earlier.address.facts.is_update else []
            earlier = self._folder.input_of(earlier, "policy")
        model, learner = self._load(stored)
        self._reapplier.apply(learner, stored, updates[::-1], self.precision)
        return LivePolicy(model, learner, _weights_id(policy), learner.steps_begun)

    def holds(self, policy: Artifact, role: str = "policy") -> bool:
        """Say whether this policy is in memory with its optimizer."""
        return role in self._live and self._live[role].equals(policy)

    def live(self, policy: Artifact, role: str = "policy") -> LivePolicy:
        """Return a policy with its optimizer. The sampler is sent to sleep only if the policy must load."""
        if not self.holds(policy, role):
            self.forget(role)
            self._hosting.host.make_room()
            self._live[role] = self._rebuild(policy)
        return self._live[role]

    def learner(self, policy: Artifact, *, to_train: bool = False, needs_room: bool = True) -> Learner:
        """Return the learner that holds this policy.

        After an optimizer step it equals no artifact until the stage commits. So a retry loads the policy
        again, and never applies an update twice.
        """
        if needs_room:
            self._hosting.host.make_room()
        live = self.live(policy)
        if to_train:
            self.in_training = live
        return live.learner

    def digest_behind(self, rollouts: Artifact) -> str:
        """Return the recorded digest of the policy that should have sampled these rollouts.

        A pretrained model has none, but the round's first update has checked its own batch against it.
        """
        if recorded := self._folder.input_of(rollouts, "policy").summary.get("weights_digest"):
            return recorded
        first = self._folder.require(rollouts.address._replace(step=1))
        return first.rows("rollouts", ["policy_digest"])[0]["policy_digest"]

    def _load_frozen(self, policy: Artifact) -> "Policy":
        stored = self.weights.find(policy, weights_only=True)
        live = self._live.get("policy") if stored else self.live(policy)
        spec = self._hosting.specs.policy(stored or self._folder.require(PINNED_MODELS))
        self._hosting.host.make_room()
        model = self._hosting.host.policy(spec._replace(is_frozen=True), live and live.model)
        if live and not stored:
            model.take_weights_of(live.model)
        return model

    def frozen(self, policy: Artifact, role: str) -> "Policy":
        """Return a policy that is never trained. Two roles with the same policy share one model."""
        if self._frozen.get(role, ("", None))[0] != policy.id:
            self._frozen.pop(role, None)
            self._hosting.memory.trim()  # The loader's threads cannot reuse memory that training has freed.
            offloads = self._hosting.runtime.learner.offload
            twins = [model for held, model in self._frozen.values() if held == policy.id]
            model = twins[0] if twins and not offloads else self._load_frozen(policy)
            if offloads and role == "reference":
                model.offload()
            self._frozen[role] = policy.id, model
            self._hosting.memory.trim()  # This frees what loading left behind.
        return self._frozen[role][1]

    def reference(self, reference: Artifact) -> Reference:
        """Return the frozen policy of round 0, or the one that the artifact points to."""
        self._hosting.host.make_room()
        if reference.address.facts.points_to_policy:
            reference = self._folder.input_of(reference, "policy")
        return self.frozen(reference, "reference")

    def starting(self, policy: Artifact) -> Reference:
        """Return a frozen copy of the policy of round 0."""
        self._hosting.host.make_room()
        return self.frozen(policy, "starting")

    def committed(self, artifact: Artifact) -> None:
        """Note that the policy which the stage trained, if any, is now this artifact."""
        if live := self.in_training:
            live.weights_id, live.steps_begun, self.in_training = artifact.id, live.learner.steps_begun, None

    def forget(self, role: str = "policy") -> None:
        """Unload a live policy, so that the next request loads it from the run folder."""
        self._live.pop(role, None)

    def unload(self) -> None:
        """Unload every policy."""
        self._live, self._frozen, self.in_training = {}, {}, None
