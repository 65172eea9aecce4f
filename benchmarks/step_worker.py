"""One trainer's steps, for step_time.py: FOLDER ours, then FOLDER trl SPLITS ALLOCATOR. Overrides follow."""

import json
import os
import resource
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

import psutil
import torch

from grpo_flow.grpo_stages.config.loading import stored_config
from grpo_flow.storage import open_run
from grpo_flow.storage.run_folder import RunFolder


def clock() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def peak_gb() -> float:
    """The GPU's, or else this process's peak and what its children hold, such as Prefect's server."""
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_reserved() / 1e9
    children = sum(child.memory_info().rss for child in psutil.Process().children(recursive=True))
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 + children) / 1e9


def offloaded_gb() -> float:
    """In nameless temporary files. The kernel caches them where it has room, outside any process's memory."""
    mappings = psutil.Process().memory_maps()
    return sum(each.size for each in mappings if each.path.startswith(f"{tempfile.gettempdir()}/#")) / 1e9


@torch.no_grad()
def peak_gflops(device: str, precision: str) -> float:
    """Of a large matrix product, by the faster back end."""
    from grpo_flow.grpo_stages.engines.cpu.matmul import OneDnnLinear, has_onednn

    size, dtype = 2048 if device == "cpu" else 8192, getattr(torch, precision)
    tries_onednn = device == "cpu" and has_onednn(precision)
    inputs, seconds = torch.randn(size, size, device=device, dtype=dtype), []
    for kind in [torch.nn.Linear, OneDnnLinear][: 1 + tries_onednn]:
        layer = kind(size, size, False, device, dtype)
        for _ in range(8):
            began = clock()
            layer(inputs)
            seconds.append(clock() - began)
    return 2 * size**3 / min(seconds) / 1e9


def work_done(folder: Path) -> dict[str, float]:
    """Means over the timed steps. A token costs 10 FLOP a weight: sampling 2, reference 2, training 6."""
    import transformers

    from grpo_flow.grpo_stages.engines.prefix_tree.packing import pack_trees

    with torch.device("meta"):
        shape = transformers.AutoConfig.from_pretrained(folder / "round-000/model/tokenizer")
        model = transformers.AutoModelForCausalLM.from_config(shape)
    head = model.get_output_embeddings().weight.numel()
    body = sum(each.numel() for each in model.base_model.parameters()) - head
    budget, steps = stored_config(RunFolder(folder)).learner.token_budget, []
    for _, rows in open_run(folder).table("sample/rollouts").query("step > 1").groupby("step"):
        prompts, outputs = rows.prompt_ids.map(len), rows.completion_ids.map(len)
        sequences = [[*row.prompt_ids, *row.completion_ids[:-1]] for row in rows.itertuples()]
        trees = list(pack_trees(sequences, budget))
        nodes = sum(len(tree.tokens) for tree in trees)
        predicting = sum(
            len({node for index, path in tree.paths.items() for node in path[prompts.iloc[index] - 1 :]})
            for tree in trees
        )
        padded = len(rows) * (prompts.max() + outputs.max())
        steps.append((nodes, padded, 10 * (body * nodes + head * predicting) / 1e9, outputs.mean()))
    return dict(
        zip(
            ("tree_tokens", "padded_tokens", "gflop", "mean_length"),
            map(fmean, zip(*steps, strict=True)),
            strict=True,
        )
    )


class TimedStepsDone(KeyboardInterrupt):
    """Spares the checkpoint at the round's end, which neither trainer is timed on."""


def ours(folder: Path, overrides: list[str]) -> dict[str, Any]:
    """Under Prefect, as a user runs it. A step lasts from the start of one `sample` to that of the next."""
    os.environ |= {
        "PREFECT_HOME": str(folder / "prefect"),
        "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "CRITICAL",
    }
    from grpo_flow.flows.api import train
    from grpo_flow.grpo_stages.engines.models import causal_model
    from grpo_flow.grpo_stages.engines.sampling import torch_sampler, vllm_sampler
    from grpo_flow.grpo_stages.engines.training import learner, reward_model
    from grpo_flow.grpo_stages.execution.checkpointing import Checkpoints
    from grpo_flow.grpo_stages.execution.executor import Executor
    from grpo_flow.grpo_stages.rewards.scorer import Scorer

    marks: list[float] = []
    spent: Counter[str] = Counter()
    result: dict[str, Any] = {}

    def timed(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            began, value = clock(), function(*arguments)
            spent[name] += (clock() - began) * (len(marks) > 1)
            return value

        return call

    parts: list[tuple[str, type, str]] = [
        *(
            ("sampling", kind, name)
            for kind in (torch_sampler.TorchSampler, vllm_sampler.VllmSampler)
            for name in ("sample", "sync")
        ),
        ("rewards", Scorer, "labels"),
        ("rewards", reward_model.RewardModel, "score"),
        ("reference", causal_model.CausalModel, "logprobs"),
        ("gradient", learner.TorchLearner, "backward"),
        ("optimizer", learner.TorchLearner, "step"),
        ("digest", learner.TorchLearner, "weights_digest"),
    ]
    for name, kind, method in parts:
        setattr(kind, method, timed(name, getattr(kind, method)))
    perform = Executor.perform

    def marking(self: Executor, job: Any) -> Any:
        is_over = job.address.round > 0 and job.address.step is None
        marks.extend([clock()] * (is_over or job.stage.name == "sample"))
        if is_over:
            result.update(self.services.hosting.describe(), peak_gb=peak_gb(), offloaded_gb=offloaded_gb())
            raise TimedStepsDone
        return perform(self, job)

    Executor.perform = marking  # type: ignore[method-assign]
    Checkpoints.save_before_stopping = lambda _: None  # type: ignore[method-assign]
    with suppress(TimedStepsDone):
        train(folder / "config.yaml", folder / "run", overrides)
    seconds = [later - earlier for earlier, later in pairwise(marks)]
    shares = {name: value / sum(seconds[1:]) for name, value in spent.items()}
    work = work_done(folder / "run")
    return (
        result
        | work
        | {
            "seconds": seconds,
            "shares": shares | {"Prefect, storage and all else": 1 - sum(shares.values())},
            "gflops": work["gflop"] / fmean(seconds[1:]),
            "peak_gflops": peak_gflops(result["device"], result["precision"]),
        }
    )


def prompts_as_text(run: Path, tokenizer: Any) -> list[dict[str, str]]:
    """Already templated, and such that they tokenize to the very ids that we sampled from."""
    rows = []
    for row in open_run(run).rollouts().drop_duplicates("group_id").itertuples():
        ids = list(row.prompt_ids)
        texts = (tokenizer.decode(ids[start:]) for start in (0, 1))  # The tokenizer may add a BOS itself.
        text = next((text for text in texts if tokenizer(text)["input_ids"] == ids), None)
        if text is None:
            sys.exit(f"TRL cannot be given the same tokens for {row.prompt!r}. Choose other prompts.")
        rows.append({"prompt": text, "answer": row.answer})
    return rows


def theirs(folder: Path, splits: int, allocator: str, overrides: list[str]) -> dict[str, Any]:
    """With the settings and prompts of our run. Activation checkpointing is off, for speed."""
    import datasets
    import transformers
    import trl

    from grpo_flow.grpo_stages.engines.cpu.allocator import keep_freed_memory
    from grpo_flow.grpo_stages.rewards.math.checker import AnswerChecker

    if allocator == "tuned":  # It is no setting of TRL's, but any user could ask glibc for it.
        keep_freed_memory()
    run = RunFolder(folder / "run")
    config, runtime = stored_config(run), run.artifacts("update")[0].manifest.runtime
    if config.algorithm.name != "grpo" or config.lora or config.reward_model:
        sys.exit(
            "TRL is timed only on plain GRPO with a rule reward. Leave it out with an empty --trl-splits."
        )
    rows = prompts_as_text(run.path, transformers.AutoTokenizer.from_pretrained(config.model.name))
    checker, marks, lengths = AnswerChecker(), [clock()], []

    def reward(
        completions: list[str], completion_ids: list[list[int]], answer: list[str], **_: Any
    ) -> list[float]:
        lengths.append(fmean(map(len, completion_ids)))
        pairs = zip(answer, completions, strict=True)
        return [float(bool(checker.check(gold, text, True, False)[0])) for gold, text in pairs]

    class Marking(transformers.TrainerCallback):
        def on_step_end(self, *arguments: Any, **keywords: Any) -> None:
            marks.append(clock())

    batch = config.prompts_per_step * config.sampling.group_size
    micro_batch = max(1, batch // splits)
    settings: dict[str, Any] = dict(  # noqa: C408 (they read as TRL's arguments)
        output_dir=str(folder / "trl"),
        model_init_kwargs={"dtype": "float32"},
        use_cpu=runtime["device"] == "cpu",
        bf16=runtime["precision"] == "bfloat16",
        gradient_checkpointing=False,
        optim="adamw_torch_fused",
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=batch // micro_batch,
        num_generations=config.sampling.group_size,
        max_completion_length=config.sampling.max_new_tokens,
        beta=config.algorithm.resolved().kl_coef,
        learning_rate=config.optimizer.learning_rate,
        temperature=config.sampling.temperature,
        num_iterations=config.algorithm.updates_per_batch,
        loss_type="grpo",
        use_bias_correction_kl=config.algorithm.kl_gradient == "corrected",
        pad_to_multiple_of=None,  # On some GPUs it would pad 24 tokens to 128.
        max_steps=config.steps_per_round * config.algorithm.updates_per_batch,
        shuffle_dataset=False,
        save_strategy="no",
        report_to="none",
    )
    for key, value in (each.split("=", 1) for each in overrides):
        settings[key] = value
        with suppress(ValueError):  # Not as YAML, which takes 1e-6 for text.
            settings[key] = json.loads(value)
    dataset = datasets.Dataset.from_list(rows)
    trl.GRPOTrainer(
        config.model.name, reward, trl.GRPOConfig(**settings), dataset, callbacks=[Marking()]
    ).train()
    return {
        "seconds": [later - earlier for earlier, later in pairwise(marks[:: settings["num_iterations"]])],
        "peak_gb": peak_gb(),
        "mean_length": fmean(lengths[1:]),
        "setting": f"micro-batch {micro_batch}, {allocator}",
    }


if __name__ == "__main__":
    place, trainer, *rest = sys.argv[1:]
    measured = (
        ours(Path(place), rest) if trainer == "ours" else theirs(Path(place), int(rest[0]), rest[1], rest[2:])
    )
    Path(place, "result.json").write_text(json.dumps(measured))
