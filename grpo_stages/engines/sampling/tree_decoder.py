"""Decoding as a tree: each prompt's keys and values are computed and held once, for all its rollouts."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..devices.transfers import upload
from ..models.causal_model import CausalModel
from ..prefix_tree.packing import PrefixTree, pack_trees
from ..prefix_tree.tree_attention import Attend, TreeAttention, model_inputs


@dataclass
class _Cache:
    """The keys, or the values, of one layer. Both parts are allocated once."""

    prompts: Tensor  # [prompts, key heads, longest prompt, width]
    outputs: Tensor  # [slots, key heads, new tokens, width]


def _scores(queries: Tensor, keys: Tensor) -> Tensor:
    """Compute attention scores in float32, as the learner does. In bfloat16, a score of 301 would be 300."""
    if queries.dtype == torch.float32:
        return torch.bmm(queries, keys)
    with torch.autocast(queries.device.type, enabled=False):
        if queries.is_cuda:  # Only CUDA can give a float32 result without a copy of the whole cache.
            return torch.bmm(queries, keys, out_dtype=torch.float32)
        return torch.bmm(queries.float(), keys.float())


def _assign_slots(inherited: Sequence[int]) -> list[int]:
    """Assign the cache slots 0 to n - 1 to n rows, leaving as many as possible in their parent's slot."""
    keepers: dict[int, int] = {}
    for row, slot in enumerate(inherited):
        if slot < len(inherited):
            keepers.setdefault(slot, row)
    free = (slot for slot in range(len(inherited)) if slot not in keepers)
    return [slot if keepers.get(slot) == row else next(free) for row, slot in enumerate(inherited)]


class TreeDecoder:
    """A decoder that caches each prompt once, and each row's new tokens in a slot of its own."""

    takes_unequal_prompts = True

    def __init__(self, model: CausalModel, max_rows: int, max_new_tokens: int, token_budget: int) -> None:
        self._model = model
        self._device = model.compute.device
        self._capacity = (max_rows, max_new_tokens)
        self._token_budget = token_budget
        self._layers: list[tuple[_Cache, _Cache]] = []
        self._length = 0  # How many new tokens each row has so far.

    def _tensor(self, values: Sequence[int] | Tensor) -> Tensor:
        return upload(values, self._device)

    def _run(
        self, tokens: Sequence[int] | Tensor, positions: Sequence[int] | Tensor, attend: Attend
    ) -> Tensor:
        self._layer = 0
        inputs = model_inputs(tokens, positions, attend, self._device)
        return self._model.head.hidden_states(**inputs, use_cache=False)[0][0]

    def _new_cache(self, like: Tensor) -> _Cache:
        (heads, _, width), (rows, tokens) = like.shape, self._capacity
        return _Cache(
            like.new_zeros(len(self._lengths), heads, max(self._lengths), width),
            like.new_empty(rows, heads, tokens, width),
        )

    def _prefill(self, tree: PrefixTree) -> dict[int, Tensor]:
        attention = TreeAttention(tree, self._device)
        nodes = self._tensor([node for path in tree.paths.values() for node in path])
        prompts = self._tensor([index for index, path in tree.paths.items() for _ in path])
        depths = self._tensor([depth for path in tree.paths.values() for depth in range(len(path))])

        def attend_and_keep(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            if self._layer == len(self._layers):
                self._layers.append((self._new_cache(key), self._new_cache(value)))
            for cache, new in zip(self._layers[self._layer], (key, value), strict=True):
                cache.prompts[prompts, :, depths] = new.transpose(0, 1).index_select(0, nodes)
            self._layer += 1
            return attention(query, key, value, scale)

        hidden = self._run(tree.tokens, tree.positions, attend_and_keep)
        return {index: hidden[path[-1]] for index, path in tree.paths.items()}

    def start(self, prompts: Sequence[Sequence[int]]) -> Tensor:
        """Begin a row for each prompt. Return the states that predict the next tokens, [rows, width]."""
        self._lengths = list(map(len, prompts))
        self._slot_of = list(range(len(prompts)))  # By row.
        self._prompt_of = list(range(len(prompts)))  # By slot.
        is_padding = (
            torch.arange(max(self._lengths), device=self._device) >= self._tensor(self._lengths)[:, None]
        )
        self._padding = is_padding[:, None, None]
        last: dict[int, Tensor] = {}
        for tree in pack_trees(prompts, self._token_budget):
            last |= self._prefill(tree)
        return torch.stack([last[index] for index in range(len(prompts))])

    def _drop_finished_prompts(self) -> None:
        """Remove the prompts that have no rows left from the cache, once they are at least half of it.

        By waiting until then, all the copying adds up to less than one copy of all the prompts.
        """
        alive = sorted(set(self._prompt_of))
        if 2 * len(alive) > len(self._lengths):
            return
        kept = self._tensor(alive)
        for cache in (cache for pair in self._layers for cache in pair):
            cache.prompts = cache.prompts[kept]
        self._padding = self._padding[kept]
        self._lengths = [self._lengths[prompt] for prompt in alive]
        self._prompt_of = list(map(alive.index, self._prompt_of))

    def _rearrange(self, parents: list[int]) -> None:
        inherited = [self._slot_of[parent] for parent in parents]
        self._slot_of = _assign_slots(inherited)
        source_of = dict(sorted(zip(self._slot_of, inherited, strict=True)))
        self._prompt_of = [self._prompt_of[source] for source in source_of.values()]
        moves = {slot: source for slot, source in source_of.items() if slot != source}
        if moves and self._length:
            targets, sources = self._tensor(list(moves)), self._tensor(list(moves.values()))
            for cache in (cache for pair in self._layers for cache in pair):
                filled = cache.outputs[:, :, : self._length]
                filled.index_copy_(0, targets, filled.index_select(0, sources))
        self._drop_finished_prompts()
        # These hold until the rows next change, so the tokens in between need nothing from the host.
        self._slots = self._tensor(self._slot_of)
        self._rows = self._tensor(sorted(range(len(parents)), key=self._slot_of.__getitem__))  # By slot.
        self._starts = self._tensor([self._lengths[prompt] for prompt in self._prompt_of])
        self._lay_out_grid(self._layers[0][0].outputs.shape[1])

    def _lay_out_grid(self, key_heads: int) -> None:
        # A grid puts a prompt's rows side by side, so that one product reads its cache for them all.
        counts: Counter[int] = Counter()
        ranks = []
        for prompt in self._prompt_of:
            ranks.append(counts[prompt])
            counts[prompt] += 1
        prompts, grid_width = len(self._lengths), max(counts.values())
        heads = torch.arange(key_heads, device=self._device)
        prompt_of = self._tensor(self._prompt_of)
        cell_of_row = (
            (prompt_of[:, None] * key_heads + heads) * grid_width + self._tensor(ranks)[:, None]
        ).flatten()
        row_of_cell = cell_of_row.new_zeros(
            prompts * key_heads * grid_width
        )  # What an empty cell computes is never read.
        row_of_cell[cell_of_row] = torch.arange(len(cell_of_row), device=self._device)
        self._cell_of_row, self._row_of_cell = cell_of_row, row_of_cell
        self._row_padding = self._padding[prompt_of].expand(-1, key_heads, -1, -1).flatten(0, 1)

    def _times_prompt(
        self, by_row: Tensor, cached: Tensor, product: Callable[..., Tensor] = torch.bmm
    ) -> Tensor:
        in_grid = by_row.index_select(0, self._row_of_cell).view(len(cached), -1, by_row.shape[2])
        by_cell = product(in_grid, cached).view(len(self._row_of_cell), by_row.shape[1], -1)
        return by_cell.index_select(0, self._cell_of_row)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        (keys, values), (key_heads, rows, _), length = self._layers[self._layer], key.shape, self._length
        self._layer += 1
        keys.outputs[:rows, :, length] = key.transpose(0, 1)
        values.outputs[:rows, :, length] = value.transpose(0, 1)
        own_keys, own_values = (each.outputs[:rows, :, : length + 1].flatten(0, 1) for each in (keys, values))
        # [rows * key heads, query heads of each, width]
        query = query.transpose(0, 1).reshape(rows * key_heads, -1, query.shape[2])
        on_prompt = self._times_prompt(query, keys.prompts.flatten(0, 1).mT, _scores)
        on_prompt.masked_fill_(self._row_padding, -torch.inf)
        scores = torch.cat([on_prompt, _scores(query, own_keys.mT)], 2).mul_(scale)
        on_prompt, on_own = scores.softmax(2).to(value.dtype).split([on_prompt.shape[2], length + 1], 2)
        output = self._times_prompt(on_prompt, values.prompts.flatten(0, 1)).baddbmm_(on_own, own_values)
        return output.view(rows, -1, value.shape[2])

    def extend(self, parents: list[int] | None, tokens: Sequence[int] | Tensor) -> Tensor:
        """Append one token to each row, and return the new hidden states, [rows, width].

        The new row i is the old row `parents[i]` followed by `tokens[i]`. With None, each row is its own
        parent. The first call after `start` must give `parents`.
        """
        if parents is not None:
            self._rearrange(parents)
        hidden = self._run(self._tensor(tokens)[self._rows], self._starts + self._length, self._attend)
        self._length += 1
        return hidden[self._slots]
