"""Flash attention for sequences of different lengths, in plain torch, for where there is no GPU to run it.

It follows the kernel's rules: key heads may be shared, and a causal mask lines up the ends of a sequence's
queries and keys. `scripts/gpu-check` tries the real kernel.
"""

from itertools import pairwise

import torch
from torch import Tensor


def varlen_attn(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor,
    max_q: int,
    max_k: int,
    *,
    scale: float,
    window_size: tuple[int, int],
    enable_gqa: bool = False,
) -> Tensor:
    """The arguments of `torch.nn.attention.varlen.varlen_attn`. Tensors are [tokens, heads, width]."""
    assert window_size == (-1, 0) and cu_seq_q.dtype == cu_seq_k.dtype == torch.int32
    assert (
        query.dtype == key.dtype == value.dtype and query.stride(2) == key.stride(2) == value.stride(2) == 1
    )
    assert cu_seq_q.diff().max() == max_q and cu_seq_k.diff().max() == max_k
    shared, outputs = query.shape[1] // key.shape[1], []
    for queries, keys in zip(pairwise(cu_seq_q.tolist()), pairwise(cu_seq_k.tolist()), strict=True):
        own = query[slice(*queries)]
        seen, values = (each[slice(*keys)].repeat_interleave(shared, 1) for each in (key, value))
        visible = torch.ones(len(own), len(seen), dtype=torch.bool).tril(len(seen) - len(own))
        scores = (scale * torch.einsum("qhw,khw->hqk", own, seen)).masked_fill(~visible, -torch.inf)
        outputs.append(torch.einsum("hqk,khw->qhw", scores.softmax(-1), values))
    return torch.cat(outputs)
