"""Putting a run's services together, and giving each stage those that it needs."""

from typing import Any

from ...storage import Artifact, RunFolder
from ..config import Runtime
from ..config.toolset import Toolset
from ..environments.tool_pool import ToolPool
from ..rewards.graders import Graders
from ..rewards.scorer import Asking, Scorer
from ..stages.pinned import PinnedInputs
from ..stages.stage import StageContext
from .history import StoredHistory
from .hosting import Hosting
from .job import Job
from .labelling import StoredLabels
from .policies import PolicyCache
from .reapplying import Reapplier
from .reward_models import RewardModelCache
from .sampler import CheckedSampler, Samplers


class Services:
    """The services of one run folder. They are caches, so they can be unloaded between any two stages."""

    def __init__(
        self, folder: RunFolder, runtime: Runtime, reapplier: Reapplier, toolset: Toolset | None = None
    ) -> None:
        self.hosting = Hosting(folder, runtime)
        self.pinned = PinnedInputs(folder, runtime.earlier.next_round)
        self.policies = PolicyCache(folder, self.hosting, reapplier)
        self.reward_models = RewardModelCache(self.hosting)
        self.samplers = Samplers(self.hosting, self.pinned, self.policies)
        self.graders = Graders()
        self.history = StoredHistory(folder)
        self.labelling = StoredLabels(folder)
        self.tools = toolset and ToolPool(toolset)

    def begin(
        self,
        job: Job,
        context: StageContext,
        asking: Asking | None = None,
        in_background: bool = False,
        **stand_ins: object,
    ) -> CheckedSampler:
        """Give a stage that is about to run the services that it needs, or stand-ins for them.

        `asking` says where it keeps its answers, and the samples that it asks about. The result is the
        stage's sampler, for `describe`.
        """
        if not in_background:  # A model that a failed stage trained must not become this stage's artifact.
            self.policies.in_training, self.reward_models.is_in_training = None, False
        stage = job.stage
        work = asking.work if asking and ("scorer" in stage.needs or self.tools) else None
        with_models = context.with_models if in_background and stage.keeps_sampler else None
        sampler = CheckedSampler(self.samplers, work, with_models)
        own = {"sampler": sampler, "scorer": Scorer(self.graders, asking)}
        if (
            self.tools and "tools" in stage.needs and "policy" in job.inputs
        ):  # Only one stage samples at a time.
            self.tools.work = work
        for name in stage.needs:
            setattr(context, name, (vars(self) | own | stand_ins)[name])
        return sampler

    def describe(self, sampler: CheckedSampler) -> dict[str, Any]:
        """Describe how the stage that had this sampler was computed, for its manifest."""
        described = self.hosting.describe() | {"sampled_tokens": sampler.sampled_tokens}
        return described | ({"rebuilt_digest": sampler.rebuilt_digest} if sampler.rebuilt_digest else {})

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
        self.samplers.checked_digest = None
        self.hosting.stop_host()

    def close(self) -> None:
        """Stop every process that the services have started."""
        self.graders.close()
        if self.tools:
            self.tools.close()
        self.unload()
        self.hosting.close()
