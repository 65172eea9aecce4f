"""Per-token log-probs from any Hugging Face causal model, without holding a batch's logits."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from grpo_flow.grpo_stages.engines.adapters import merged_weights, trainable
from grpo_flow.grpo_stages.engines.compute import Compute
from grpo_flow.grpo_stages.engines.digest import weights_digest
from grpo_flow.grpo_stages.engines.micro_batches import MicroBatch, padded_batches, tree_batches
from grpo_flow.grpo_stages.engines.offload import OffloadedWeights
from grpo_flow.grpo_stages.engines.output_head import OutputHead
from grpo_flow.grpo_stages.engines.protocols import Episode, TokenLoss
from grpo_flow.grpo_stages.engines.ranks import Ranks, balance_groups
from grpo_flow.grpo_stages.engines.token_logprobs import token_logprobs
from grpo_flow.grpo_stages.engines.tree_check import enable_trees
from grpo_flow.grpo_stages.engines.weight_stream import Weights, as_in_checkpoints, gathered

LOGITS_PER_CHUNK = 2**23  # 32 MB in float32.
GPU_CHUNK_FACTOR = 16  # Each chunk costs a pass over the head's gradient, which a GPU would wait for.


class Predictions(NamedTuple):
    """A micro-batch's completion tokens: token i is `targets[i]`, predicted from `hidden[rows[i]]`."""

    hidden: Tensor  # [nodes that predict a completion token, width]
    rows: Tensor
    targets: Tensor
    places: Tensor  # Among the tokens of the whole batch.


class CausalModel:
    def __init__(self, module: Any, compute: Compute, adapted: Any = None) -> None:
        """`adapted` is peft's wrapper of `module`, if that has LoRA adapters."""
        compute.place(module)
        self.adapted = adapted
        self.module = module
        self.compute = compute
        self.ranks = Ranks()
        self._on_device: AbstractContextManager[None] = nullcontext()
        self.head = OutputHead(module, compute.device)
        # Why batches are padded rather than packed into prefix trees, if they are.
        self.obstacle_to_trees = enable_trees(module, self._hidden_states)

    def move(self, compute: Compute, ranks: Ranks) -> None:
        """Follow a module that has been sharded."""
        self.compute, self.ranks = compute, ranks
        self.head.move(compute.device, ranks.is_sharded)

    def offload(self) -> None:
        """For a model that only ever gives log-probs. With LoRA its base is the policy's, and stays."""
        if self.adapted is None:
            self._on_device = OffloadedWeights(self.module, self.compute.device)

    def weights_digest(self) -> str:
        return weights_digest(self.module, self.ranks)

    def _hidden_states(self, **inputs: Any) -> Tensor:
        return self.head.hidden_states(**inputs, use_cache=False)[0]

    @torch.no_grad()
    def take_weights_of(self, other: "CausalModel") -> None:
        theirs = trainable(other.module)
        for name, parameter in trainable(self.module).items():
            parameter.copy_(theirs[name])

    def merged_weights(self) -> Weights:
        """With any adapters merged in, and with a tied head, which `named_parameters` would leave out."""
        return gathered(merged_weights(self.module))

    def named_weights(self) -> Weights:
        return as_in_checkpoints(self.module, self.merged_weights())

    def _micro_batches(self, episodes: Sequence[Episode], token_budget: int) -> Iterator[Predictions]:
        device, ranks = self.compute.device, self.ranks
        lengths = [len(episode.completion_ids) for episode in episodes]
        starts = [0, *accumulate(lengths)]
        mine = balance_groups([episode.prompt_ids for episode in episodes], lengths, ranks.count)[ranks.rank]
        sequences = [[*episodes[index].prompt_ids, *episodes[index].completion_ids[:-1]] for index in mine]
        batches = padded_batches if self.obstacle_to_trees else tree_batches

        def filler() -> MicroBatch:
            """It predicts no token, so its gradient is zero."""
            return next(batches([[0]], 1, device))._replace(paths={})

        for batch in ranks.in_step(batches(sequences, token_budget, device), filler):
            nodes: list[int] = []
            targets: list[int] = []
            places: list[int] = []
            for number, path in batch.paths.items():
                index = mine[number]
                nodes += path[len(episodes[index].prompt_ids) - 1 :]
                targets += episodes[index].completion_ids
                places += range(starts[index], starts[index + 1])
            with self.compute.autocast():
                hidden = ranks.forward(partial(self._hidden_states, **batch.inputs)).flatten(0, 1)
            needed, rows = torch.tensor(nodes or [0]).unique(return_inverse=True)
            yield Predictions(
                hidden.index_select(0, needed.to(device)),
                rows[: len(nodes)],
                *torch.tensor([targets, places], dtype=torch.long),
            )

    def _chunks(self, batch: Predictions, temperature: float) -> Iterator[tuple[Tensor, Tensor]]:
        """Log-probs, on the CPU, and their places, from one chunk of logits at a time."""
        device = self.compute.device
        logits = LOGITS_PER_CHUNK * (GPU_CHUNK_FACTOR if device.type == "cuda" else 1)
        count = math.ceil(len(batch.hidden) * self.head.vocabulary_size / logits)
        size = math.ceil(len(batch.hidden) / count)
        for start in range(0, len(batch.hidden), size):
            inside = (start <= batch.rows) & (batch.rows < start + size)
            rows, targets = (batch.rows[inside] - start).to(device), batch.targets[inside].to(device)
            with self.compute.autocast():
                logprobs = token_logprobs(
                    self.head.logits(batch.hidden[start : start + size]), rows, targets, temperature
                )
            yield logprobs.cpu(), batch.places[inside]

    @torch.no_grad()
    def logprobs(self, episodes: Sequence[Episode], temperature: float, token_budget: int) -> Tensor:
        result = torch.zeros(sum(len(episode.completion_ids) for episode in episodes))
        with self._on_device:
            for batch in self._micro_batches(episodes, token_budget):
                for logprobs, places in self._chunks(batch, temperature):
                    result[places] = logprobs
        return self.ranks.total(result)

    def backward(
        self, episodes: Sequence[Episode], loss: TokenLoss, temperature: float, token_budget: int
    ) -> Tensor:
        """Add the loss's gradient to the parameters'. Returns the log-probs."""
        result = torch.zeros(sum(len(episode.completion_ids) for episode in episodes))
        for batch in self._micro_batches(episodes, token_budget):
            # Each chunk goes back through the head at once, so its logits are neither kept nor recomputed.
            cut = batch.hidden.detach().requires_grad_()
            for logprobs, places in self._chunks(batch._replace(hidden=cut), temperature):
                loss(logprobs, places).backward()
                result[places] = logprobs.detach()
            batch.hidden.backward(cut.grad)
        return self.ranks.total(result)
