"""A digest of a model's weights, cheap enough to take after every update."""

import hashlib

import torch
from torch import nn

_CHUNK_ELEMENTS = 2**18  # Widened to int64, a chunk still fits the CPU's cache.


def weights_digest(module: nn.Module) -> str:
    """sha256 over the exact row and column sums of each parameter's bits, read as integers.

    Integer sums come out the same on any device and in any order, and only the sums leave the device.
    They expose any accidental difference. Against forgery there are the files' hashes.
    """
    digest = hashlib.sha256()
    for name, parameter in sorted(module.named_parameters()):
        if not parameter.requires_grad:
            continue  # LoRA's base, which the run has pinned.
        matrix = torch.atleast_2d(parameter.detach()).flatten(0, -2).contiguous().view(torch.int32)
        elements = _CHUNK_ELEMENTS if matrix.is_cpu else 256 * _CHUNK_ELEMENTS
        rows, columns = [], torch.zeros(matrix.shape[1], dtype=torch.int64, device=matrix.device)
        for chunk in matrix.split(max(1, elements // max(1, matrix.shape[1]))):
            wide = chunk.long()
            rows.append(wide.sum(1))
            columns += wide.sum(0)
        digest.update(name.encode())
        digest.update(torch.cat([*rows, columns]).cpu().numpy().astype("<i8").tobytes())
    return digest.hexdigest()
