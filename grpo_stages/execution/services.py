"""Putting a run's services together, and giving each stage those that it needs."""

from typing import Any

from ...storage import Artifact, RunFolder
from ..config import Runtime
from ..config.toolset import Toolset
from ..environments.tool_pool import ToolPool
from ..rewards.scorer import Asking, Scorer
from ..stages.pinned import PinnedInputs
from ..stages.stage import Stage, StageContext
from .hosting import Hosting
from .labelling import StoredLabels
from .policies import PolicyCache
from .reapplying import Reapplier
from .reward_models import RewardModelCache
from .sampler import CheckedSampler


class Services:
    """The services of one run folder. They are caches, so they can be unloaded between any two stages."""

    def __init__(
        self, folder: RunFolder, runtime: Runtime, reapplier: Reapplier, toolset: Toolset | None = None
    ) -> None:
        self.hosting = Hosting(folder, runtime)
        self.pinned = PinnedInputs(folder, runtime.earlier.next_round)
        self.policies = PolicyCache(folder, self.hosting, reapplier)
        self.reward_models = RewardModelCache(self.hosting)
        self.sampler = CheckedSampler(self.hosting, self.pinned, self.policies)
        self.scorer = Scorer()
        self.labelling = StoredLabels(folder)
        self.tools = toolset and ToolPool(toolset)

    def begin(
        self, stage: Stage, context: StageContext, asking: Asking | None = None, **stand_ins: object
    ) -> None:
        """Give a stage that is about to run the services that it needs, or stand-ins for them.

        `asking` says where it keeps its answers, and the samples that it asks about.
        """
        # A model that a failed stage trained must not become this stage's artifact at the commit.
        self.policies.in_training, self.reward_models.is_in_training = None, False
        self.sampler.rebuilt_digest, self.sampler.sampled_tokens = None, 0
        self.sampler.work = asking.work if asking and ("scorer" in stage.needs or self.tools) else None
        if self.tools:
            self.tools.work = self.sampler.work
        self.scorer.begin(asking)
        for name in stage.needs:
            setattr(context, name, stand_ins.get(name, getattr(self, name)))

    def describe(self) -> dict[str, Any]:
        """Describe how the stage that has just run was computed, for its manifest."""
        rebuilt = self.sampler.rebuilt_digest
        described = self.hosting.describe() | {"sampled_tokens": self.sampler.sampled_tokens}
        return described | ({"rebuilt_digest": rebuilt} if rebuilt else {})

    def committed(self, artifact: Artifact) -> None:
        """Note that the model which the stage trained, if any, is now this artifact."""
        self.policies.committed(artifact)
        self.reward_models.committed(artifact)
        if artifact.address.facts.is_update:
            self.hosting.memory.after_step()

    def unload(self) -> None:
        """Unload every model and stop Ray's workers. Later requests load from the run folder."""
        self.policies.unload()
        self.reward_models.unload()
        self.sampler.checked_digest = None
        self.hosting.stop_host()

    def close(self) -> None:
        """Stop every process that the services have started."""
        self.scorer.close()
        if self.tools:
            self.tools.close()
        self.unload()
        self.hosting.close()
