"""Several samplers as one. Each takes whole groups, and all get the same stream of weights."""

from collections.abc import Sequence
from typing import Any

from ..engines.devices.ranks import balance_groups
from ..engines.host import SamplerSpec
from ..engines.protocols import Completion, Decoding, Request
from .actor import ROOT, Call, Handle
from .broadcast import GroupAddress
from .layout import weight_routes
from .workers import Workers


class SamplerPool:
    source: Handle  # The sharded model whose weights the next sync takes.

    def __init__(self, workers: Workers, spec: SamplerSpec) -> None:
        self.name = spec.engine
        self._workers = workers
        self._shares_gpus = workers.has_gpus and workers.runtime.shares_devices
        self._asleep = False
        self._digest: str | None = None
        self._release_cache()
        workers.start_samplers(spec)
        self._connect()

    def _connect(self) -> None:
        workers = self._workers
        senders, receivers = weight_routes(workers.runtime)
        sending = {rank: GroupAddress(workers.rendezvous, member) for rank, member in senders.items()}
        receiving = [
            actor.call.remote(
                Call(ROOT, "connect", [[GroupAddress(workers.rendezvous, each) for each in members]])
            )
            for actor, members in zip(workers.samplers, receivers, strict=True)
        ]
        workers.gather([*workers.ask_ranks(Call(ROOT, "connect", [sending])), *receiving])

    def _release_cache(self) -> None:
        self._workers.gather(self._workers.ask_ranks(Call(ROOT, "release_cache")))

    def _ask_samplers(self, name: str) -> list[Any]:
        return [actor.call.remote(Call(ROOT, name)) for actor in self._workers.samplers]

    def sync(self, digest: str) -> None:
        if digest == self._digest:
            return
        if self._asleep:
            self._release_cache()
        self._asleep, self._digest = False, None
        sending = self._workers.ask_ranks(Call(ROOT, "send_weights", [self.source, self.name]))
        self._workers.gather([*sending, *self._ask_samplers("receive_weights")])
        self._digest = digest

    def weights_digest(self) -> str | None:
        return self._digest

    def sample(self, requests: Sequence[Request], decoding: Decoding) -> list[Completion]:
        samplers = self._workers.samplers
        lengths = [request.max_new_tokens or decoding.max_new_tokens for request in requests]
        shares = balance_groups([request.prompt_ids for request in requests], lengths, len(samplers))
        answers = [
            actor.call.remote(Call(ROOT, "sample", [[requests[index] for index in share], decoding]))
            for actor, share in zip(samplers, shares, strict=True)
        ]
        completions: dict[int, Completion] = {}
        for share, own in zip(shares, self._workers.gather(answers), strict=True):
            completions.update(zip(share, own, strict=True))
        return [completions[index] for index in range(len(requests))]

    def sleep(self) -> None:
        if self._shares_gpus and not self._asleep:
            self._asleep, self._digest = True, None  # vLLM drops its weights.
            self._workers.gather(self._ask_samplers("sleep"))

    def close(self) -> None:
        """Its actors end with the ranks'."""
