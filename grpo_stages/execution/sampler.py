"""Sampling from the run's policies, with a check that the sampler really holds their weights."""

from functools import cached_property
from typing import TYPE_CHECKING

from ...storage import Address, Artifact, GrpoFlowError
from ...storage.files import hash_value
from ...storage.unfinished import UnfinishedWork
from ..core.log import log
from ..engines.protocols import Completion, Decoding, Request
from ..engines.sampling.sampler_check import describe_gap, max_gap, sampled_gap
from ..stages.pinned import PinnedInputs
from .hosting import Hosting
from .policies import PolicyCache

if TYPE_CHECKING:
    from ..engines.host import SamplerSpec


class CheckedSampler:
    """The `PolicySampler` service, which compares the sampler's log-probs with the policy's.

    The `update` stage makes that check on every step's batch. This class makes it where that would be too
    late: on the sampler's first use, and for the stages at a round's end. It also makes it for a truncated
    distribution, whose log-probs `update` does not compute.
    """

    def __init__(self, hosting: Hosting, pinned: PinnedInputs, policies: PolicyCache) -> None:
        self._hosting = hosting
        self._pinned = pinned
        self._policies = policies
        self.checked_digest: str | None = None  # The digest of the weights in the last check.
        self.rebuilt_digest: str | None = None  # The digest sampled from, if it is not the recorded one.
        self.sampled_tokens = 0  # In the running stage.
        self.work: UnfinishedWork | None = (
            None  # Where a stage that may fail after sampling keeps its samples.
        )

    @cached_property
    def engine(self) -> str:
        """The name of the engine that samples. The reason for the choice is logged once."""
        engine, reason = self._hosting.host.choose_engine()
        log.info("Sampling with %s, because %s.", engine, reason)
        return engine

    def _spec(self) -> "SamplerSpec":
        from ..engines.host import SamplerSpec

        model, runtime = self._pinned.model, self._hosting.runtime
        source = self._hosting.specs.policy(model).source if runtime.uses_ray else None
        longest = self._pinned.longest_prompt + runtime.max_new_tokens
        return SamplerSpec(self.engine, source, model.folder("tokenizer"), longest)

    def complete(
        self, address: Address, policy: Artifact, requests: list[Request], decoding: Decoding, is_frozen: bool
    ) -> tuple[list[Completion], str | None]:
        """Return the completions and the digest of their weights, from an earlier attempt if it kept them."""
        key = self.work and hash_value([policy.id, requests, repr(decoding), is_frozen])
        if self.work and key and (kept := self.work.find(key)):
            completions, digest = [Completion(*each) for each in kept[0]], kept[1]
        else:
            completions, digest = self._sample(address, policy, requests, decoding, is_frozen)
            if self.work and key:
                self.work.add({key: [completions, digest]})
        self.sampled_tokens += sum(len(each.ids) for each in completions)
        return completions, digest

    def _sample(
        self, address: Address, policy: Artifact, requests: list[Request], decoding: Decoding, is_frozen: bool
    ) -> tuple[list[Completion], str | None]:
        host, runtime = self._hosting.host, self._hosting.runtime
        recorded = policy.summary.get("weights_digest")
        if is_frozen:
            model = self._policies.frozen(policy, "starting")
            wanted = recorded or model.weights_digest()
        else:
            live = self._policies.live(policy)
            model, wanted = live.model, live.learner.weights_digest()
        if recorded not in (None, wanted):
            self.rebuilt_digest = wanted
        sampler = host.sampler(model, self._spec)
        sampler.sync(wanted)
        completions, digest = sampler.sample(requests, decoding), sampler.weights_digest()
        is_unchecked_later = address.step is None or decoding.truncation is not None
        is_due = self.checked_digest is None or (is_unchecked_later and self.checked_digest != digest)
        if requests and is_due:
            host.make_room()
            gap = sampled_gap(
                model,
                requests,
                completions,
                decoding.temperature,
                runtime.learner.token_budget,
                decoding.truncation,
            )
            if gap > (limit := max_gap(runtime.max_logprob_gap, self._hosting.precision)):
                raise GrpoFlowError(describe_gap(gap, limit, f"{address} was not committed."))
            self.checked_digest = digest
        return completions, digest
