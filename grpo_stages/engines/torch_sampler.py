"""Sampling with the learner's own model. Outputs that are still identical are decoded as one row."""

import logging
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from grpo_flow.grpo_stages.engines.causal_model import CausalModel
from grpo_flow.grpo_stages.engines.decoders import PlainDecoder, choose_decoder
from grpo_flow.grpo_stages.engines.matmul import packed_weights
from grpo_flow.grpo_stages.engines.protocols import Completion, Decoding, Request
from grpo_flow.grpo_stages.engines.tree_decoder import TreeDecoder

log = logging.getLogger("grpo_flow")

# A cached token takes a small part of the memory that a token in training does.
CACHED_PER_BUDGET_TOKEN = 8
_MAX_ROWS = 128  # Bounds the logits of one decoding step.


def _draw(logprobs: Tensor, rows: list[int], uniforms: list[float]) -> Tensor:
    """Inverse-CDF sampling, so that an output depends on its own seed and not on its batch."""
    table: list[list[float]] = [[] for _ in logprobs]  # Each row's outputs share its distribution.
    columns = []
    for row, uniform in zip(rows, uniforms, strict=True):
        columns.append(len(table[row]))
        table[row].append(uniform)
    cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64)  # [rows, vocabulary]
    points = cumulative.new_tensor([each + [0.0] * (max(columns) + 1 - len(each)) for each in table])
    tokens = torch.searchsorted(cumulative, points * cumulative[:, -1:], right=True)
    return tokens[rows, columns].clamp(max=logprobs.shape[1] - 1)


class TorchSampler:
    name = "torch"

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
        self._digest = digest  # The weights are the learner's own tensors.

    def weights_digest(self) -> str | None:
        return self._digest

    def sleep(self) -> None:
        """It holds no memory between calls."""

    close = sleep

    def _waves(self, requests: Sequence[Request], decoding: Decoding) -> Iterator[list[int]]:
        """The requests that are decoded together: as many as fit the cache, shortest prompts first."""
        is_tree = self._decoder is TreeDecoder  # The others take no padding, and hold a prompt for each row.
        prompts = [tuple(request.prompt_ids) for request in requests]
        wave: list[int] = []
        held = 0
        for index in sorted(range(len(requests)), key=lambda index: (len(prompts[index]), prompts[index])):
            prompt = prompts[index]
            held += not (is_tree and wave and prompts[wave[-1]] == prompt)
            tokens = held * len(prompt) + (len(wave) + 1) * decoding.max_new_tokens
            is_full = tokens > CACHED_PER_BUDGET_TOKEN * self._token_budget or len(wave) == _MAX_ROWS
            if wave and (is_full or (not is_tree and len(prompts[wave[-1]]) != len(prompt))):
                yield wave
                wave, held = [], 1
            wave.append(index)
        if wave:
            yield wave

    def sample(self, requests: Sequence[Request], decoding: Decoding) -> list[Completion]:
        completions: dict[int, Completion] = {}
        with torch.no_grad(), self._model.compute.autocast(), packed_weights(self._model.module):
            for wave in self._waves(requests, decoding):
                decoded = self._decode([requests[index] for index in wave], decoding)
                completions.update(zip(wave, decoded, strict=True))
        return [completions[index] for index in range(len(requests))]

    def _decode(self, requests: Sequence[Request], decoding: Decoding) -> list[Completion]:
        draws = [np.random.default_rng(request.seed).random(decoding.max_new_tokens) for request in requests]
        ids: list[list[int]] = [[] for _ in requests]
        chosen_logprobs: list[list[float]] = [[] for _ in requests]

        prompts: dict[tuple[int, ...], int] = {}
        row_of = {  # Unfinished output -> the row that it shares with all outputs equal to it so far.
            output: prompts.setdefault(tuple(request.prompt_ids), len(prompts))
            for output, request in enumerate(requests)
        }
        decoder = self._decoder(self._model, len(requests), decoding.max_new_tokens, self._token_budget)
        hidden = decoder.start(list(prompts))
        for position in range(decoding.max_new_tokens):
            logits, rows = self._model.head.logits(hidden).float(), list(row_of.values())
            logprobs = logits.div_(decoding.temperature or 1.0).log_softmax(-1)  # [rows, vocabulary]
            if decoding.temperature == 0:
                tokens = logprobs.argmax(-1)[rows]
            else:
                tokens = _draw(logprobs, rows, [draws[output][position] for output in row_of])
            values = logprobs[rows, tokens]

            branches: dict[tuple[int, int], int] = {}  # (row, token) -> next row
            for output, token, value in zip(list(row_of), tokens.tolist(), values.tolist(), strict=True):
                ids[output].append(token)
                chosen_logprobs[output].append(value)
                if token in decoding.eos_ids or position + 1 == requests[output].max_new_tokens:
                    del row_of[output]
                else:
                    row_of[output] = branches.setdefault((row_of[output], token), len(branches))
            if not row_of or position + 1 == decoding.max_new_tokens:
                break
            hidden = decoder.extend([row for row, _ in branches], [token for _, token in branches])
        return [
            Completion(own, logprobs, "stop" if own[-1] in decoding.eos_ids else "length")
            for own, logprobs in zip(ids, chosen_logprobs, strict=True)
        ]
