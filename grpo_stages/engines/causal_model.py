"""Per-token log-probs from any Hugging Face causal model, without holding a batch's logits."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from grpo_flow.grpo_stages.engines.adapters import merged_weights, trainable
from grpo_flow.grpo_stages.engines.compute import Compute
from grpo_flow.grpo_stages.engines.micro_batches import padded_batches, tree_batches
from grpo_flow.grpo_stages.engines.output_head import OutputHead
from grpo_flow.grpo_stages.engines.protocols import Episode, TokenLoss
from grpo_flow.grpo_stages.engines.token_logprobs import token_logprobs
from grpo_flow.grpo_stages.engines.tree_check import enable_trees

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
        self.head = OutputHead(module, compute.device)
        # Why batches are padded rather than packed into prefix trees, if they are.
        self.obstacle_to_trees = enable_trees(module, self._hidden_states)

    def _hidden_states(self, **inputs: Any) -> Tensor:
        return self.head.hidden_states(**inputs, use_cache=False)[0]

    @torch.no_grad()
    def take_weights_of(self, other: "CausalModel") -> None:
        theirs = trainable(other.module)
        for name, parameter in trainable(self.module).items():
            parameter.copy_(theirs[name])

    def named_weights(self) -> Iterable[tuple[str, Tensor]]:
        """Named as in a checkpoint, and with a tied head, which `named_parameters` would leave out."""
        if self.adapted is not None:  # One at a time, so that there is never a merged copy of them all.
            return (
                pair
                for name, weight in merged_weights(self.module)
                for pair in revert_weight_conversion(self.module, {name: weight}).items()
            )
        return revert_weight_conversion(self.module, self.module.state_dict()).items()

    def _micro_batches(self, episodes: Sequence[Episode], token_budget: int) -> Iterator[Predictions]:
        device = self.compute.device
        sequences = [[*episode.prompt_ids, *episode.completion_ids[:-1]] for episode in episodes]
        starts = [0, *accumulate(len(episode.completion_ids) for episode in episodes)]
        batches = padded_batches if self.obstacle_to_trees else tree_batches
        for batch in batches(sequences, token_budget, device):
            nodes: list[int] = []
            targets: list[int] = []
            places: list[int] = []
            for index, path in batch.paths.items():
                nodes += path[len(episodes[index].prompt_ids) - 1 :]
                targets += episodes[index].completion_ids
                places += range(starts[index], starts[index + 1])
            with self.compute.autocast():
                hidden = self._hidden_states(**batch.inputs).flatten(0, 1)
            needed, rows = torch.tensor(nodes).unique(return_inverse=True)
            yield Predictions(
                hidden.index_select(0, needed.to(device)), rows, torch.tensor(targets), torch.tensor(places)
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
        result = torch.empty(sum(len(episode.completion_ids) for episode in episodes))
        for batch in self._micro_batches(episodes, token_budget):
            for logprobs, places in self._chunks(batch, temperature):
                result[places] = logprobs
        return result

    def backward(
        self, episodes: Sequence[Episode], loss: TokenLoss, temperature: float, token_budget: int
    ) -> Tensor:
        """Add the loss's gradient to the parameters'. Returns the log-probs."""
        result = torch.empty(sum(len(episode.completion_ids) for episode in episodes))
        for batch in self._micro_batches(episodes, token_budget):
            # Each chunk goes back through the head at once, so its logits are neither kept nor recomputed.
            cut = batch.hidden.detach().requires_grad_()
            for logprobs, places in self._chunks(batch._replace(hidden=cut), temperature):
                loss(logprobs, places).backward()
                result[places] = logprobs.detach()
            batch.hidden.backward(cut.grad)
        return result
