"""The checks of gpu_check.py, one in each process: PROBE FOLDER SIZE. Each notes its findings as it goes."""

import json
import os
import random
import signal
import string
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from grpo_flow.grpo_stages.engines.options import LearnerOptions

ROOT = Path(__file__).parents[1]
TARGET_SPEED = 1.5  # Times that of TRL.


class Size(NamedTuple):
    shape: dict[str, int]
    prompts: int
    new_tokens: int
    trl_splits: tuple[int, ...]  # The numbers of micro-batches that TRL is tried with.
    tiny: list[str]  # Overrides.


def _shape(width: int, inner: int, layers: int, heads: int, vocabulary: int) -> dict[str, int]:
    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size")
    return dict(zip(names, (width, inner, layers, heads, vocabulary), strict=True))


_SHORT = ["sft.steps=20", "rounds=1", "prompts_per_step=2", "evaluation.max_prompts=4"]
_SHORT += ["reward_model.initial_prompts=4", "reward_model.heldout_prompts=2"]
SIZES = {
    "full": Size(_shape(896, 4864, 24, 14, 151936), 32, 512, (8, 32), []),
    "small": Size(_shape(64, 96, 2, 4, 512), 2, 12, (2,), _SHORT),
}


class Probes:
    def __init__(self, name: str, folder: Path, size: str) -> None:
        self._findings = folder / f"{name}.md"
        self._folder = folder
        self._model = folder / "model"
        self._is_small = size == "small"
        self._size = SIZES[size]

    def _note(self, *lines: str) -> None:
        with self._findings.open("a") as file:
            print(*lines, sep="\n", file=file)

    def prepare(self) -> None:
        import torch
        import transformers

        from grpo_flow.grpo_stages.engines.devices.compute import Compute
        from grpo_flow.grpo_stages.engines.models.scratch_model import make_tokenizer
        from grpo_flow.grpo_stages.engines.sampling.engine_choice import choose_engine

        if not (self._is_small or torch.cuda.is_available()):
            sys.exit(
                "Torch finds no GPU. Install a CUDA build of torch, or rehearse on the CPU with --small."
            )
        compute = Compute.choose(LearnerOptions())
        engine, reason = choose_engine("auto", compute.device.type)
        kind = "No GPU, but a rehearsal with a tiny model on" if self._is_small else "The card is"
        self._note(
            f"{kind} **{compute.describe()['hardware']}**. The step samples with {engine}, as {reason}."
        )
        if engine == "vllm":
            (self._folder / "uses-vllm").touch()
        ids = {"bos_token_id": None, "eos_token_id": 0, "pad_token_id": 0}
        config = transformers.Qwen2Config(
            **self._size.shape, **ids, num_key_value_heads=2, tie_word_embeddings=True
        )
        torch.manual_seed(0)
        with compute.device:
            transformers.Qwen2ForCausalLM(config).bfloat16().save_pretrained(self._model)
        make_tokenizer().save_pretrained(self._model)

    def _pytest(self, *choice: str) -> None:
        names = ("gpu", "unit/engines/test_learner.py", "integration/training/test_offload.py")
        files = [ROOT / "tests" / name for name in names]
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-m", "gpu"]
        environment = os.environ | ({"GRPO_FLOW_REHEARSAL": "1"} if self._is_small else {})
        result = subprocess.run(
            [*command, *choice, *files], env=environment, cwd=ROOT, stdout=subprocess.PIPE, text=True
        )
        print(result.stdout)
        self._note(result.stdout.strip().rpartition("\n")[2])
        result.check_returncode()

    def gpu_tests(self) -> None:
        self._pytest("-k", "not vllm")

    def vllm_tests(self) -> None:
        self._pytest("-k", "vllm")

    def _finish_tiny(self, run: Path, overrides: list[str], direct: bool) -> None:
        from grpo_flow.flows.api import audit, train

        status = train("tiny", run, overrides, direct=direct)
        first, last = (status.rounds[index].heldout_accuracy or 0.0 for index in (0, -1))
        result = audit(run, recompute=True)
        verdict = "sound" if result.sound else f"broken: {result.broken[0]}"
        self._note(
            f"After {status.steps_done} steps accuracy went from {first:.0%} to {last:.0%}.",
            f"The run is {verdict}.",
        )
        assert status.state == "finished" and result.sound
        assert self._is_small or last > first

    def tiny_direct(self) -> None:
        self._finish_tiny(self._folder / "direct", self._size.tiny, direct=True)

    def tiny_with_savings(self) -> None:
        savings = ["curriculum={}", "algorithm.train_rollouts=4", "overlap.lag=1"]
        self._finish_tiny(self._folder / "savings", [*self._size.tiny, *savings], direct=True)

    def tiny_under_prefect(self) -> None:
        self._finish_tiny(self._folder / "served", self._size.tiny, direct=False)

    def stops(self) -> None:
        from grpo_flow.storage.run_folder import RunFolder

        run = RunFolder(self._folder / "stopped")
        overrides = [*self._size.tiny, "rounds=1", "steps_per_round=16", "checkpoint.every_steps=0"]
        overrides.append("overlap.lag=1")  # The resumes must then bring back older policies too.
        command = [
            sys.executable,
            "-m",
            "grpo_flow.flows.cli",
            "train",
            "tiny",
            "--run",
            run.path,
            "--direct",
        ]
        kept: dict[Any, str] = {}
        for step, ending, code in ((3, signal.SIGKILL, -signal.SIGKILL), (7, signal.SIGTERM, 130)):
            with subprocess.Popen([*command, "--set", *overrides]) as process:
                while (
                    process.poll() is None and not (run.path / f"round-001/step-{step:04d}/sample").exists()
                ):
                    time.sleep(0.005)
                process.send_signal(ending)
            assert process.returncode == code, f"the run ended with {process.returncode}"
            kept = {
                each.address: each.id for each in run.artifacts() if each.address.stage != "checkpoint"
            } | kept
        self._note(f"SIGTERM left {len(run.addresses('checkpoint'))} checkpoint(s).")
        self._finish_tiny(run.path, overrides, direct=True)
        lost = [address for address, id in kept.items() if run.require(address).id != id]
        self._note(f"{len(lost)} of {len(kept)} artifacts were made again.")
        self._note(f"{len([*run.inexact_replays()])} resume(s) repeated the updates only up to rounding.")
        assert not lost

    def numerics(self) -> None:
        from gpu_measures import against_transformers

        self._note(
            "| precision | batches | mean log-prob error | gradient error | transformers' own |",
            "| --- " * 5 + "|",
        )
        rows = list(against_transformers(self._model, self._size.new_tokens))
        for row in rows:
            own = f"{row.plain_logprobs:.1e}, {row.plain_gradient:.1e}"
            self._note(
                f"| {row.precision} | {row.batching} | {row.logprobs:.1e} | {row.gradient:.1e} | {own} |"
            )
        self._note(
            "",
            "Errors are against transformers in float32, on each sequence alone. The gradient's is relative.",
        )
        assert all(row.is_close for row in rows)

    def profile(self) -> None:
        from gpu_measures import profiles

        for title, table in profiles(self._model, self._size.prompts, self._size.new_tokens):
            self._note(f"### {title}", "", *(f"    {line}" for line in table.splitlines()), "")

    def _step_config(self, engine: str) -> dict[str, Any]:
        """As `gsm8k`, with a rule reward alone, and prompts of about 100 tokens of which 30 are shared."""
        generator, prompts = random.Random(0), self._folder / "prompts.jsonl"
        texts = (
            "".join(generator.choices(string.ascii_letters, k=generator.randint(30, 110))) for _ in range(256)
        )
        prompts.write_text(
            "".join(json.dumps({"prompt": "x" * 30 + text, "answer": "1"}) + "\n" for text in texts)
        )
        return {
            "model": str(self._model),
            "data": {"train": str(prompts)},
            "rounds": 1,
            "steps_per_round": 3,
            "prompts_per_step": self._size.prompts,
            "sampling": {"engine": engine, "group_size": 8, "max_new_tokens": self._size.new_tokens},
            "learner": {"token_budget": 4096},
            "evaluation": {"max_prompts": 0},
        }

    def step(self) -> None:
        from step_time import measure

        def timed(name: str, *arguments: str) -> tuple[float, float]:
            result = measure(folder, *arguments)
            seconds, name = median(result["seconds"][1:]), f"{name} {result.get('setting', '')}"
            self._note(f"| {name} | {seconds:.2f} | {result['peak_gb']:.1f} | {result['mean_length']:.0f} |")
            shares.update(result.get("shares", {}))
            return seconds, result["peak_gb"]

        folder, has_vllm, shares = self._folder / "step", (self._folder / "uses-vllm").exists(), {}
        folder.mkdir()
        (folder / "config.yaml").write_text(json.dumps(self._step_config("vllm" if has_vllm else "torch")))
        self._note("| trainer | seconds a step | peak GB | tokens an output |", "| --- " * 4 + "|")
        ours = timed("grpo-flow", "ours")
        same_sampler = (
            ["use_vllm=true", "vllm_mode=colocate", "vllm_enable_sleep_mode=true"] if has_vllm else []
        )
        # vLLM takes a minute to start, so with it there is time for one setting.
        splits = self._size.trl_splits[:1] if has_vllm else self._size.trl_splits
        theirs = min(timed("TRL,", "trl", str(count), "stock", *same_sampler) for count in splits)
        speed, memory = theirs[0] / ours[0], ours[1] / theirs[1]
        verdict = "meets" if speed >= TARGET_SPEED and memory <= 1 else "misses"
        self._note(
            "",
            f"grpo-flow has {speed:.2f} times the speed of the fastest TRL, in {memory:.0%} of its memory.",
            f"That {verdict} the target of {TARGET_SPEED} times in no more memory, which is set for a GPU.",
            f"Its step goes to: {', '.join(f'{name} {share:.0%}' for name, share in shares.items())}.",
        )


if __name__ == "__main__":
    probe, place, size_name = sys.argv[1:]
    getattr(Probes(probe, Path(place), size_name), probe)()
