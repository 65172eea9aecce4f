"""One trainer's way to a held-out accuracy, for time_to_accuracy.py and savings.py.

The seconds are those of the steps alone. Loading the model and evaluating it count for neither trainer.
"""

import json
import tempfile
import time
from contextlib import suppress
from typing import Any

from grpo_flow.grpo_stages.config import Config
from grpo_flow.storage import Artifact


class Reached(KeyboardInterrupt):
    """Ends a run once it has the accuracy."""


def ours(config: Config, target: float) -> dict[str, Any]:
    """Train without Prefect, and with one stage at a time, so that evaluation can be left out of the time."""
    from unittest.mock import patch

    from grpo_flow.grpo_stages.execution.checkpointing import Checkpoints
    from grpo_flow.grpo_stages.execution.executor import Executor
    from grpo_flow.grpo_stages.operations.opening import open_to_train

    result: dict[str, Any] = {"seconds": 0.0, "sampled": 0, "trained": 0, "steps": 0, "curve": []}

    def counting(perform: Any, job: Any) -> Artifact:
        began, artifact = time.perf_counter(), perform(job)
        if job.address.facts.is_evaluation:
            summary = artifact.summary
            result["curve"].append(summary["accuracy"])
            if summary["accuracy"] >= target:
                raise Reached
        elif job.address.step:
            result["seconds"] += time.perf_counter() - began
            result["sampled"] += artifact.manifest.runtime["sampled_tokens"]
            result["trained"] += artifact.summary.get("trained_tokens", 0)
            result["steps"] += job.address.facts.is_update
        return artifact

    with (
        tempfile.TemporaryDirectory() as folder,
        open_to_train(folder, config) as opened,
        patch.object(Checkpoints, "save_before_stopping"),
        suppress(Reached),
    ):
        Executor(opened.folder).run(opened.rounds, counting)
    return result | {"reached": result["curve"][-1] >= target}


def theirs(config: Config, target: float, overrides: list[str]) -> dict[str, Any]:
    """Train with TRL on the word problems, with the config's rewards, batch, rate and order of prompts."""
    import datasets
    import torch
    import transformers
    import trl

    from grpo_flow.grpo_stages.data.order import batch_rows
    from grpo_flow.grpo_stages.data.readers.tasks import generate
    from grpo_flow.grpo_stages.rewards.math.checker import AnswerChecker

    def as_chat(row: dict[str, Any]) -> dict[str, Any]:
        return {"prompt": [{"role": "user", "content": row["prompt"]}], "answer": row["answer"]}

    train, test = generate("word_problems", "train", 1000), generate("word_problems", "test", 100)
    order = batch_rows(len(train), config.steps_per_round * config.prompts_per_step, 0, config.seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(config.model.name, padding_side="left")
    checker, limit, length = AnswerChecker(), config.sampling.max_new_tokens, config.rewards[1]
    result: dict[str, Any] = {"seconds": 0.0, "sampled": 0, "trained": 0, "steps": 0, "curve": []}

    def is_right(answer: str, ids: list[int]) -> bool:
        text = tokenizer.decode(ids, skip_special_tokens=True)
        return bool(checker.check(answer, text, tokenizer.eos_token_id in ids).correct)

    def reward(completion_ids: list[list[int]], answer: list[str], **_: Any) -> list[float]:
        result["sampled"] = result["trained"] = result["sampled"] + sum(map(len, completion_ids))
        return [
            is_right(gold, ids) - length.weight * abs(len(ids) - length.target) / limit
            for gold, ids in zip(answer, completion_ids, strict=True)
        ]

    @torch.no_grad()
    def accuracy(model: Any) -> float:
        prompts = [as_chat(row)["prompt"] for row in test]
        inputs = tokenizer.apply_chat_template(
            prompts, add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        outputs = model.generate(**inputs, max_new_tokens=limit, do_sample=False, use_cache=True)
        replies = outputs[:, inputs["input_ids"].shape[1] :].tolist()
        return sum(is_right(row["answer"], ids) for row, ids in zip(test, replies, strict=True)) / len(test)

    class Measuring(transformers.TrainerCallback):
        def on_train_begin(self, *arguments: Any, **keywords: Any) -> None:
            self.began = time.perf_counter()

        def on_step_end(self, _: Any, state: Any, control: Any, model: Any, **keywords: Any) -> None:
            result["seconds"] += time.perf_counter() - self.began
            result["steps"] = state.global_step
            if state.global_step % config.evaluation.every_steps == 0:
                result["curve"].append(accuracy(model))
                control.should_training_stop |= result["curve"][-1] >= target
            self.began = time.perf_counter()

    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "output_dir": folder,
            "use_cpu": not torch.cuda.is_available(),
            "model_init_kwargs": {"dtype": "float32"},
            "gradient_checkpointing": False,
            "per_device_train_batch_size": config.sampling.group_size,
            "gradient_accumulation_steps": config.prompts_per_step,
            "num_generations": config.sampling.group_size,
            "max_completion_length": limit,
            "temperature": config.sampling.temperature,
            "beta": config.algorithm.resolved().kl_coef,
            "loss_type": "grpo",
            "learning_rate": config.optimizer.learning_rate,
            "lr_scheduler_type": "constant",
            "max_steps": config.steps_per_round,
            "seed": config.seed,
            "shuffle_dataset": False,
            "pad_to_multiple_of": None,
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
        }
        settings |= {key: json.loads(value) for key, value in (each.split("=", 1) for each in overrides)}
        dataset = datasets.Dataset.from_list([as_chat(train[number]) for number in order])
        arguments = trl.GRPOConfig(**settings)
        trl.GRPOTrainer(config.model.name, reward, arguments, dataset, callbacks=[Measuring()]).train()
    checker.close()
    return result | {"reached": result["curve"][-1] >= target}
