"""Per-token log-probs from any Hugging Face causal model, without holding a batch's logits."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....storage.errors import UserError
from ..devices.compute import Compute
from ..devices.offload import OffloadedWeights
from ..devices.ranks import Ranks, balance_groups
from ..devices.transfers import upload
from ..prefix_tree.micro_batches import MicroBatch, padded_batches, prefers_trees, tree_batches
from ..prefix_tree.tree_check import enable_trees
from ..protocols import Episode, TokenLoss, Truncation
from .adapters import merged_weights, trainable
from .digest import weights_digest
from .output_head import OutputHead
from .token_logprobs import token_logprobs
from .truncation import log_kept_mass
from .weight_stream import Weights, as_in_checkpoints, gathered

LOGITS_PER_CHUNK = 2**23  # 32 MB in float32.
GPU_CHUNK_FACTOR = 16  # Each chunk costs a pass over the head's gradient, which a GPU would wait for.


class Predictions(NamedTuple):
    """A micro-batch's completion tokens: token i is `targets[i]`, predicted from `hidden[rows[i]]`."""

    hidden: Tensor  # [nodes that predict a completion token, width]
    rows: Tensor
    targets: Tensor
    places: Tensor  # Each token's index among the counted tokens of the whole batch.
    chunk_size: int  # How many nodes have their logits computed at one time.
    chunk_tokens: list[int]  # How many of the tokens each chunk predicts. The tokens are sorted by chunk.


class CausalModel:
    """A Hugging Face causal model that computes log-probs and gradients in micro-batches."""

    def __init__(self, module: Any, compute: Compute, adapted: Any = None) -> None:
        """Place and probe the module. `adapted` is peft's wrapper of it, if it has LoRA adapters."""
        compute.place(module)
        self.adapted = adapted
        self.module = module
        self.compute = compute
        self.ranks = Ranks()
        self._on_device: AbstractContextManager[None] = nullcontext()
        with compute.probing():
            self.head = OutputHead(module, compute.device)
            # Why batches are padded rather than packed into prefix trees, if they must be.
            self.obstacle_to_trees = enable_trees(module, self._hidden_states)
        if self.obstacle_to_trees and compute.batching == "tree":
            raise UserError(
                f"The model cannot take prefix trees, because {self.obstacle_to_trees}. "
                "Set learner.batching=auto."
            )

    def move(self, compute: Compute, ranks: Ranks) -> None:
        """Switch to this device and these ranks, after the module has been sharded."""
        self.compute, self.ranks = compute, ranks
        self.head.move(compute.device, ranks.is_sharded)

    def offload(self) -> None:
        """Keep the weights off the device between batches, for a model that only gives log-probs.

        With LoRA this does nothing, because the base is shared with the policy.
        """
        if self.adapted is None:
            self._on_device = OffloadedWeights(self.module, self.compute.device)

    def weights_digest(self) -> str:
        """Compute the digest of the trainable weights, or of all weights if none is trainable."""
        return weights_digest(self.module, self.ranks)

    def _hidden_states(self, **inputs: Any) -> Tensor:
        return self.head.hidden_states(**inputs, use_cache=False)[0]

    @torch.no_grad()
    def take_weights_of(self, other: "CausalModel") -> None:
        """Copy the trainable weights of `other` into this model."""
        own = dict(self.module.named_parameters())
        for name, parameter in trainable(other.module).items():
            own[name].copy_(parameter)

    def merged_weights(self) -> Weights:
        """Stream the full weights, with any adapters merged in.

        They include a tied head, which `named_parameters` would leave out.
        """
        return gathered(merged_weights(self.module))

    def named_weights(self) -> Weights:
        """Stream the merged weights with the names and layout of a checkpoint file, as vLLM expects."""
        return as_in_checkpoints(self.module, self.merged_weights())

    def _micro_batches(self, episodes: Sequence[Episode], token_budget: int) -> Iterator[Predictions]:
        device, ranks = self.compute.device, self.ranks
        lengths = [len(episode.completion_ids) for episode in episodes]
        starts = [0, *accumulate(episode.length for episode in episodes)]
        mine = balance_groups([episode.prompt_ids for episode in episodes], lengths, ranks.count)[ranks.rank]
        sequences = [[*episodes[index].prompt_ids, *episodes[index].completion_ids[:-1]] for index in mine]
        is_tree = not self.obstacle_to_trees and prefers_trees(sequences, token_budget, self.compute)
        batches = tree_batches if is_tree else padded_batches

        def filler() -> MicroBatch:
            """Make a micro-batch that predicts no token, so that its gradient is zero."""
            return next(batches([[0]], 1, device))._replace(paths={})

        for batch in ranks.in_step(batches(sequences, token_budget, device), filler):
            nodes: list[int] = []
            targets: list[int] = []
            places: list[int] = []
            for number, path in batch.paths.items():
                index = mine[number]
                nodes += episodes[index].counted(path[len(episodes[index].prompt_ids) - 1 :])
                targets += episodes[index].counted(episodes[index].completion_ids)
                places += range(starts[index], starts[index + 1])
            with self.compute.autocast():
                hidden = ranks.forward(partial(self._hidden_states, **batch.inputs)).flatten(0, 1)
            yield self._predictions(hidden, nodes, targets, places)

    def _predictions(
        self, hidden: Tensor, nodes: list[int], targets: list[int], places: list[int]
    ) -> Predictions:
        """Keep the hidden states that predict a token, and sort the tokens into chunks.

        The indices are computed on the CPU, so it never has to wait for the device.
        """
        needed, rows = torch.tensor(nodes or [0]).unique(return_inverse=True)
        logits = LOGITS_PER_CHUNK * (GPU_CHUNK_FACTOR if self.compute.on_gpu else 1)
        size = math.ceil(len(needed) / math.ceil(len(needed) * self.head.vocabulary_size / logits))
        tokens = torch.cat([rows[None, : len(nodes)], torch.tensor([targets, places], dtype=torch.long)])
        chunks, order = (tokens[0] // size).sort(stable=True)
        tokens = upload(tokens[:, order], self.compute.device)
        counts = chunks.bincount(minlength=math.ceil(len(needed) / size)).tolist()
        hidden = hidden.index_select(0, upload(needed, self.compute.device))
        return Predictions(hidden, tokens[0], tokens[1], tokens[2], chunk_size=size, chunk_tokens=counts)

    def _chunks(
        self,
        batch: Predictions,
        temperature: float,
        entropy_weight: float = 0.0,
        truncation: Truncation | None = None,
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield log-probs and their indices in the batch, from one chunk of logits at a time."""
        parts = (each.split(batch.chunk_tokens) for each in (batch.rows, batch.targets, batch.places))
        for number, (rows, targets, places) in enumerate(zip(*parts, strict=True)):
            start = number * batch.chunk_size
            with self.compute.autocast():
                logits = self.head.logits(batch.hidden[start : start + batch.chunk_size])
                logprobs = token_logprobs(logits, rows - start, targets, temperature, entropy_weight)
            if truncation:
                logprobs = logprobs - log_kept_mass(logits, temperature, truncation)[rows - start]
            del logits
            yield logprobs, places

    def _blank(self, episodes: Sequence[Episode]) -> Tensor:
        return torch.zeros(sum(each.length for each in episodes), device=self.compute.device)

    @torch.no_grad()
    def logprobs(
        self,
        episodes: Sequence[Episode],
        temperature: float,
        token_budget: int,
        truncation: Truncation | None = None,
    ) -> Tensor:
        """Return a flat CPU tensor with a log-prob for each counted token, episode after episode.

        With `truncation` it is divided by the mass of the kept tokens, even if the token itself is not kept.
        """
        result = self._blank(episodes)
        with self._on_device:
            for batch in self._micro_batches(episodes, token_budget):
                for logprobs, places in self._chunks(batch, temperature, truncation=truncation):
                    result[places] = logprobs
        return self.ranks.total(result.cpu())

    def backward(
        self, episodes: Sequence[Episode], loss: TokenLoss, temperature: float, token_budget: int
    ) -> Tensor:
        """Add the loss's gradient to the parameters' gradients, and return the log-probs."""
        result, loss = self._blank(episodes), loss.to(self.compute.device)
        for batch in self._micro_batches(episodes, token_budget):
            # Each chunk goes back through the head at once, so its logits are neither kept nor recomputed.
            cut = batch.hidden.detach().requires_grad_()
            for logprobs, places in self._chunks(
                batch._replace(hidden=cut), temperature, loss.entropy_weight
            ):
                loss(logprobs, places).backward()
                result[places] = logprobs.detach()
            batch.hidden.backward(cut.grad)
        return self.ranks.total(result.cpu())
