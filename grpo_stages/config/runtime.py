"""The settings that say how and where stages are computed."""

import os
from typing import Literal, Self

from ...storage import Address, UserError
from .fields import Section
from .root import Config
from .sections.hardware import Learner, Ray
from .sections.sampling import Vllm


class EarlierRounds(Section):
    """What a run had done when its settings last changed. Steps, prompts and budgets count on from there."""

    next_round: int = 0  # The first that has the present settings.
    steps: int = 0
    prompts: int = 0  # Those that the steps took.
    budgeted_rollouts: int = 0  # Those that were sampled under `labels`.
    questions: int = 0  # Those that a judge answered outside the `label` stage.

    def steps_done(self, address: Address, steps_per_round: int) -> int:
        """Return how many steps of the whole run are complete once this step, or this round, is."""
        rounds = address.round - (address.step is not None) - max(0, self.next_round - 1)
        return self.steps + rounds * steps_per_round + (address.step or 0)


class Runtime(Section):
    """How stages are computed, and where in the run they stand. No fingerprint covers it."""

    learner: Learner
    engine: Literal["auto", "vllm", "torch"]
    vllm: Vllm
    max_logprob_gap: float | None
    planned_steps: int
    max_new_tokens: int
    replicas: int | None = None
    sampler_devices: Literal["auto", "shared", "own"] = "auto"
    ray: Ray = Ray()
    max_temperature: float = 1.0  # The highest that training or evaluation samples with.
    prompts_per_step: int = 0
    earlier: EarlierRounds = EarlierRounds()
    lag: int = 0

    @classmethod
    def of(cls, config: Config, rounds: int = 0) -> Self:
        """Take these settings from a config. `rounds` is the number of rounds that are planned."""
        sampling = config.sampling
        evaluated = config.evaluation.temperature if config.evaluation.samples else None
        return cls(
            learner=config.learner,
            engine=sampling.engine,
            vllm=sampling.vllm,
            max_logprob_gap=sampling.max_logprob_gap,
            planned_steps=rounds * config.steps_per_round,
            max_new_tokens=sampling.max_new_tokens,
            replicas=sampling.replicas,
            sampler_devices=sampling.devices,
            ray=config.ray,
            max_temperature=max(sampling.temperature, evaluated or 0),
            prompts_per_step=config.groups_per_step,
            lag=config.overlap.lag,
        )

    @property
    def uses_ray(self) -> bool:
        """Whether the models run in Ray's workers, and not in this process."""
        is_spread = max(self.learner.processes, self.vllm.tensor_parallel_size) > 1
        return is_spread or bool(self.replicas or self.ray.address) or self.sampler_devices == "own"

    @property
    def samplers(self) -> int:
        """The number of samplers. By default it is as many as fit on the learner's devices, or else 1."""
        return self.replicas or max(1, self.learner.processes // self.vllm.tensor_parallel_size)

    @property
    def shares_devices(self) -> bool:
        """Whether the samplers take turns with the learner on its devices."""
        ranks, width = self.learner.processes, self.vllm.tensor_parallel_size
        return self.sampler_devices != "own" and ranks % width == 0 and self.samplers * width <= ranks

    @property
    def samples_while_training(self) -> bool:
        """Whether the samplers can work on a later step, on devices of their own, while the ranks train."""
        return self.lag > 0 and self.uses_ray and not self.shares_devices

    def check(self) -> None:
        """Raise a `UserError` if these settings contradict each other."""
        if self.sampler_devices == "shared" and not self.shares_devices:
            raise UserError(
                "To share devices, learner.processes must be a multiple of "
                "sampling.vllm.tensor_parallel_size, and at least that size times sampling.replicas. "
                "Change those, or set sampling.devices=own."
            )
        if self.engine == "torch" and self.vllm.tensor_parallel_size > 1:
            raise UserError(
                "The torch sampler has no tensor parallelism. Remove sampling.vllm.tensor_parallel_size."
            )
        if self.learner.offload and self.uses_ray:
            raise UserError("learner.offload does not act on Ray's workers. Set it to false.")

    def for_reading(self, processes: int | None) -> Self:
        """Return the runtime for an audit or an export, on `processes` ranks or, with None, in this process.

        An audit or an export samples nothing, and never joins a cluster that the run folder names.
        """
        if processes is not None and processes < 1:
            raise UserError(f"Cannot compute on {processes} processes. Give 1 or more.")
        learner = {
            "processes": processes or 1,
            "device": "cpu" if self.learner.device == "cpu" else "auto",  # This machine may have no GPU.
            "offload": self.learner.offload and processes is None,
        }
        return type(self)(
            **self.model_dump(
                include={
                    "max_logprob_gap",
                    "planned_steps",
                    "max_new_tokens",
                    "max_temperature",
                    "prompts_per_step",
                    "earlier",
                }
            ),
            learner=self.learner.model_copy(update=learner),
            engine="torch",
            vllm=Vllm(),
            replicas=processes,
            ray=Ray(cpus_per_worker=min(self.ray.cpus_per_worker, os.cpu_count() or 1)),
        )
