"""Time and peak memory of one group of long outputs: python benchmarks/long_group.py [GROUP_SIZE]"""

import resource
import sys
import tempfile
import time
from pathlib import Path

from grpo_flow.grpo_stages.algorithms.losses import SftLoss, per_output_mean_weights
from grpo_flow.grpo_stages.engines.devices.compute import Compute
from grpo_flow.grpo_stages.engines.models.causal_model import CausalModel
from grpo_flow.grpo_stages.engines.models.loading import ModelSource, load_causal_model
from grpo_flow.grpo_stages.engines.models.scratch_model import write_scratch_model
from grpo_flow.grpo_stages.engines.options import AdamWOptions, LearnerOptions
from grpo_flow.grpo_stages.engines.protocols import Decoding, Episode, Request
from grpo_flow.grpo_stages.engines.sampling.torch_sampler import TorchSampler
from grpo_flow.grpo_stages.engines.training.learner import TorchLearner

MODEL, PROMPT, TOKENS = "scratch:128x2", list(range(1, 101)), 1024


def main(group_size: int) -> None:
    settings = LearnerOptions()
    with tempfile.TemporaryDirectory() as folder:
        write_scratch_model(MODEL, 0, Path(folder))
        model = CausalModel(load_causal_model(ModelSource(folder)), Compute.choose(settings))
    began, requests = time.perf_counter(), [Request(PROMPT, seed) for seed in range(group_size)]
    # With no EOS, every output has the full length.
    completions = TorchSampler(model, settings.token_budget).sample(requests, Decoding(TOKENS, 1.0, ()))
    sampled, learner = time.perf_counter(), TorchLearner(model)
    loss = SftLoss(per_output_mean_weights([len(each.ids) for each in completions]))
    learner.backward([Episode(PROMPT, each.ids) for each in completions], loss, 1.0, settings.token_budget)
    learner.step(AdamWOptions(), 1e-6)
    print(
        f"{group_size} x {TOKENS} tokens: sampling {sampled - began:.1f} s, update "
        f"{time.perf_counter() - sampled:.1f} s, "
        f"peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f} GB"
    )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 64)
