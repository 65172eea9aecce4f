"""The fields of TRL 1.20's `GRPOConfig`, and the arguments of its `grpo` command."""

import math
import re
from pathlib import Path

from .foreign import Foreign, Settings

DEFAULTS: Settings = {
    **{"per_device_train_batch_size": 8, "gradient_accumulation_steps": 1, "num_processes": 1, "seed": 42},
    **{"num_train_epochs": 3, "num_generations": 8, "num_iterations": 1, "max_completion_length": 512},
    **{"learning_rate": 1e-6, "lr_scheduler_type": "linear", "adam_beta1": 0.9, "adam_beta2": 0.999},
    **{"adam_epsilon": 1e-8, "max_grad_norm": 1.0, "optim": "adamw_torch_fused", "repetition_penalty": 1.0},
    **{"beta": 0.0, "epsilon": 0.2, "loss_type": "dapo", "scale_rewards": "group", "shuffle_dataset": True},
    **{"importance_sampling_level": "token", "use_bias_correction_kl": True, "top_entropy_quantile": 1.0},
    **{"multi_objective_aggregation": "sum_then_normalize", "eval_strategy": "no", "save_strategy": "steps"},
    **{"save_steps": 500, "logging_steps": 10, "lora_r": 16, "lora_alpha": 32, "lora_dropout": 0.05},
    **{"dataset_train_split": "train", "dataset_test_split": "test", "train_sampling_strategy": "random"},
    **{"vllm_importance_sampling_correction": True, "vllm_importance_sampling_mode": "sequence_mask"},
    **{"vllm_importance_sampling_clip_max": 3.0, "lora_task_type": "CAUSAL_LM"},
}
# These change only speed, memory, logging or storage, or act only beside a setting that is reported itself.
HARMLESS = re.compile(
    r"^(?:_|vllm_(?!importance|structured)|ddp_|fsdp|deepspeed|ds3_|dataloader_|hub_|trackio_|log|eval_|save_"
    r"|torch_|sapo_|vespo_|ref_model_|entropy_(?:coef_|target)|bnb_|use_liger|accelerator|include_|do_)"
    r"|^(?:output_dir|overwrite_output_dir|run_name|project|dtype|attn_implementation|tf32|local_rank|use_cache"
    r"|disable_tqdm|pad_to_multiple_of|length_column_name|skip_memory_metrics|average_tokens_across_devices"
    r"|per_device_eval_batch_size|num_completions_to_print|remove_unused_columns|disable_dropout)$|_kwargs\.use_re"
)
_OWN_REWARDS = (
    "accuracy_reward",
    "reasoning_accuracy_reward",
    "think_format_reward",
    "get_soft_overlong_punishment",
)
_OVERLONG = {"max_completion_len": 1280, "soft_punish_cache": 256}  # What TRL's command gives that factory.
NO_LIMIT = 2**17


def _rewards(job: Foreign) -> list[Settings]:
    rewards: list[Settings] = []
    if model := job["reward_model_name_or_path"]:
        rewards.append({"kind": "classifier", "model": model})
    names = job["reward_funcs"] or []
    for name in [names] if isinstance(names, str) else names:
        module, _, function = str(name).rpartition(".")
        if not module and name not in _OWN_REWARDS:
            job.lost.append(f"The reward {name} is not one of TRL's. Give it the `path` of its function")
            module = "YOUR_REWARDS.py"
        rewards.append({"kind": "function", "path": f"{module or 'trl.rewards'}:{function}"})
        if name == "get_soft_overlong_punishment":
            rewards[-1]["kwargs"] = _OVERLONG
    if weights := job["reward_weights"]:
        if len(weights) != len(rewards):
            job.lose("reward_weights", "give each entry of `rewards` its `weight`")
        else:
            rewards = [reward | {"weight": weight} for reward, weight in zip(rewards, weights, strict=True)]
    if not rewards:
        job.lost.append(
            "No reward is named, so this uses math_answer. Put the script's functions in `rewards`"
        )
    return rewards


def _data(job: Foreign) -> Settings:
    evaluates = job["eval_strategy"] not in ("no", False)
    settings: Settings = {"data.chat_template": False, "data.max_prompt_tokens": NO_LIMIT}
    if name := job["dataset_name"]:
        source = {"dataset": name, "subset": job["dataset_config"]}
        source = {"path": name} if Path(name).exists() else source
        settings["data.train"] = source | {
            "split": None if Path(name).is_file() else job["dataset_train_split"]
        }
        if evaluates and not Path(name).is_file():
            settings["data.test"] = source | {"split": job["dataset_test_split"]}
    if mixture := job["datasets"]:
        names = {"dataset": "path", "subset": "name", "split": "split"}
        settings["data.train"] = [{ours: each.get(key) for ours, key in names.items()} for each in mixture]
        if any(each.keys() - names.values() for each in mixture):
            job.lose("datasets", "only `path`, `name` and `split` are carried over")
    if job["eval_strategy"] == "epoch":
        job.lose("eval_strategy", "this evaluates only at the end. Set `rounds` to the number of epochs")
    if job.is_null("max_completion_length"):
        job.lose("max_completion_length", "there must be a limit")
    if limit := job.count("max_prompt_length"):
        job.lose("max_prompt_length", "longer prompts are left out, where TRL cut them")
        settings["data.max_prompt_tokens"] = limit
    return settings | {"evaluation.max_prompts": NO_LIMIT if evaluates else 0}


def _batches(job: Foreign) -> Settings:
    """TRL counts rollouts and optimizer steps, where we count prompts and batches."""
    at_once = (job.count("per_device_train_batch_size") or 1) * (processes := job.count("num_processes") or 1)
    per_update = at_once * (job.count("gradient_accumulation_steps") or 1)
    # With less than `per_update`, TRL samples several times from the same weights, which is one batch here.
    size = max(
        job.count("generation_batch_size") or 0,
        at_once * (job.count("steps_per_generation") or 0),
        per_update,
    )
    prompts, passes = max(1, size // (job.count("num_generations") or 1)), job.count("num_iterations") or 1
    parts = min(prompts, size // per_update)

    def batches(key: str) -> int | None:
        if isinstance(job[key], float) and 0 < job[key] < 1:
            job.lose(key, "give a number of steps, and not a share")
            return None
        return (updates := job.count(key)) and math.ceil(updates / (parts * passes))

    warmup = job["warmup_steps"] or job["warmup_ratio"] or 0
    evaluates_by = "eval_steps" if job["eval_steps"] else "logging_steps"
    steps, epochs = batches("max_steps"), job["num_train_epochs"]
    return {
        "rounds": 1,
        **({"steps_per_round": steps} if steps else {"epochs": epochs}),
        "prompts_per_step": prompts,
        "learner.processes": processes,
        "algorithm.mini_batches": parts,
        "algorithm.updates_per_batch": passes,
        **(
            {"optimizer.warmup_ratio": warmup}
            if warmup < 1
            else {"optimizer.warmup_steps": batches("warmup_steps")}
        ),
        "checkpoint.every_steps": batches("save_steps") if job["save_strategy"] == "steps" else 0,
        "evaluation.every_steps": batches(evaluates_by) if job["eval_strategy"] == "steps" else None,
    }


def _algorithm(job: Foreign) -> Settings:
    is_scaled = job.choose(
        "scale_rewards", {"group": True, "true": True, "none": False, "false": False}, True
    )
    name = "grpo" if is_scaled else "dr_grpo"
    if job["importance_sampling_level"] == "sequence":
        name = "gspo"
        if not is_scaled:
            job.lose("scale_rewards", "gspo always divides by the group's spread")
    denominators = {"grpo": "output", "dr_grpo": "constant", "dapo": "batch", "bnpo": "batch"}
    return {
        "algorithm.name": name,
        "algorithm.denominator": job.choose("loss_type", denominators, "batch"),
        "algorithm.kl_coef": job["beta"],
        "algorithm.kl_gradient": "corrected" if job["use_bias_correction_kl"] else "paper",
        "algorithm.reset_reference": False,
    }


_SAME = {
    **{"model.name": "model_name_or_path", "model.revision": "model_revision", "seed": "seed"},
    **{"sampling.group_size": "num_generations", "sampling.max_new_tokens": "max_completion_length"},
    **{f"sampling.{key}": key for key in ("temperature", "top_p", "min_p")},
    **{"algorithm.clip": "epsilon", "algorithm.clip_high": "epsilon_high"},
    **{"algorithm.entropy_coef": "entropy_coef", "algorithm.mask_truncated": "mask_truncated_completions"},
    **{f"optimizer.{key}": key for key in ("learning_rate", "weight_decay", "max_grad_norm")},
    **{f"data.{key}": key for key in ("chat_template_kwargs", "system_prompt")},
    "learner.deterministic": "full_determinism",
}


def converted(job: Foreign) -> Settings:
    """Return our settings, by dotted key. Those that are None stay at our defaults."""
    schedules = {
        "linear": "linear",
        "cosine": "cosine",
        "constant": "constant",
        "constant_with_warmup": "constant",
    }
    schedule, turns = job.choose("lr_scheduler_type", schedules, "linear"), job["max_tool_calling_iterations"]
    trackers = job["report_to"] if isinstance(job["report_to"], list) else [job["report_to"]]
    settings = (
        {ours: job[theirs] for ours, theirs in _SAME.items()} | _data(job) | _batches(job) | _algorithm(job)
    )
    settings |= {
        "rewards": _rewards(job) or None,
        "sampling.top_k": job.count("top_k"),
        "sampling.max_turns": None if turns is None else turns + 1,
        "optimizer.betas": [job["adam_beta1"], job["adam_beta2"]],
        "optimizer.schedule": schedule,
        "optimizer.final_fraction": None if schedule == "constant" else 0,
        "learner.precision": "bfloat16" if job["bf16"] else None,
        "learner.device": "cpu" if job["use_cpu"] else None,
        "learner.activation_checkpointing": False
        not in (job["gradient_checkpointing"], job["activation_checkpointing"]),
        "trackers": [each for each in trackers if each in ("tensorboard", "wandb", "mlflow")] or None,
    }
    if job["lr_scheduler_type"] == "constant":  # That schedule ignores any warm-up.
        settings |= {"optimizer.warmup_ratio": None, "optimizer.warmup_steps": None}
    if job["use_vllm"]:
        settings["sampling.engine"] = "vllm"
        settings |= {
            f"sampling.vllm.{key}": job[f"vllm_{key}"]
            for key in ("gpu_memory_utilization", "tensor_parallel_size")
        }
    if job["use_peft"]:
        targets = job["lora_target_modules"]
        settings |= {"lora.rank": job["lora_r"], "lora.alpha": job["lora_alpha"]}
        if targets not in ("all-linear", ["all-linear"]):  # Without any, peft adapts these in most models.
            settings["lora.target_modules"] = (
                [targets] if isinstance(targets, str) else targets or ["q_proj", "v_proj"]
            )
        if job["lora_dropout"]:
            job.lose("lora_dropout", "there is no dropout, since it would make the log-probs random")
    return settings
