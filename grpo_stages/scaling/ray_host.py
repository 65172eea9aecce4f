"""The protocols, as the training process sees them when the models live in Ray's actors."""

import weakref
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any

from torch import Tensor

from ..config.runtime import Runtime
from ..engines.host import SamplerSpec
from ..engines.options import AdamWOptions
from ..engines.protocols import Episode, Example, FitsInBatches, Learner, Sampler, TokenLoss, WithCritic
from ..engines.reward_text import Ids, RewardEncoder
from ..engines.specs import PolicySpec, RewardModelSpec
from .actor import ROOT, Call, Handle
from .sampler_pool import SamplerPool
from .workers import Workers


class Held:
    """An object that every rank holds its part of. They let go of it when this is dropped."""

    def __init__(self, host: "RayHost", maker: str, *arguments: Any) -> None:
        self._host = host
        self.handle = host.keep(maker, arguments)
        weakref.finalize(self, host.dropped.append, self.handle.number)

    def _call(self, name: str, *arguments: Any) -> Any:
        return self._host.call(self.handle.number, name, arguments)


class ShardedReference(Held):
    def logprobs(self, episodes: Sequence[Episode], temperature: float, token_budget: int) -> Tensor:
        return self._call("logprobs", episodes, temperature, token_budget)

    def weights_digest(self) -> str:
        return self._call("weights_digest")


class ShardedPolicy(ShardedReference):
    @property
    def obstacle_to_trees(self) -> str | None:
        return self._call("obstacle_to_trees")

    def take_weights_of(self, other: "ShardedPolicy") -> None:
        self._call("take_weights_of", other.handle)

    def offload(self) -> None:
        raise AssertionError("The config refuses learner.offload on Ray.")


class ShardedLearner(ShardedReference, WithCritic):
    def __init__(
        self, host: "RayHost", model: ShardedPolicy, stored: Path | None, critic: Callable[[], Learner] | None
    ) -> None:
        ShardedReference.__init__(self, host, "learner", model.handle, stored)
        WithCritic.__init__(self, critic)
        self.steps_begun = 0

    def backward(
        self, episodes: Sequence[Episode], loss: TokenLoss, temperature: float, token_budget: int
    ) -> Tensor:
        return self._call("backward", episodes, loss, temperature, token_budget)

    def step(self, optimizer: AdamWOptions, learning_rate: float) -> float:
        self.steps_begun += 1
        return self._call("step", optimizer, learning_rate)

    def save_weights(self, folder: Path) -> None:
        self._call("save_weights", folder)

    def save_optimizer(self, folder: Path) -> None:
        self._call("save_optimizer", folder)

    def reset_optimizer(self) -> None:
        self._call("reset_optimizer")


class ShardedRewardModel(Held, FitsInBatches):
    @cached_property
    def encoder(self) -> RewardEncoder:
        return self._call("encoder")

    def score(self, sequences: Sequence[Ids], token_budget: int) -> list[float]:
        return self._call("score", sequences, token_budget)

    def begin_fit(self, learning_rate: float) -> None:
        self._call("begin_fit", learning_rate)

    def fit_batch(self, batch: Sequence[Example], token_budget: int) -> tuple[float, float]:
        return self._call("fit_batch", batch, token_budget)

    def end_fit(self) -> None:
        self._call("end_fit")

    def save(self, folder: Path) -> None:
        self._call("save", folder)


class RayHost:
    def __init__(self, runtime: Runtime, run: Path) -> None:
        self.workers = Workers(runtime, run)
        # Sent with the next call, since a finalizer may run in the middle of one.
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
        dropped = [self.dropped.pop() for _ in range(len(self.dropped))]
        call = Call(target, name, arguments, keep_as, dropped, may_download=keep_as is not None)
        return self.workers.gather(self.workers.ask_ranks(call))[0]

    def keep(self, maker: str, arguments: Sequence[Any]) -> Handle:
        number = next(self._numbers)
        self.call(ROOT, maker, arguments, number)
        return Handle(number)

    def describe(self) -> dict[str, Any]:
        return self._description

    def choose_engine(self) -> tuple[str, str]:
        return self.call(ROOT, "choose_engine")

    def policy(self, spec: PolicySpec, beside: ShardedPolicy | None) -> ShardedPolicy:
        return ShardedPolicy(self, "policy", spec)

    def learner(
        self, model: ShardedPolicy, stored_optimizer: Path | None, make_critic: Callable[[], Learner] | None
    ) -> Learner:
        return ShardedLearner(self, model, stored_optimizer, make_critic)

    def reward_model(self, spec: RewardModelSpec) -> ShardedRewardModel:
        return ShardedRewardModel(self, "reward_model", spec)

    def sampler(self, model: ShardedPolicy, spec: Callable[[], SamplerSpec]) -> Sampler:
        if self._samplers is None:
            self._samplers = SamplerPool(self.workers, spec())
        self._samplers.source = model.handle
        return self._samplers

    def make_room(self) -> None:
        if self._samplers is not None:
            self._samplers.sleep()

    def close(self) -> None:
        self.workers.close()
