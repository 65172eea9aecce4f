"""The engines on this machine's device, for gpu_probes.py: their errors, and where their time goes."""

import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from grpo_flow.grpo_stages.algorithms.losses import SftLoss
from grpo_flow.grpo_stages.engines.devices.compute import Compute
from grpo_flow.grpo_stages.engines.models.loading import ModelSource
from grpo_flow.grpo_stages.engines.options import AdamWOptions, LearnerOptions
from grpo_flow.grpo_stages.engines.protocols import Decoding, Episode, Request
from grpo_flow.grpo_stages.engines.sampling.torch_sampler import TorchSampler
from grpo_flow.grpo_stages.engines.specs import PolicySpec
from grpo_flow.grpo_stages.engines.training.learner import TorchLearner

TOKEN_BUDGET = 4096
PROFILED_TOKENS = 18  # A profile of a whole output's would take minutes to read.


def make_episodes(groups: int, size: int, new_tokens: int) -> list[Episode]:
    generator = random.Random(0)

    def tokens(most: int) -> list[int]:
        return generator.choices(range(1, 300), k=generator.randint(most // 3, most))

    prompts = [[*range(1, 31), *tokens(110)] for _ in range(groups)]
    return [Episode(prompt, tokens(new_tokens)) for prompt in prompts for _ in range(size)]


def loss_of(episodes: list[Episode]) -> SftLoss:
    return SftLoss(torch.linspace(-1, 2, sum(len(each.completion_ids) for each in episodes)))


class Errors(NamedTuple):
    precision: str
    batching: str
    logprobs: float
    gradient: float
    plain_logprobs: float  # Those of plain transformers in the same precision.
    plain_gradient: float

    @property
    def is_close(self) -> bool:
        """As close as rounding allows, or within a few times what transformers loses to it."""
        return self.logprobs < max(1e-4, 3 * self.plain_logprobs) and self.gradient < max(
            1e-3, 3 * self.plain_gradient
        )


def _gradient(module: Any) -> Tensor:
    return torch.cat([parameter.grad.flatten() for parameter in module.parameters()])


def _plain(folder: Path, episodes: list[Episode], compute: Compute) -> tuple[Tensor, Tensor]:
    module = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(compute.device)
    parts = []
    for prompt, completion, _ in episodes:
        ids = torch.tensor([*prompt, *completion], device=compute.device)
        with compute.autocast():
            logits = module(ids[None], use_cache=False).logits[0, len(prompt) - 1 : -1]
        parts.append(logits.float().log_softmax(-1).gather(1, ids[len(prompt) :, None])[:, 0].cpu())
    loss_of(episodes)(logprobs := torch.cat(parts)).backward()
    return logprobs.detach(), _gradient(module)


def against_transformers(folder: Path, new_tokens: int) -> Iterator[Errors]:
    episodes = make_episodes(2, 3, min(new_tokens, 200))
    exact = _plain(folder, episodes, Compute.choose(LearnerOptions(precision="float32")))

    def errors(logprobs: Tensor, gradient: Tensor) -> tuple[float, float]:
        return (logprobs - exact[0]).abs().mean().item(), (
            (gradient - exact[1]).norm() / exact[1].norm()
        ).item()

    for precision in ("float32", "bfloat16"):
        compute = Compute.choose(LearnerOptions(precision=precision))
        plain = errors(*_plain(folder, episodes, compute))
        for batching in ("tree", "padded"):
            model = PolicySpec(ModelSource(str(folder))).build(replace(compute, batching=batching))
            logprobs = model.backward(episodes, loss_of(episodes), 1.0, TOKEN_BUDGET)
            yield Errors(precision, batching, *errors(logprobs, _gradient(model.module)), *plain)


def _profile(work: Callable[[], object], on_gpu: bool) -> str:
    work()  # The first call also loads kernels.
    with torch.profiler.profile() as profiler:
        work()
        if on_gpu:
            torch.cuda.synchronize()
    events = profiler.key_averages()
    launches, waits = (
        sum(each.count for each in events if word in each.key) for word in ("Launch", "Synchronize")
    )
    order = "self_device_time_total" if on_gpu else "self_cpu_time_total"
    table = events.table(sort_by=order, row_limit=12, max_name_column_width=40)
    return f"{launches} kernel launches and {waits} waits of the host.\n{table}" if on_gpu else table


def profiles(folder: Path, prompts: int, new_tokens: int) -> Iterator[tuple[str, str]]:
    """A title and a table for each part of a step."""
    model = PolicySpec(ModelSource(str(folder))).build(Compute.choose(LearnerOptions()))
    learner, sampler, on_gpu = TorchLearner(model), TorchSampler(model, TOKEN_BUDGET), model.compute.on_gpu
    requests = [Request(each.prompt_ids, seed) for seed, each in enumerate(make_episodes(prompts, 8, 3))]
    decoding, episodes = Decoding(PROFILED_TOKENS, 1.0, (0,)), make_episodes(2, 8, new_tokens)

    def update() -> None:
        learner.backward(episodes, loss_of(episodes), 1.0, TOKEN_BUDGET)
        learner.step(AdamWOptions(), 0.0)
        learner.weights_digest()

    title = f"The torch sampler: {PROFILED_TOKENS} tokens for {len(requests)} rollouts"
    yield title, _profile(lambda: sampler.sample(requests, decoding), on_gpu)
    yield f"An update on {len(episodes)} rollouts", _profile(update, on_gpu)
