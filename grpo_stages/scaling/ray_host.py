"""`RayHost`, and the proxies through which the training process uses the models in Ray's actors."""

import weakref
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any

from ..config import Runtime
from ..engines.host import SamplerSpec
from ..engines.options import AdamWOptions
from ..engines.protocols import FitsInBatches, Learner, MakeCritic, Sampler, WithCritic
from ..engines.reward_text import RewardEncoder
from ..engines.specs import PolicySpec, RewardModelSpec
from .actor import ROOT, Handle
from .sampler_pool import SamplerPool
from .workers import Workers


class Sharded:
    """A proxy for an object of which every rank holds a part. A call of any method goes to all ranks.

    After the proxy is garbage-collected, the ranks delete the object.
    """

    def __init__(self, host: "RayHost", maker: str, *arguments: Any) -> None:
        self._host = host
        self.handle = host.keep(maker, arguments)
        weakref.finalize(self, host.dropped.append, self.handle.number)

    def __getattr__(self, name: str) -> Any:
        if hasattr(type(self), name):  # Python also comes here when a property raises `AttributeError`.
            raise AttributeError(f"The ranks could not provide `{name}`.")
        return lambda *arguments: self._host.call(self.handle.number, name, arguments)


class ShardedPolicy(Sharded):
    """A `Policy` on the ranks."""

    @property
    def obstacle_to_trees(self) -> str | None:
        """Why the model cannot take prefix trees, or None if it can."""
        return self._host.call(self.handle.number, "obstacle_to_trees")


class ShardedLearner(Sharded, WithCritic):
    """A `Learner` on the ranks. Its steps are counted here, where the count outlives a lost worker."""

    def __init__(
        self, host: "RayHost", model: ShardedPolicy, stored: Path | None, critic: MakeCritic
    ) -> None:
        Sharded.__init__(self, host, "learner", model, stored)
        WithCritic.__init__(self, critic)
        self.steps_begun = 0

    def step(self, optimizer: AdamWOptions, learning_rate: float) -> float:
        """Apply the gradient on every rank, and return its norm."""
        self.steps_begun += 1
        return self._host.call(self.handle.number, "step", (optimizer, learning_rate))


class ShardedRewardModel(Sharded, FitsInBatches):
    """A `ScoringModel` on the ranks."""

    @cached_property
    def encoder(self) -> RewardEncoder:
        """The model's `RewardEncoder`, which is fetched from rank 0 once."""
        return self._host.call(self.handle.number, "encoder")


class RayHost:
    """The `Host` that shards every model over ranks on Ray, and samples in separate actors."""

    def __init__(self, runtime: Runtime, run: Path) -> None:
        self.workers = Workers(runtime, run)
        # The objects to delete. They go with the next call, since a finalizer may run in the middle of one.
        self.dropped: list[int] = []
        self._numbers = count(ROOT + 1)
        self._samplers: SamplerPool | None = None
        try:
            self.workers.start_ranks()
            self._description = self.call(ROOT, "describe")
        except BaseException:
            self.close()
            raise

    def call(self, target: int, name: str, arguments: Sequence[Any] = (), keep_as: int | None = None) -> Any:
        """Call a method of an object that the ranks hold, and wait for the result."""
        dropped = [self.dropped.pop() for _ in range(len(self.dropped))]
        sent = [each.handle if isinstance(each, Sharded) else each for each in arguments]
        answers = self.workers.ask_ranks(name, *sent, target=target, keep_as=keep_as, dropped=dropped)
        return self.workers.gather(answers)[0]

    def keep(self, maker: str, arguments: Sequence[Any]) -> Handle:
        """Call the `Rank` method named `maker` on every rank, keep its result there, and return a handle."""
        number = next(self._numbers)
        self.call(ROOT, maker, arguments, number)
        return Handle(number)

    def describe(self) -> dict[str, Any]:
        """Return rank 0's description of its hardware and settings, which was fetched at the start."""
        return self._description

    def choose_engine(self) -> tuple[str, str]:
        """Return the sampling engine that rank 0 chooses on its node, and the reason."""
        return self.call(ROOT, "choose_engine")

    def policy(self, spec: PolicySpec, beside: ShardedPolicy | None) -> ShardedPolicy:
        """Build a causal model on the ranks. `beside` is ignored, so LoRA models do not share a base."""
        return ShardedPolicy(self, "policy", spec)

    def learner(
        self, model: ShardedPolicy, stored_optimizer: Path | None, make_critic: MakeCritic
    ) -> Learner:
        """Give the model an optimizer on every rank, with the state in `stored_optimizer` if given."""
        return ShardedLearner(self, model, stored_optimizer, make_critic)

    def reward_model(self, spec: RewardModelSpec) -> ShardedRewardModel:
        """Build a reward model or a frozen classifier, sharded over the ranks."""
        return ShardedRewardModel(self, "reward_model", spec)

    def sampler(self, model: ShardedPolicy, spec: Callable[[], SamplerSpec]) -> Sampler:
        """Return the sampler pool, which starts on first use. Its next sync takes the weights of `model`."""
        if self._samplers is None:
            self._samplers = SamplerPool(self.workers, spec())
        self._samplers.source = model.handle
        return self._samplers

    def make_room(self) -> None:
        """Put the samplers to sleep, if they share the ranks' GPUs."""
        if self._samplers is not None:
            self._samplers.sleep()

    def close(self) -> None:
        """Stop all workers, and release their resources."""
        self.workers.close()
