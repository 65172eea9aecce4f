"""Weights and optimizer state on disk, as safetensors that any number of ranks can read.

A whole model is always a plain model folder, so that a reference, an export and a user can load it as it is.
Sharded optimizer state is a `torch.distributed.checkpoint`, to which each rank writes its own part.
"""

import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from ..devices.offload import MOMENTS, OffloadedAdamW
from ..devices.ranks import Ranks
from ..models.adapters import TRAINABLE, trainable
from ..models.loading import quiet_transformers
from ..models.weight_stream import Weights, as_in_checkpoints, gathered, in_pieces

FILE_BYTES = 2**28  # Writing a file takes twice its size in memory.


def _on_first_rank(weights: Weights, ranks: Ranks) -> Iterator[tuple[str, Tensor]]:
    """Yield the weights on the CPU of rank 0. The other ranks help to gather them, and yield nothing."""
    return ((name, tensor.cpu().contiguous()) for name, tensor in weights if ranks.rank == 0)


def save_trainable(module: nn.Module, folder: Path, ranks: Ranks) -> None:
    """Write only the trainable weights, in full, to `trainable*.safetensors`. Every rank must call this."""
    weights = _on_first_rank(gathered(trainable(module).items()), ranks)
    for number, piece in enumerate(in_pieces(weights, FILE_BYTES), 1):
        folder.mkdir(exist_ok=True)
        save_file(piece, folder / TRAINABLE.replace("*", f"-{number}" if number > 1 else ""))


def _untied(module: nn.Module) -> Weights:
    first_names: dict[Tensor, str] = {}
    for name, tensor in module.state_dict(keep_vars=True).items():
        first_names.setdefault(tensor, name)
    return [(name, tensor) for tensor, name in first_names.items()]


def save_model(module: Any, folder: Path, ranks: Ranks) -> None:
    """Write the model as a Hugging Face folder. Every rank must call this, and rank 0 writes."""
    if not ranks.is_sharded:
        with quiet_transformers():
            return module.save_pretrained(folder)
    weights = _on_first_rank(as_in_checkpoints(module, gathered(_untied(module))), ranks)
    files: dict[str, str] = {}
    size = 0
    for number, piece in enumerate(in_pieces(weights, FILE_BYTES), 1):
        folder.mkdir(exist_ok=True)
        file = f"model-{number:05}.safetensors"
        save_file(piece, folder / file, metadata={"format": "pt"})
        files |= dict.fromkeys(piece, file)
        size += sum(tensor.nbytes for tensor in piece.values())
    if ranks.rank != 0:
        return None
    if len(set(files.values())) == 1:
        (folder / file).rename(folder / "model.safetensors")
    else:
        index = {"metadata": {"total_size": size}, "weight_map": files}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    module.config.architectures, module.config.dtype = [type(module).__name__], torch.float32
    with quiet_transformers():
        module.config.save_pretrained(folder)
        if module.can_generate():
            module.generation_config.save_pretrained(folder)


@contextmanager
def _distributed_checkpoint() -> Iterator[Any]:
    from torch.distributed import checkpoint

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is")  # It warns that there is one process.
            yield checkpoint
    except checkpoint.CheckpointException as error:  # It is not an Exception, and it hides a full disk.
        raise next(iter(error.failures.values()))[0] from error


def _named_state(optimizer: torch.optim.Optimizer, module: nn.Module) -> dict[str, Tensor]:
    return {
        f"{name}/{slot}": value
        for name, parameter in trainable(module).items()
        for slot, value in optimizer.state.get(parameter, {}).items()
    }


def _sort_header(path: Path) -> None:
    """Sort the keys in a safetensors file's header, in place.

    safetensors writes its metadata in a random order, and equal runs must have equal files.
    """
    with path.open("r+b") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.dumps(
            json.loads(file.read(size)), sort_keys=True, separators=(",", ":"), ensure_ascii=False
        )
        assert len(header.encode()) <= size
        file.seek(8)
        file.write(header.encode().ljust(size))


def save_optimizer(optimizer: torch.optim.Optimizer, module: nn.Module, folder: Path, ranks: Ranks) -> None:
    """Write the optimizer's state to `optimizer.safetensors` in the folder, or to `optimizer/` if sharded."""
    state = _named_state(optimizer, module)
    if not (ranks.is_sharded and state):
        if ranks.rank == 0:
            save_file(
                {key: value.contiguous() for key, value in state.items()}, folder / "optimizer.safetensors"
            )
        return
    pieces = in_pieces(state.items(), FILE_BYTES * ranks.count)
    numbers = {key: number for number, piece in enumerate(pieces, 1) for key in piece}
    with _distributed_checkpoint() as checkpoint:
        writer = checkpoint.HuggingFaceStorageWriter(
            str(folder / "optimizer"), numbers, save_distributed=True
        )
        checkpoint.save(state, storage_writer=writer)
    for file in (folder / "optimizer").glob(f"shard-{ranks.rank + 1:05}-*"):
        _sort_header(file)


def load_optimizer(optimizer: torch.optim.Optimizer, module: nn.Module, stored: Path, ranks: Ranks) -> None:
    """Load the state from the file or folder that `save_optimizer` made. Each rank reads only its part."""
    offloaded = optimizer if isinstance(optimizer, OffloadedAdamW) else None
    with _distributed_checkpoint() as checkpoint:
        reader = checkpoint.HuggingFaceStorageReader(str(stored if stored.is_dir() else stored.parent))
        keys = reader.read_metadata().state_dict_metadata
        for name, parameter in trainable(module).items():
            if f"{name}/step" in keys:  # A parameter that never had a gradient has no state.
                optimizer.state[parameter] = {"step": torch.zeros((), device=parameter.device)} | {
                    slot: offloaded.new_moment(parameter, slot) if offloaded else torch.zeros_like(parameter)
                    for slot in MOMENTS
                }
        if state := _named_state(optimizer, module):
            checkpoint.load(state, storage_reader=reader, no_dist=not ranks.is_sharded)
