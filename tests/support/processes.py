"""The command line in real processes, forked from one that has done the slow imports."""

import multiprocessing
import os
import signal
import sys
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "grpo_flow.flows.api",
        "grpo_flow.flows.cli",
        "grpo_flow.grpo_stages.engines.host",
        "grpo_flow.grpo_stages.engines.training.learner",
        "grpo_flow.grpo_stages.engines.models.scratch_model",
        "pandas",
        "torch._inductor.config",
        "torch.distributed.checkpoint",
    ]
)


def _die_at_commit(when, address):
    from grpo_flow.storage.run_folder import RunFolder

    commit = RunFolder.commit

    def dying(self, draft, manifest):
        if manifest.address == address:
            if when == "after":
                commit(self, draft, manifest)
            os.kill(os.getpid(), signal.SIGKILL)
        return commit(self, draft, manifest)

    RunFolder.commit = dying


def _report_sampling():
    from grpo_flow.grpo_stages.engines.sampling.torch_sampler import TorchSampler

    sample = TorchSampler.sample

    def reporting(self, requests, decoding):
        print(f"sampled {len(requests)}", flush=True)
        return sample(self, requests, decoding)

    TorchSampler.sample = reporting


def _main(arguments, log, environment, crash, noise):
    from grpo_flow.flows.cli import main

    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job inherits it ignored.
    os.environ.update(environment)
    with Path(log).open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    _report_sampling()
    if crash:
        _die_at_commit(*crash)
    with nullcontext() if noise is None else import_module("noise").noisy_gradients(noise):
        sys.exit(main(arguments))


def start(*arguments, log, crash=None, noise=None):
    """`noise` is a seed for gradients that are off in their last bits."""
    process = _context.Process(
        target=_main, args=(list(map(str, arguments)), log, dict(os.environ), crash, noise)
    )
    process.start()
    return process


def finish(process):
    process.join(600)
    if process.is_alive():
        process.kill()
    return process.exitcode


def wait_for(condition, process):
    while not condition():
        process.join(0.01)
        assert process.is_alive(), "the process ended too soon"
