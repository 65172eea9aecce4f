"""Next-token states for a batch of growing rows, which may split or drop out between tokens."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from grpo_flow.grpo_stages.engines.causal_model import CausalModel
from grpo_flow.grpo_stages.engines.prefix_tree import shared_length
from grpo_flow.grpo_stages.engines.tree_check import agree, probe_tokens


class PlainDecoder:
    """Runs every row from its start for each token: slow, and right for any model. Takes no padding."""

    def __init__(self, model: CausalModel) -> None:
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
    """Uses the model's cache. A model that takes trees obeys masks and positions, so it may be padded."""

    def __init__(self, model: CausalModel) -> None:
        super().__init__(model)
        parameters = inspect.signature(model.module.forward).parameters
        names = [name for name in ("cache", "cache_params", "past_key_values") if name in parameters]
        self._cache_name = names[0] if names else "past_key_values"
        self._masked = model.obstacle_to_trees is None
        self._cache: Any = None

    def _feed(self, ids: Tensor) -> Tensor:
        inputs = {"input_ids": ids, "use_cache": True, self._cache_name: self._cache}
        if self._masked:
            positions = (self._mask.cumsum(1) - 1).clamp(min=0)
            inputs |= {"attention_mask": self._mask, "position_ids": positions[:, -ids.shape[1] :]}
        hidden, output = self._model.head.hidden_states(**inputs)
        self._cache = getattr(output, self._cache_name)
        return hidden[:, -1]

    def start(self, prompts: Sequence[Sequence[int]]) -> Tensor:
        # What all prompts begin with is computed once. The padding comes after it.
        shared = min(shared_length(prompts[0], prompt[:-1]) for prompt in prompts)
        if not self._masked or len(prompts) == 1:
            shared = 0
        if shared:
            self._mask = self._tensor([[1] * shared])
            self._feed(self._tensor([prompts[0][:shared]]))
            self._cache.reorder_cache(self._tensor([0] * len(prompts)))
        gaps = [max(map(len, prompts)) - len(prompt) for prompt in prompts]
        rows = list(zip(gaps, prompts, strict=True))
        self._mask = self._tensor([[1] * shared + [0] * gap + [1] * (len(row) - shared) for gap, row in rows])
        return self._feed(self._tensor([[*[0] * gap, *row[shared:]] for gap, row in rows]))

    def extend(self, parents: list[int], tokens: list[int]) -> Tensor:
        if parents != list(range(len(self._mask))):
            self._cache.reorder_cache(self._tensor(parents))
        self._mask = torch.nn.functional.pad(self._mask[parents], (0, 1), value=1)
        return self._feed(self._tensor(tokens)[:, None])


@torch.no_grad()
def choose_decoder(model: CausalModel) -> type[PlainDecoder]:
    """The cached decoder, if it agrees with the plain one on rows that split and change places."""
    *prompts, tokens = probe_tokens(model.head, 3, 6)

    def trial(decoder: PlainDecoder) -> Tensor:
        decoder.start(prompts)
        decoder.extend([1, 0, 1], tokens[:3])
        return decoder.extend([2, 1], tokens[3:5])

    try:
        works = agree(trial(CachedDecoder(model)), trial(PlainDecoder(model)))
    except (RuntimeError, ValueError, TypeError, IndexError, AttributeError, AssertionError):
        works = False
    return CachedDecoder if works else PlainDecoder
