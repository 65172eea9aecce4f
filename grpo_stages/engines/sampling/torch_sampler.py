"""Sampling with the learner's own model.

On a CPU, rollouts that are still identical are decoded as one row. On a GPU each has a row of its own, so
that the host can queue many tokens before it has to wait and see which were drawn.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...core.log import log
from ..cpu.matmul import packed_weights
from ..devices.transfers import upload
from ..models.causal_model import CausalModel
from ..models.truncation import truncated
from ..protocols import Completion, Decoding, Request
from .decoders import PlainDecoder, choose_decoder
from .tree_decoder import TreeDecoder

# The limits on a CPU. A cached token takes a small part of the memory that a token in training does.
CACHED_PER_BUDGET_TOKEN = 8
_MAX_ROWS = 128  # Bounds the logits of one decoding step.
# The limits on a GPU.
FREE_MEMORY_SHARE = 0.3  # The cache may take this share, and the logits as much again.
BYTES_PER_LOGIT = 32  # This includes its log-prob, its probability and their running sum.
TOKENS_PER_WAIT = 16  # A rollout that has ended keeps its row for at most this many more tokens.


def cached_numbers(shape: Any) -> int:
    """Return how many numbers one token adds to the KV cache of a model with this text config."""
    total, is_mixed = 0, getattr(shape, "is_heterogeneous", False)
    for layer in shape.per_layer_config if is_mixed else [shape] * shape.num_hidden_layers:
        heads = getattr(layer, "num_attention_heads", 1)
        width = getattr(layer, "head_dim", None) or layer.hidden_size // heads
        total += 2 * (getattr(layer, "num_key_value_heads", None) or heads) * width
    return total


class _Capacity(NamedTuple):
    """The most cached tokens and the most rows that are decoded at one time."""

    cached_tokens: int
    rows: int


class _TokenPicker:
    """Draws a token for each unfinished rollout, on the device. It is valid until the rows change."""

    def __init__(self, row_of: dict[int, int], uniforms: Tensor, decoding: Decoding) -> None:
        self._temperature, self._truncation = decoding.temperature, decoding.truncation
        counts: Counter[int] = Counter()
        columns = []  # The rollouts of one row share its distribution, and each gets a column.
        for row in row_of.values():
            columns.append(counts[row])
            counts[row] += 1
        outputs, self._rows, self._columns = upload([[*row_of], [*row_of.values()], columns], uniforms.device)
        self._uniforms = uniforms[outputs]  # [rollouts, positions]
        self._width = max(columns) + 1

    def _draw(self, logprobs: Tensor, position: int) -> Tensor:
        """Draw tokens by inverse CDF, so that a rollout depends on its own seed and not on its batch."""
        cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64)  # [rows, vocabulary]
        points = cumulative.new_zeros(len(logprobs), self._width)
        points[self._rows, self._columns] = self._uniforms[:, position]
        tokens = torch.searchsorted(cumulative, points * cumulative[:, -1:], right=True)
        return tokens[self._rows, self._columns].clamp(max=logprobs.shape[1] - 1)

    def __call__(self, logits: Tensor, position: int) -> tuple[Tensor, Tensor]:
        """Return each rollout's next token, and its log-prob."""
        logprobs = logits.float().div_(self._temperature or 1.0).log_softmax(-1)  # [rows, vocabulary]
        if self._truncation:
            logprobs = truncated(logprobs, self._truncation).log_softmax(-1)
        tokens = self._draw(logprobs, position) if self._temperature else logprobs.argmax(-1)[self._rows]
        return tokens, logprobs[self._rows, tokens]


class TorchSampler:
    """A `Sampler` that decodes with a `CausalModel` directly, and needs no copy of its weights."""

    def __init__(self, model: CausalModel, token_budget: int) -> None:
        self._model = model
        self._token_budget = token_budget
        self._decoder = choose_decoder(model)
        self._digest: str | None = None
        if self._decoder is PlainDecoder:
            log.warning(
                "This model's cache cannot be reordered, so the torch sampler runs slowly, without it."
            )

    def sync(self, digest: str) -> None:
        """Record the digest. Nothing is copied, because the sampler uses the model's own tensors."""
        self._digest = digest

    def weights_digest(self) -> str | None:
        """Return the digest of the last sync, or None before the first."""
        return self._digest

    def _capacity(self) -> _Capacity:
        if not self._model.compute.on_gpu or self._decoder is PlainDecoder:
            return _Capacity(CACHED_PER_BUDGET_TOKEN * self._token_budget, _MAX_ROWS)
        share = int(FREE_MEMORY_SHARE * self._model.compute.free_bytes())
        token_bytes = 4 * cached_numbers(self._model.module.config.get_text_config())
        return _Capacity(share // token_bytes, share // (BYTES_PER_LOGIT * self._model.head.vocabulary_size))

    def _wave_size(self, waiting: Sequence[Request], decoding: Decoding, capacity: _Capacity) -> int:
        """Return how many of the first requests to decode together. They must be sorted by prompt length."""
        prompts = 1  # The prompts in the cache. Only a tree holds one copy for all of a prompt's rollouts.
        for size, (before, request) in enumerate(pairwise(waiting), 1):
            prompts += self._decoder is not TreeDecoder or request.prompt_ids != before.prompt_ids
            tokens = prompts * len(request.prompt_ids) + (size + 1) * decoding.max_new_tokens
            fits = self._decoder.takes_unequal_prompts or len(request.prompt_ids) == len(before.prompt_ids)
            if not fits or tokens > capacity.cached_tokens or size >= capacity.rows:
                return size
        return len(waiting)

    def sample(self, requests: Sequence[Request], decoding: Decoding) -> list[Completion]:
        """Return one completion for each request, in the same order.

        Requests are decoded in waves that should fit in memory. A wave that runs out of GPU memory is halved
        and tried again.
        """
        requests = [request._replace(prompt_ids=tuple(request.prompt_ids)) for request in requests]
        order = sorted(
            range(len(requests)), key=lambda i: (len(requests[i].prompt_ids), requests[i].prompt_ids)
        )
        waiting, capacity = [requests[index] for index in order], self._capacity()
        decoded: list[Completion] = []
        with torch.no_grad(), self._model.compute.autocast(), packed_weights(self._model.module):
            while waiting:
                size = self._wave_size(waiting, decoding, capacity)
                try:
                    decoded += self._decode(waiting[:size], decoding)
                    del waiting[:size]
                except torch.OutOfMemoryError:  # The capacity is an estimate, and some layers keep more.
                    if size == 1:
                        raise
                    capacity = capacity._replace(rows=size // 2)
        completions = dict(zip(order, decoded, strict=True))
        return [completions[index] for index in range(len(requests))]

    def _decode(self, requests: Sequence[Request], decoding: Decoding) -> list[Completion]:
        compute, head = self._model.compute, self._model.head
        draws = [np.random.default_rng(request.seed).random(decoding.max_new_tokens) for request in requests]
        uniforms = upload(np.stack(draws), compute.device, torch.float64)
        limits = [request.max_new_tokens or decoding.max_new_tokens for request in requests]
        ids: list[list[int]] = [[] for _ in requests]
        chosen_logprobs: list[list[float]] = [[] for _ in requests]

        prompts: dict[Sequence[int], int] = {}
        row_of = {  # Unfinished rollout -> its row. At first, the rollouts of one prompt share a row.
            output: prompts.setdefault(request.prompt_ids, len(prompts))
            for output, request in enumerate(requests)
        }
        decoder = self._decoder(self._model, len(requests), decoding.max_new_tokens, self._token_budget)
        hidden, position, span = decoder.start(list(prompts)), 0, 1
        while True:
            pick = _TokenPicker(row_of, uniforms, decoding)
            picked = [pick(head.logits(hidden), position)]
            for later in range(position + 1, position + span):
                picked.append(pick(head.logits(decoder.extend(None, picked[-1][0])), later))
            position += span
            # One transfer of [rollouts, span, 2]. A float64 holds a token's id exactly.
            table = torch.stack([torch.stack(column, 1).double() for column in zip(*picked, strict=True)], 2)

            branches: dict[tuple[int, int, int | None], int] = {}  # (row, token, rollout) -> next row
            for output, pairs in zip(list(row_of), table.tolist(), strict=True):
                for token, logprob in pairs:
                    ids[output].append(int(token))
                    chosen_logprobs[output].append(logprob)
                    if decoding.is_ended(ids[output]) or len(ids[output]) == limits[output]:
                        del row_of[output]
                        break
                else:
                    branch = row_of[output], ids[output][-1], output if compute.on_gpu else None
                    row_of[output] = branches.setdefault(branch, len(branches))
            if not row_of:
                break
            hidden = decoder.extend([row for row, _, _ in branches], [token for _, token, _ in branches])
            if compute.on_gpu:
                span = min(TOKENS_PER_WAIT, *(limits[output] - position for output in row_of))
        return list(map(decoding.completion, ids, chosen_logprobs))
