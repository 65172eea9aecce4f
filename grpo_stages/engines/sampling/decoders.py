"""Decoders, which give the next-token hidden states of a batch of growing rows.

Between two tokens, a row may split into several or drop out.
"""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..devices.transfers import upload
from ..models.causal_model import CausalModel
from ..prefix_tree.micro_batches import pad_right
from ..prefix_tree.tree_check import PROBE_ERRORS, agree, probe_tokens
from .tree_decoder import TreeDecoder


class PlainDecoder:
    """A decoder that reruns every row from its start for each token. It is slow, but right for any model."""

    takes_unequal_prompts = False

    def __init__(self, model: CausalModel, *limits: int) -> None:
        self._model = model

    def _tensor(self, values: Sequence[Any] | Tensor) -> Tensor:
        return upload(values, self._model.compute.device)

    def _run(self) -> Tensor:
        return self._model.head.hidden_states(input_ids=self._ids, use_cache=False)[0][:, -1]

    def start(self, prompts: Sequence[Sequence[int]]) -> Tensor:
        """Begin a row for each prompt. Return the states that predict the next tokens, [rows, width]."""
        self._ids = self._tensor(prompts)
        return self._run()

    def extend(self, parents: list[int] | None, tokens: Sequence[int] | Tensor) -> Tensor:
        """Append one token to each row, and return the new hidden states, [rows, width].

        The new row i is the old row `parents[i]` followed by `tokens[i]`. With None, each row is its own
        parent.
        """
        rows = self._ids if parents is None else self._ids[self._tensor(parents)]
        self._ids = torch.cat([rows, self._tensor(tokens)[:, None]], dim=1)
        return self._run()


class CachedDecoder(PlainDecoder):
    """A decoder that uses the model's own cache, of whatever kind. Its prompts must have equal lengths."""

    def __init__(self, model: CausalModel, *limits: int) -> None:
        super().__init__(model)
        parameters = inspect.signature(model.module.forward).parameters
        names = [name for name in ("cache", "cache_params", "past_key_values") if name in parameters]
        self._cache_name = names[0] if names else "past_key_values"
        self._cache: Any = None

    def _feed(self, ids: Tensor, **padding: Tensor) -> Tensor:
        inputs = {"input_ids": ids, "use_cache": True, self._cache_name: self._cache, **padding}
        hidden, output = self._model.head.hidden_states(**inputs)
        self._cache, self._rows = getattr(output, self._cache_name), len(ids)
        return hidden[:, -1]

    def _reorder(self, parents: Tensor) -> None:
        self._cache.reorder_cache(parents)

    def start(self, prompts: Sequence[Sequence[int]]) -> Tensor:
        """Fill the cache with the prompts, and return each row's last hidden state, [rows, width]."""
        return self._feed(self._tensor(prompts))

    def extend(self, parents: list[int] | None, tokens: Sequence[int] | Tensor) -> Tensor:
        """Reorder the cache by `parents` if needed, and run the model on the new tokens alone."""
        if parents is not None and parents != list(range(self._rows)):
            self._reorder(self._tensor(parents))
        return self._feed(self._tensor(tokens)[:, None])


class PaddedDecoder(CachedDecoder):
    """A cached decoder that pads prompts on the left, so that prompts of any lengths are decoded together."""

    takes_unequal_prompts = True
    _mask: Tensor  # [rows, tokens so far], and 0 for padding.

    def _feed(self, ids: Tensor, **_: Tensor) -> Tensor:
        if self._cache is not None:
            self._mask = torch.cat([self._mask, torch.ones_like(ids)], 1)
        positions = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        return super()._feed(ids, attention_mask=self._mask, position_ids=positions)

    def _reorder(self, parents: Tensor) -> None:
        super()._reorder(parents)
        self._mask = self._mask[parents]

    def start(self, prompts: Sequence[Sequence[int]]) -> Tensor:
        """Fill the cache with the left-padded prompts, and return the last hidden states, [rows, width]."""
        mirrored = pad_right([prompt[::-1] for prompt in prompts], 0, self._model.compute.device)
        self._mask = mirrored["attention_mask"].flip(1)
        return self._feed(mirrored["input_ids"].flip(1))


Decoder = PlainDecoder | TreeDecoder


def _agrees_with_plain(kind: type[Decoder], model: CausalModel) -> bool:
    """Return whether this kind of decoder agrees with `PlainDecoder` on rows that split and change places."""
    first, second, tokens = probe_tokens(model.module, 3, 6)
    first = first[2:] if kind.takes_unequal_prompts else first
    rows = [[*second, tokens[2], tokens[3]], [*first, tokens[1], tokens[4]]]
    expected = torch.cat([PlainDecoder(model).start([row]) for row in rows])
    try:
        decoder = kind(model, 3, 2, 64)
        decoder.start([first, second])
        decoder.extend([1, 0, 1], tokens[:3])
        return agree(decoder.extend([2, 1], tokens[3:5]), expected)
    except PROBE_ERRORS:
        return False


@torch.no_grad()
def choose_decoder(model: CausalModel) -> type[Decoder]:
    """Return the fastest kind of decoder that gives correct results for this model."""
    candidates: list[type[Decoder]] = [] if model.obstacle_to_trees else [TreeDecoder]
    if model.compute.on_gpu:  # A CPU would pay for the padding, and gains little from larger batches.
        candidates.append(PaddedDecoder)
    with model.compute.probing():
        right = (kind for kind in [*candidates, CachedDecoder] if _agrees_with_plain(kind, model))
        return next(right, PlainDecoder)
