"""Per-token log-probs from any Hugging Face causal model, without holding a batch's logits."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.core_model_loading import revert_weight_conversion

from grpo_flow.grpo_stages.engines.compute import Compute
from grpo_flow.grpo_stages.engines.micro_batches import padded_batches, tree_batches
from grpo_flow.grpo_stages.engines.output_head import OutputHead
from grpo_flow.grpo_stages.engines.protocols import Episode
from grpo_flow.grpo_stages.engines.tree_check import obstacle_to_trees

LOGITS_PER_CHUNK = 2**25  # 128 MB in float32.


class CausalModel:
    def __init__(self, module: Any, compute: Compute) -> None:
        compute.place(module)
        self.module = module
        self.compute = compute
        self.head = OutputHead(module, compute.device)

    @cached_property
    def obstacle_to_trees(self) -> str | None:
        """Why batches are padded rather than packed into prefix trees, if they are."""
        return obstacle_to_trees(self.module.config, self.head)

    def frozen_copy(self) -> "CausalModel":
        module = type(self.module)(self.module.config)
        module.load_state_dict(self.module.state_dict())
        return CausalModel(module, self.compute)

    def named_weights(self) -> Iterable[tuple[str, Tensor]]:
        """Named as in a checkpoint, and with a tied head, which `named_parameters` would leave out."""
        return revert_weight_conversion(self.module, self.module.state_dict()).items()

    def _chunk_logprobs(self, hidden: Tensor, rows: Tensor, targets: Tensor, temperature: float) -> Tensor:
        """Token i is `targets[i]`, predicted from `hidden[rows[i]]`. A branching node predicts several."""
        with self.compute.autocast():
            logits = self.head.logits(hidden)  # [nodes, vocabulary]
        logprobs = (logits.float() / temperature).log_softmax(-1)
        return logprobs.flatten().index_select(0, rows * logprobs.shape[1] + targets)

    def _token_logprobs(self, hidden: Tensor, nodes: Tensor, targets: Tensor, temperature: float) -> Tensor:
        needed, rows = nodes.unique(return_inverse=True)
        size = max(1, LOGITS_PER_CHUNK // self.head.vocabulary_size)
        pieces, places = [], []
        for number, chunk in enumerate(hidden.index_select(0, needed).split(size)):
            place = (rows // size == number).nonzero()[:, 0]
            arguments = (chunk, rows[place] - number * size, targets[place], temperature)
            # Backward recomputes each chunk's logits, unless one chunk is all there is to hold.
            if len(needed) > size and torch.is_grad_enabled():
                pieces.append(checkpoint(self._chunk_logprobs, *arguments, use_reentrant=False))
            else:
                pieces.append(self._chunk_logprobs(*arguments))
            places.append(place)
        return torch.cat(pieces).index_select(0, torch.cat(places).argsort())

    def micro_batch_logprobs(
        self, episodes: Sequence[Episode], temperature: float, token_budget: int
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """For each micro-batch, its tokens' log-probs and their places among the batch's, on the CPU."""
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
                hidden = self.head.hidden_states(**batch.inputs, use_cache=False)[0].flatten(0, 1)
            logprobs = self._token_logprobs(
                hidden, torch.tensor(nodes, device=device), torch.tensor(targets, device=device), temperature
            )
            yield logprobs.cpu(), torch.tensor(places)

    @torch.no_grad()
    def logprobs(self, episodes: Sequence[Episode], temperature: float, token_budget: int) -> Tensor:
        result = torch.empty(sum(len(episode.completion_ids) for episode in episodes))
        for logprobs, places in self.micro_batch_logprobs(episodes, temperature, token_budget):
            result[places] = logprobs
        return result
