"""The peak of Python's memory in `reward_data` and `reward_train`, by the length of the round.

    python benchmarks/round_memory.py 16 64

The rollouts are made up, and the reward model only reads its batches. A step has 64 of 500 tokens.
"""

import json
import random
import sys
import tempfile
import tracemalloc
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

from grpo_flow.flows.api import train
from grpo_flow.grpo_stages.engines.protocols import Completion, Decoding, Request
from grpo_flow.grpo_stages.engines.sampling.torch_sampler import TorchSampler
from grpo_flow.grpo_stages.engines.training.reward_model import RewardModel
from grpo_flow.grpo_stages.execution.executor import Executor

STAGES = ("reward_data", "reward_train")
REWARDS = "def compute_score(completions, completion_ids, **_): return [ids[0] % 2 for ids in completion_ids]"


def _made_up(_: TorchSampler, requests: Sequence[Request], decoding: Decoding) -> list[Completion]:
    length = decoding.max_new_tokens
    rows = (random.Random(request.seed).choices(range(257, 347), k=length) for request in requests)
    return [Completion(ids, [-1.0] * length, "length") for ids in rows]


def _only_reading(_: RewardModel, batches: Iterable[Any], *rest: Any) -> list[tuple[float, float]]:
    return [(0.0, 0.0) for _ in batches]


def peaks(steps: int, folder: Path, tokens: int = 500) -> dict[str, float]:
    """In MB, for the second of two rounds, which also draws on the first."""
    found, perform = {}, Executor.perform

    def measured(executor: Executor, job: Any) -> Any:
        if job.stage.name not in STAGES or job.address.round < 2:
            return perform(executor, job)
        tracemalloc.start()
        artifact = perform(executor, job)
        found[job.stage.name] = round(tracemalloc.get_traced_memory()[1] / 1e6, 1)
        tracemalloc.stop()
        return artifact

    (folder / "judge.py").write_text(REWARDS)
    settings = ["model.name=scratch:32x1", "sft=null", "rounds=2", f"steps_per_round={steps}"]
    settings += [f"judge={folder / 'judge.py'}", "rewards=[{kind: length}]", "evaluation.max_prompts=0"]
    settings += [f"sampling.max_new_tokens={tokens}", "sampling.max_logprob_gap=100", "algorithm.kl_coef=0"]
    settings += ["reward_model={loss: pointwise, initial_prompts: 0, heldout_prompts: 0}"]
    with (
        patch.object(TorchSampler, "sample", _made_up),
        patch.object(RewardModel, "fit", _only_reading),
        patch.object(Executor, "perform", measured),
    ):
        train("tiny", folder / f"run-{steps}", settings, direct=True)
    return found


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps({steps: peaks(int(steps), Path(scratch)) for steps in sys.argv[1:]}))
