"""Each worker's peak memory, beside what `check` estimates: python benchmarks/rank_memory.py [RANKS]

Two steps of SmolLM2-135M-Instruct on the CPU, on Ray, with one torch sampler. The token budget is filled.
"""

import json
import resource
import sys
import tempfile
from pathlib import Path
from typing import Any

from grpo_flow.flows.api import check, train
from grpo_flow.grpo_stages.engines.devices.ranks import own_part
from grpo_flow.grpo_stages.scaling.ray_host import RayHost

CONFIG = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "data": {"train": {"task": "word_problems", "size": 100}},
    "rounds": 1,
    "steps_per_round": 2,
    "sampling": {"engine": "torch", "max_new_tokens": 24, "replicas": 1},
    "learner": {"device": "cpu", "token_budget": 256},
    "evaluation": {"max_prompts": 0},
}


def measured(actor: Any) -> str:
    """Runs in the actor."""
    peak = f"peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.2f} GB"
    for optimizer in (each._optimizer for each in actor._objects.values() if hasattr(each, "_optimizer")):
        weights = sum(own_part(each).nbytes for each in optimizer.state)
        state = sum(own_part(each).nbytes for slots in optimizer.state.values() for each in slots.values())
        return f"{peak}, of which weights {weights / 1e9:.3f} and optimizer {state / 1e9:.3f}"
    return peak


def main(ranks: int) -> None:
    close = RayHost.close

    def reporting(host: RayHost) -> None:
        for role, actors in (("rank", host.workers.ranks), ("sampler", host.workers.samplers)):
            for number, actor in enumerate(actors):
                print(role, number, *host.workers.gather([actor.__ray_call__.remote(measured)]))
        close(host)

    RayHost.close = reporting  # type: ignore[method-assign,assignment]
    with tempfile.TemporaryDirectory() as folder:
        config, overrides = Path(folder, "config.yaml"), [f"learner.processes={ranks}"]
        config.write_text(json.dumps(CONFIG))
        train(config, Path(folder, "run"), overrides, direct=True)
        print(f"disk {sum(file.stat().st_size for file in Path(folder).rglob('*')) / 1e9:.2f} GB")
        print("estimated", json.dumps(check(config, overrides)["estimate"]))


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 2)
