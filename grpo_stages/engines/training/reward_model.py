"""A pretrained transformer with a score head."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...algorithms.reward_losses import bradley_terry, cross_entropy
from ...core.context_length import context_length
from ..devices.compute import Compute
from ..devices.ranks import Ranks, balance
from ..devices.transfers import upload
from ..models.adapters import trainable
from ..prefix_tree.micro_batches import pad_right, split_by_padded_size, tree_batches
from ..prefix_tree.packing import pack_trees
from ..prefix_tree.tree_check import enable_trees
from ..protocols import Example, FitsInBatches
from ..reward_text import Ids, RewardEncoder
from .checkpoints import save_model, save_trainable
from .learner import clipped_step

MAX_GRAD_NORM = 1.0


class RewardModel(FitsInBatches):
    """The `ScoringModel` in this process: a sequence classifier, whole or as one rank's shard."""

    def __init__(self, module: Any, tokenizer: Any, compute: Compute, rewarded_class: int = 0) -> None:
        compute.place(module)
        self.module = module
        self._tokenizer = tokenizer
        self._compute = compute
        self._class = rewarded_class
        self._marks_segments = bool(tokenizer.sep_token) and any(
            tokenizer("a", "b").get("token_type_ids", ())
        )
        self._ranks = Ranks()
        self.encoder = RewardEncoder(tokenizer, context_length(module.config))
        # Transformers' causal classifiers apply `score` to the last token's state.
        is_causal = isinstance(getattr(module, "score", None), torch.nn.Linear)
        with compute.probing():
            may_take_trees = is_causal and compute.batching != "padded"
            self.takes_trees = may_take_trees and enable_trees(module, self._hidden_states) is None
        self._optimizer: torch.optim.Optimizer | None = None

    def _hidden_states(self, **inputs: Any) -> Tensor:
        return self.module.base_model(**inputs, use_cache=False)[0]

    def move(self, compute: Compute, ranks: Ranks) -> None:
        """Switch to this device and these ranks, after the module has been sharded."""
        self._compute, self._ranks = compute, ranks

    def _my_parts(self, parts: list[list[int]], sizes: Sequence[int]) -> Iterator[list[int]]:
        """Yield this rank's micro-batches. An empty one only keeps it in step with the other ranks."""
        costs = [sum(sizes[index] for index in part) for part in parts]
        mine = balance(costs, self._ranks.count)[self._ranks.rank]
        return self._ranks.in_step([parts[number] for number in mine], list)

    def _tree_logits(self, sequences: Sequence[Ids]) -> Tensor:
        (batch,) = tree_batches(sequences, sum(map(len, sequences)), self._compute.device)
        last_nodes = [batch.paths[index][-1] for index in range(len(sequences))]
        return self.module.score(
            self._hidden_states(**batch.inputs)[0, upload(last_nodes, self._compute.device)]
        )

    def _padded_logits(self, sequences: Sequence[Ids]) -> Tensor:
        # A causal classifier scores the last token that is not padding, so no row may end in the padding.
        last_ids = {sequence[-1] for sequence in sequences}
        candidates = [self._tokenizer.pad_token_id or 0, *range(len(last_ids) + 1)]
        pad_id = next(candidate for candidate in candidates if candidate not in last_ids)
        config = self.module.config.get_text_config()
        declared, config.pad_token_id = getattr(config, "pad_token_id", None), pad_id
        inputs = pad_right(sequences, pad_id, self._compute.device)
        if self._marks_segments:
            separators = (inputs["input_ids"] == self._tokenizer.sep_token_id).long()
            inputs["token_type_ids"] = (separators.cumsum(1) - separators).clamp(max=1)
        try:
            return self.module(**inputs).logits
        finally:
            config.pad_token_id = declared

    def _forward(self, sequences: Sequence[Ids]) -> Tensor:
        compute_logits = self._tree_logits if self.takes_trees else self._padded_logits
        with self._compute.autocast():
            logits = self._ranks.forward(partial(compute_logits, sequences)).float()  # [rows, classes]
        others = [index for index in range(logits.shape[1]) if index != self._class]
        return logits[:, self._class] - (logits[:, others].logsumexp(1) if others else 0)

    @torch.no_grad()
    def score(self, sequences: Sequence[Ids], token_budget: int) -> list[float]:
        """Return each sequence's log-odds of the rewarded class, or its logit if the head has only one."""
        # Equal rollouts are scored once. Otherwise rounding could give them different scores, and dividing
        # by the group's standard deviation would magnify the difference.
        distinct = list(dict.fromkeys(sequences))
        device = self._compute.device
        sizes, result = list(map(len, distinct)), torch.zeros(len(distinct), device=device)
        if self.takes_trees:
            parts = [list(tree.paths) for tree in pack_trees(distinct, token_budget)]
        else:
            parts = split_by_padded_size(sizes, token_budget)
        for part in self._my_parts(parts, sizes):
            result[upload(part, device)] = self._forward([distinct[i] for i in part or [0]])[: len(part)]
        scores = dict(zip(distinct, self._ranks.total(result.cpu()).tolist(), strict=True))
        return [scores[sequence] for sequence in sequences]

    def _losses(self, examples: Sequence[Example]) -> Tensor:
        rejected = [example.rejected_ids for example in examples if example.rejected_ids]
        scores = self._forward([*(example.ids for example in examples), *rejected])
        targets = upload([each.correct for each in examples], scores.device, torch.float32)
        if rejected:
            return bradley_terry(scores[: len(examples)], scores[len(examples) :], targets)
        return cross_entropy(scores, targets)

    def begin_fit(self, head_factor: float) -> None:
        """Make a fresh AdamW, without weight decay, for the calls of `fit_batch` that follow."""
        body = set(map(id, self.module.base_model.parameters()))
        by_factor = defaultdict(list)
        for parameter in trainable(self.module).values():
            by_factor[1.0 if id(parameter) in body else head_factor].append(parameter)
        groups = [{"params": parameters, "factor": factor} for factor, parameters in by_factor.items()]
        self._optimizer = torch.optim.AdamW(groups, weight_decay=0.0, fused=True)

    def fit_batch(
        self, batch: Sequence[Example], learning_rate: float, token_budget: int
    ) -> tuple[float, float]:
        """Take one optimizer step. Return the batch's mean loss and the gradient's norm before clipping.

        The loss is Bradley-Terry for pairs and cross-entropy for single rollouts. A batch must not mix the
        two.
        """
        assert self._optimizer is not None
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate * group["factor"]
        sizes = [2 * max(len(ids), len(rejected)) if rejected else len(ids) for ids, _, rejected in batch]
        total = torch.zeros((), dtype=torch.float64, device=self._compute.device)
        with self._compute.repeatable():
            for part in self._my_parts(split_by_padded_size(sizes, token_budget), sizes):
                losses = self._losses([batch[index] for index in part or [0]])[: len(part)]
                loss = losses.sum() / len(batch)
                loss.backward()
                total += loss.detach()
        return self._ranks.total(total.cpu()).item(), clipped_step(self._optimizer, MAX_GRAD_NORM)

    def end_fit(self) -> None:
        """Drop the optimizer, to free its memory."""
        self._optimizer = None

    def save(self, folder: Path) -> None:
        """Save the model and its tokenizer, or only the trainable weights with LoRA."""
        if hasattr(self.module, "peft_config"):
            return save_trainable(self.module, folder, self._ranks)
        save_model(self.module, folder, self._ranks)
        if self._ranks.rank == 0:
            self._tokenizer.save_pretrained(folder)
