"""Sampling from the run's policies, with a check that the sampler really holds their weights."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, NamedTuple

from ...storage import Address, Artifact, GrpoFlowError
from ...storage.files import hash_value
from ...storage.unfinished import UnfinishedWork
from ..core.log import log
from ..engines.protocols import Completion, Decoding, Request, Sampler
from ..engines.sampling.sampler_check import CHECKED_ROLLOUTS, describe_gap, max_gap, sampled_gap
from ..stages.pinned import PinnedInputs
from ..stages.protocols import WithModels
from .hosting import Hosting
from .policies import PolicyCache

if TYPE_CHECKING:
    from ..engines.host import Policy, SamplerSpec

# With a lag every batch is checked here, so the check is smaller than the first.
LAGGED_ROLLOUTS, PROBE_TOKENS = 2, 16


class Sampled(NamedTuple):
    """Completions, with the sampler that made them."""

    completions: list[Completion]
    sampler: Sampler
    rebuilt_digest: str | None  # The digest sampled from, if it is not the recorded one.


class Samplers:
    """Starts the run's sampler, gives it a policy's weights, and checks that it has them."""

    def __init__(self, hosting: Hosting, pinned: PinnedInputs, policies: PolicyCache) -> None:
        self._hosting = hosting
        self._pinned = pinned
        self._policies = policies
        self.checked_digest: str | None = None  # The digest of the weights in the last check.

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

    def _synced(self, policy: Artifact, is_frozen: bool) -> tuple[Sampler, "Policy", str]:
        """Return the sampler with the policy's weights, the model that they came from, and their digest."""
        if is_frozen:
            model = self._policies.frozen(policy, "starting")
            digest = policy.summary.get("weights_digest") or model.weights_digest()
        else:
            live = self._policies.live(policy)
            model, digest = live.model, live.learner.weights_digest()
        sampler = self._hosting.host.sampler(model, self._spec)
        sampler.sync(digest)
        return sampler, model, digest

    def _rollouts_to_check(self, address: Address, decoding: Decoding, digest: str | None) -> int:
        """Return how many of a batch's rollouts to check now.

        The `update` stage checks every step's batch. That would be too late on the sampler's first use, and
        for the stages at a round's end. It cannot check a truncated distribution or an older policy's batch.
        """
        if self.checked_digest is None:
            return CHECKED_ROLLOUTS
        if self.checked_digest == digest:
            return 0
        if address.step is None or decoding.truncation is not None:
            return CHECKED_ROLLOUTS
        return LAGGED_ROLLOUTS if self._hosting.runtime.lag else 0

    def sample(
        self, address: Address, policy: Artifact, requests: list[Request], decoding: Decoding, is_frozen: bool
    ) -> Sampled:
        """Sample from a policy. Raise an error if the sampler's log-probs are not close to the policy's."""
        sampler, model, wanted = self._synced(policy, is_frozen)
        completions, digest = sampler.sample(requests, decoding), sampler.weights_digest()
        if requests and (count := self._rollouts_to_check(address, decoding, digest)):
            runtime = self._hosting.runtime
            self._hosting.host.make_room()
            budget, temperature = runtime.learner.token_budget, decoding.temperature
            gap = sampled_gap(model, requests, completions, temperature, budget, decoding.truncation, count)
            if gap > (limit := max_gap(runtime.max_logprob_gap, self._hosting.precision)):
                raise GrpoFlowError(describe_gap(gap, limit, f"{address} was not committed."))
            self.checked_digest = digest
        is_rebuilt = policy.summary.get("weights_digest") not in (None, wanted)
        return Sampled(completions, sampler, wanted if is_rebuilt else None)


@dataclass
class CheckedSampler:
    """The `PolicySampler` service of one stage."""

    samplers: Samplers
    work: UnfinishedWork | None = None  # Where a stage that may fail after sampling keeps its samples.
    with_models: WithModels | None = None  # It is given if the policy is trained while this stage samples.
    rebuilt_digest: str | None = None
    sampled_tokens: int = 0
    _probed: Sampler | None = None

    @property
    def engine(self) -> str:
        """The name of the engine that samples."""
        return self.samplers.engine

    def complete(
        self, address: Address, policy: Artifact, requests: list[Request], decoding: Decoding, is_frozen: bool
    ) -> tuple[list[Completion], str | None]:
        """Return the completions and the digest of their weights, from an earlier attempt if it kept them."""
        if self.with_models and requests and not self._probed:
            # The learner will move on, so the sampler takes its weights now, and a few tokens are checked.
            probes = [
                each._replace(max_new_tokens=min(PROBE_TOKENS, each.max_new_tokens or PROBE_TOKENS))
                for each in requests[:: -(-len(requests) // LAGGED_ROLLOUTS)]
            ]
            probe = partial(self.samplers.sample, address, policy, probes, decoding, is_frozen)
            _, self._probed, self.rebuilt_digest = self.with_models(probe)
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
        if self._probed:
            return self._probed.sample(requests, decoding), self._probed.weights_digest()
        completions, sampler, self.rebuilt_digest = self.samplers.sample(
            address, policy, requests, decoding, is_frozen
        )
        return completions, sampler.weights_digest()
