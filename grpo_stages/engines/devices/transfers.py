"""Sending small tensors to a device without making the host wait for the work that is queued there."""

from typing import Any

import torch
from torch import Tensor


def upload(values: Any, device: torch.device, dtype: torch.dtype = torch.long) -> Tensor:
    """Put numbers or a tensor on the device without blocking.

    A plain copy to a GPU would first wait for all the work that is queued there.
    """
    tensor = torch.as_tensor(values, dtype=dtype)
    if tensor.is_cpu and device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)
