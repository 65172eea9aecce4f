"""Next-token states for a batch of growing rows, which may split or drop out between tokens."""

import inspect
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from grpo_flow.grpo_stages.engines.causal_model import CausalModel
from grpo_flow.grpo_stages.engines.tree_check import PROBE_ERRORS, agree, probe_tokens
from grpo_flow.grpo_stages.engines.tree_decoder import TreeDecoder


class PlainDecoder:
    """Runs every row from its start for each token: slow, and right for any model. Takes no padding."""

    def __init__(self, model: CausalModel, *limits: int) -> None:
        self._model = model

    def _tensor(self, values: Sequence[Any]) -> Tensor:
        return torch.tensor(values, device=self._model.compute.device)

    def _run(self) -> Tensor:
        return self._model.head.hidden_states(input_ids=self._ids, use_cache=False)[0][:, -1]

    def start(self, prompts: Sequence[Sequence[int]]) -> Tensor:
        """The hidden state that predicts each row's next token: [rows, width]."""
        self._ids = self._tensor(prompts)
        return self._run()

    def extend(self, parents: list[int], tokens: list[int]) -> Tensor:
        """Row i becomes row `parents[i]` followed by `tokens[i]`."""
        self._ids = torch.cat([self._ids[parents], self._tensor(tokens)[:, None]], dim=1)
        return self._run()


class CachedDecoder(PlainDecoder):
    """Uses the model's own cache, whatever its kind."""

    def __init__(self, model: CausalModel, *limits: int) -> None:
        super().__init__(model)
        parameters = inspect.signature(model.module.forward).parameters
        names = [name for name in ("cache", "cache_params", "past_key_values") if name in parameters]
        self._cache_name = names[0] if names else "past_key_values"
        self._cache: Any = None

    def _feed(self, ids: Tensor) -> Tensor:
        inputs = {"input_ids": ids, "use_cache": True, self._cache_name: self._cache}
        hidden, output = self._model.head.hidden_states(**inputs)
        self._cache, self._rows = getattr(output, self._cache_name), len(ids)
        return hidden[:, -1]

    def start(self, prompts: Sequence[Sequence[int]]) -> Tensor:
        return self._feed(self._tensor(prompts))

    def extend(self, parents: list[int], tokens: list[int]) -> Tensor:
        if parents != list(range(self._rows)):
            self._cache.reorder_cache(self._tensor(parents))
        return self._feed(self._tensor(tokens)[:, None])


Decoder = PlainDecoder | TreeDecoder


@torch.no_grad()
def choose_decoder(model: CausalModel) -> type[Decoder]:
    """The fastest that agrees with the plain one, on rows that split and change places."""
    *prompts, tokens = probe_tokens(model.module, 3, 6)

    def trial(kind: type[Decoder]) -> Tensor:
        decoder = kind(model, 3, 2, 64)
        decoder.start(prompts)
        decoder.extend([1, 0, 1], tokens[:3])
        return decoder.extend([2, 1], tokens[3:5])

    expected = trial(PlainDecoder)
    candidates: list[type[Decoder]] = (
        [CachedDecoder] if model.obstacle_to_trees else [TreeDecoder, CachedDecoder]
    )
    for kind in candidates:
        with suppress(*PROBE_ERRORS):
            if agree(trial(kind), expected):
                return kind
    return PlainDecoder
