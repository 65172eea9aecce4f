"""Whole GRPO steps of grpo-flow and of TRL, in turn, on the same model, prompts, precision and threads.

    python benchmarks/step_time.py short
    python benchmarks/step_time.py gsm8k fewshot --prompts gsm8k/train.jsonl

Each trainer runs in a process of its own from the pretrained weights. Its first step is not counted.
Beside TRL, grpo-flow runs twice: as configured, and lean, with the settings that save memory.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any

# Name -> prompts in a step, group size, new tokens, worked examples before each prompt.
WORKLOADS = {"short": (4, 8, 24, 0), "gsm8k": (2, 8, 96, 0), "fewshot": (1, 16, 48, 2)}
LEAN = ("learner.offload=true", "learner.activation_checkpointing=true")
WORKER = Path(__file__).with_name("step_worker.py")


def worked_examples(prompts: Path, count: int) -> str:
    from grpo_flow.flows.api import check

    rows = islice(check("tiny", [f"data={{train: {json.dumps(str(prompts))}}}"])["train"]["preview"], count)
    text = "".join(f"Question: {row['prompt']}\nAnswer: {row['answer']}\n\n" for row in rows)
    return text.replace("{", "(").replace("}", ")") + "Question: {prompt}\nAnswer:"


def config_of(workload: str, arguments: argparse.Namespace) -> dict[str, Any]:
    prompts, group_size, new_tokens, shots = WORKLOADS[workload]
    data: dict[str, Any] = {"train": {"task": "word_problems", "size": 1000}}
    if workload != "short":
        if arguments.prompts is None:
            sys.exit(
                f"{workload} needs --prompts: any prompt file with answers, such as GSM8K's train.jsonl."
            )
        data = {"train": str(arguments.prompts.absolute())}
    if shots:
        data["prompt_template"] = worked_examples(arguments.prompts.absolute(), shots)
    return {
        "model": {"name": arguments.model},
        "data": data,
        "rounds": 1,
        "steps_per_round": 1 + arguments.steps,
        "prompts_per_step": prompts,
        "sampling": {"engine": "torch", "group_size": group_size, "max_new_tokens": new_tokens},
        "algorithm": {"kl_coef": 0.04},
        "evaluation": {"max_prompts": 0},
    }


def measure(folder: Path, *arguments: str) -> dict[str, Any]:
    with (folder / "log").open("w+") as log:
        if subprocess.run([sys.executable, WORKER, folder, *arguments], stdout=log, stderr=log).returncode:
            log.seek(0)
            sys.exit(log.read()[-3000:])
    return json.loads((folder / "result.json").read_text())


def show(name: str, result: dict[str, Any]) -> None:
    seconds = result["seconds"][1:]
    each = " ".join(f"{value:.1f}" for value in seconds)
    in_files = f", and {result['offloaded_gb']:.1f} GB in files" if result.get("offloaded_gb") else ""
    print(
        f"  {name:<28} {median(seconds):6.2f} s a step ({each})  {result['peak_gb']:5.2f} GB{in_files}  "
        f"{result['mean_length']:.1f} tokens an output",
        flush=True,
    )


def run(workload: str, arguments: argparse.Namespace, folder: Path) -> None:
    (folder / "config.yaml").write_text(json.dumps(config_of(workload, arguments)))
    ours = measure(folder, "ours", *arguments.set)
    print(f"{workload}: {ours['hardware']}, {ours['threads']} threads, {ours['precision']}")
    show("grpo-flow", ours)
    print("    " + ", ".join(f"{name} {share:.1%}" for name, share in ours["shares"].items()))
    print(
        f"    {ours['tree_tokens']:,.0f} tokens computed of {ours['padded_tokens']:,.0f} in the "
        "padded batch, at "
        f"{ours['gflops']:.0f} GFLOP/s: {ours['gflops'] / ours['peak_gflops']:.0%} of the measured "
        f"{ours['peak_gflops']:.0f}",
        flush=True,
    )
    both = {"grpo-flow": ours}
    if arguments.trl_splits:
        shutil.rmtree(folder / "run")
        both["lean"] = measure(folder, "ours", *arguments.set, *LEAN)
        show("grpo-flow, lean", both["lean"])
    results = [
        measure(folder, "trl", str(splits), allocator, *arguments.trl_set)
        for allocator in arguments.trl_allocators
        for splits in arguments.trl_splits
    ]
    for theirs in sorted(results, key=lambda result: median(result["seconds"][1:])):  # The fastest first.
        show(f"TRL, {theirs['setting']}", theirs)
        for name, own in both.items():
            speed = median(theirs["seconds"][1:]) / median(own["seconds"][1:])
            memory = own["peak_gb"] / theirs["peak_gb"]
            with_files = memory + own["offloaded_gb"] / theirs["peak_gb"]
            note = f" ({with_files:.0%} with its files)" if own["offloaded_gb"] else ""
            print(f"    {name} has {speed:.1f}x its speed, at {memory:.0%} of its memory{note}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--prompts", type=Path, help="the prompt file for gsm8k and fewshot")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub id or an absolute path"
    )
    parser.add_argument("--steps", type=int, default=3, help="timed steps")
    parser.add_argument(
        "--set", nargs="+", default=[], metavar="KEY=VALUE", help="overrides of grpo-flow's config"
    )
    parser.add_argument(
        "--trl-splits",
        nargs="*",
        type=int,
        default=[1, 4],
        metavar="N",
        help="numbers of micro-batches to try; the fastest counts, and none leaves TRL out",
    )
    parser.add_argument(
        "--trl-allocators",
        nargs="+",
        choices=["stock", "tuned"],
        default=["stock", "tuned"],
        help="TRL as it comes, and with freed memory kept as grpo-flow keeps it",
    )
    parser.add_argument(
        "--trl-set", nargs="+", default=[], metavar="KEY=VALUE", help="overrides of TRL's GRPOConfig"
    )
    arguments = parser.parse_args()
    for workload in arguments.workloads:
        with tempfile.TemporaryDirectory() as folder:
            run(workload, arguments, Path(folder))


if __name__ == "__main__":
    main()
