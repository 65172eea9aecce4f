"""Several sampler replicas used as one. Each takes whole groups, and all get the same stream of weights."""

from collections.abc import Sequence
from functools import partial

from ..engines.devices.ranks import balance_groups
from ..engines.host import SamplerSpec
from ..engines.protocols import Completion, Decoding, Request
from .actor import Handle
from .broadcast import GroupAddress
from .layout import weight_routes
from .workers import Workers


class SamplerPool:
    """A `Sampler` that starts the replicas on Ray and divides each batch among them."""

    source: Handle  # The sharded model whose weights the next sync takes.

    def __init__(self, workers: Workers, spec: SamplerSpec) -> None:
        self._engine = spec.engine
        self._workers = workers
        self._shares_gpus = workers.has_gpus and workers.runtime.shares_devices
        self._asleep = False
        self._digest: str | None = None
        self._release_cache()
        workers.start_samplers(spec)
        self._connect()

    def _connect(self) -> None:
        workers, address = self._workers, partial(GroupAddress, self._workers.rendezvous)
        senders, receivers = weight_routes(workers.runtime)
        sending = workers.ask_ranks("connect", {rank: address(member) for rank, member in senders.items()})
        workers.gather(
            sending + workers.ask_samplers("connect", [list(map(address, own)) for own in receivers])
        )

    def _release_cache(self) -> None:
        self._workers.gather(self._workers.ask_ranks("release_cache"))

    def sync(self, digest: str) -> None:
        """Broadcast the weights of `source` to all replicas, unless they already have this digest."""
        if digest == self._digest:
            return
        if self._asleep:
            self._release_cache()
        self._asleep, self._digest = False, None
        sending = self._workers.ask_ranks("send_weights", self.source, self._engine)
        self._workers.gather([*sending, *self._workers.ask_samplers("receive_weights")])
        self._digest = digest

    def weights_digest(self) -> str | None:
        """Return the digest of the replicas' weights, or None if they need a sync."""
        return self._digest

    def sample(self, requests: Sequence[Request], decoding: Decoding) -> list[Completion]:
        """Divide the requests among the replicas by prompt, and return the completions in request order."""
        lengths = [request.max_new_tokens or decoding.max_new_tokens for request in requests]
        shares = balance_groups(
            [request.prompt_ids for request in requests], lengths, self._workers.runtime.samplers
        )
        batches = [[requests[index] for index in share] for share in shares]
        answers = self._workers.ask_samplers("sample", batches, [decoding] * len(shares))
        completions: dict[int, Completion] = {}
        for share, own in zip(shares, self._workers.gather(answers), strict=True):
            completions.update(zip(share, own, strict=True))
        return [completions[index] for index in range(len(requests))]

    def sleep(self) -> None:
        """Free the replicas' GPU memory until the next sync, if they share the ranks' GPUs."""
        if self._shares_gpus and not self._asleep:
            self._asleep, self._digest = True, None  # vLLM drops its weights.
            self._workers.gather(self._workers.ask_samplers("sleep"))
