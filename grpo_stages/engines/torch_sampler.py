"""Sampling with the learner's own model. Outputs that are still identical are decoded as one row."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from grpo_flow.grpo_stages.engines.causal_model import CausalModel
from grpo_flow.grpo_stages.engines.decoders import PlainDecoder, choose_decoder
from grpo_flow.grpo_stages.engines.micro_batches import split_by_padded_size
from grpo_flow.grpo_stages.engines.protocols import Completion, Decoding, Request

log = logging.getLogger("grpo_flow")

# A cached token takes a small part of the memory that a token in training does.
CACHED_PER_BUDGET_TOKEN = 4
_MAX_ROWS = 128  # Bounds the logits of one decoding step.


def _draw(logprobs: Tensor, uniforms: Tensor) -> Tensor:
    """Inverse-CDF sampling, so that an output depends on its own seed and not on its batch."""
    cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64)  # [outputs, vocabulary]
    tokens = torch.searchsorted(cumulative, uniforms[:, None] * cumulative[:, -1:], right=True)
    return tokens[:, 0].clamp(max=logprobs.shape[1] - 1)


class TorchSampler:
    name = "torch"

    def __init__(self, model: CausalModel, token_budget: int) -> None:
        self._model = model
        self._cached_tokens = CACHED_PER_BUDGET_TOKEN * token_budget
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
        """The requests that are decoded together. Only a model that takes trees is trusted with padding."""
        alike = defaultdict(list)
        for index, request in enumerate(requests):
            alike[len(request.prompt_ids) if self._model.obstacle_to_trees else 0].append(index)
        for indices in alike.values():
            sizes = [len(requests[index].prompt_ids) + decoding.max_new_tokens for index in indices]
            sizes = [max(size, self._cached_tokens // _MAX_ROWS) for size in sizes]
            for part in split_by_padded_size(sizes, self._cached_tokens):
                yield [indices[place] for place in part]

    def sample(self, requests: Sequence[Request], decoding: Decoding) -> list[Completion]:
        completions: dict[int, Completion] = {}
        with torch.no_grad(), self._model.compute.autocast():
            for wave in self._waves(requests, decoding):
                decoded = self._decode([requests[index] for index in wave], decoding)
                completions.update(zip(wave, decoded, strict=True))
        return [completions[index] for index in range(len(requests))]

    def _decode(self, requests: Sequence[Request], decoding: Decoding) -> list[Completion]:
        draws = [np.random.default_rng(request.seed).random(decoding.max_new_tokens) for request in requests]
        uniforms = torch.from_numpy(np.stack(draws)).to(self._model.compute.device)
        ids: list[list[int]] = [[] for _ in requests]
        chosen_logprobs: list[list[float]] = [[] for _ in requests]

        prompts: dict[tuple[int, ...], int] = {}
        row_of = {  # Unfinished output -> the row that it shares with all outputs equal to it so far.
            output: prompts.setdefault(tuple(request.prompt_ids), len(prompts))
            for output, request in enumerate(requests)
        }
        decoder = self._decoder(self._model)
        hidden = decoder.start(list(prompts))
        for position in range(decoding.max_new_tokens):
            logits = self._model.head.logits(hidden).float() / (decoding.temperature or 1.0)
            logprobs = logits.log_softmax(-1)[list(row_of.values())]  # [outputs, vocabulary]
            greedy = decoding.temperature == 0
            tokens = logprobs.argmax(-1) if greedy else _draw(logprobs, uniforms[list(row_of), position])
            values = logprobs.gather(1, tokens[:, None])[:, 0]

            branches: dict[tuple[int, int], int] = {}  # (row, token) -> next row
            for output, token, value in zip(list(row_of), tokens.tolist(), values.tolist(), strict=True):
                ids[output].append(token)
                chosen_logprobs[output].append(value)
                if token in decoding.eos_ids:
                    del row_of[output]
                else:
                    row_of[output] = branches.setdefault((row_of[output], token), len(branches))
            if not row_of or position + 1 == decoding.max_new_tokens:
                break
            hidden = decoder.extend([row for row, _ in branches], [token for _, token in branches])
        return [
            Completion(ids[output], chosen_logprobs[output], "length" if output in row_of else "stop")
            for output in range(len(requests))
        ]
