"""Several samplers as one. Each takes whole groups, and all get the same stream of weights."""

from collections.abc import Sequence
from typing import Any

from grpo_flow.grpo_stages.engines.host import SamplerBlueprint
from grpo_flow.grpo_stages.engines.protocols import Completion, Decoding, Request
from grpo_flow.grpo_stages.engines.ranks import balance_groups
from grpo_flow.grpo_stages.scaling.actor import ROOT, Call, Handle
from grpo_flow.grpo_stages.scaling.workers import Workers

PIECE_BYTES = 2**27


class SamplerPool:
    source: Handle  # The sharded model whose weights the next sync takes.

    def __init__(self, workers: Workers, blueprint: SamplerBlueprint) -> None:
        self.name = blueprint.engine
        self._workers = workers
        self._shares_gpus = workers.has_gpus and workers.runtime.shares_devices
        self._asleep = False
        self._digest: str | None = None
        self._tell_ranks("release_cache")
        workers.start_samplers(blueprint)

    def _tell_ranks(self, name: str, *arguments: Any) -> None:
        self._workers.gather(self._workers.ask_ranks(Call(ROOT, name, arguments)))

    def _tell_samplers(self, name: str) -> None:
        self._workers.gather([actor.call.remote(Call(ROOT, name)) for actor in self._workers.samplers])

    def _pass_piece(self) -> bool:
        """From rank 0 to every sampler, and not through this process. Returns whether more may come."""
        piece, *helping = self._workers.ask_ranks(Call(ROOT, "next_piece"))
        taking = [actor.take.remote(piece) for actor in self._workers.samplers]
        return self._workers.gather([*taking, *helping])[0]

    def sync(self, digest: str) -> None:
        if self._asleep:
            self._tell_ranks("release_cache")
            self._tell_samplers("wake")
            self._asleep = False
        if digest == self._digest:
            return
        self._digest = None
        self._tell_ranks("open_stream", self.source, self.name, PIECE_BYTES)
        self._tell_samplers("begin_update")
        while self._pass_piece():
            pass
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
            self._tell_samplers("sleep")
            self._asleep = True

    def close(self) -> None:
        """Its actors end with the ranks'."""
