"""A digest of a model's weights, cheap enough to take after every update."""

import hashlib

import torch
from torch import Tensor, nn

from ..devices.ranks import Ranks, own_part
from .adapters import trainable

_CHUNK_ELEMENTS = 2**18  # Widened to int64, a chunk still fits the CPU's cache.


def _sums(parameter: Tensor) -> tuple[Tensor, Tensor]:
    """Return the row sums and the column sums of this rank's shard, with its bits read as integers."""
    own = own_part(parameter.detach()).float()
    matrix = torch.atleast_2d(own).flatten(0, -2).contiguous().view(torch.int32)
    elements = _CHUNK_ELEMENTS if matrix.is_cpu else 256 * _CHUNK_ELEMENTS
    rows, columns = [], torch.zeros(matrix.shape[1], dtype=torch.int64, device=matrix.device)
    for chunk in matrix.split(max(1, elements // max(1, matrix.shape[1]))):
        wide = chunk.long()
        rows.append(wide.sum(1))
        columns += wide.sum(0)
    return torch.cat(rows), columns


def _on_host(pairs: list[tuple[Tensor, Tensor]]) -> list[tuple[Tensor, Tensor]]:
    """Copy all the sums to the CPU in one transfer, since each transfer makes the CPU wait."""
    flat = [each for pair in pairs for each in pair]
    parts = [part.clone() for part in torch.cat(flat).cpu().split([len(each) for each in flat])]
    return list(zip(parts[::2], parts[1::2], strict=True))


def weights_digest(module: nn.Module, ranks: Ranks | None = None) -> str:
    """Return a sha256 of the exact row and column sums of each parameter's bits, read as integers.

    Integer sums come out the same on any device, in any order and on any number of ranks, and only the sums
    leave the device. They expose any accidental difference. Deliberate forgery is left to the files' hashes.
    """
    # LoRA's base is left out, because the run has pinned it. For a fully frozen model, all weights count.
    parameters = sorted(trainable(module).items() or module.named_parameters())
    shards = (ranks or Ranks()).gather(_on_host([_sums(parameter) for _, parameter in parameters]))
    digest = hashlib.sha256()
    for index, (name, parameter) in enumerate(parameters):
        rows, columns = zip(*(shard[index] for shard in shards), strict=True)
        # Ranks divide the first dimension, which for a vector is its columns.
        is_matrix = parameter.ndim > 1
        sums = [*rows, torch.stack(columns).sum(0)] if is_matrix else [torch.stack(rows).sum(0), *columns]
        digest.update(name.encode())
        digest.update(torch.cat(sums).numpy().astype("<i8").tobytes())
    return digest.hexdigest()
