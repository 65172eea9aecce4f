"""The settings of verl's `main_ppo`, as its command line gives them."""

import re

from .foreign import Foreign, Settings

ACTOR, ROLLOUT, MODEL = (f"actor_rollout_ref.{part}" for part in ("actor", "rollout", "model"))
DEFAULTS: Settings = {
    **{"data.train_batch_size": 1024, "data.max_prompt_length": 512, "data.max_response_length": 512},
    **{"data.shuffle": True, "data.truncation": "error", "algorithm.adv_estimator": "gae"},
    **{"algorithm.norm_adv_by_std_in_grpo": True, "algorithm.kl_ctrl.kl_coef": 0.001},
    **{"algorithm.gamma": 1.0, "algorithm.lam": 1.0, "critic.optim.lr": 1e-5},
    **{f"{ACTOR}.optim.lr": 1e-6, f"{ACTOR}.optim.weight_decay": 0.01, f"{ACTOR}.optim.min_lr_ratio": 0.0},
    **{f"{ACTOR}.optim.lr_scheduler_type": "constant", f"{ACTOR}.ppo_mini_batch_size": 256},
    **{f"{ACTOR}.loss_agg_mode": "token-mean", f"{ACTOR}.policy_loss.loss_mode": "vanilla"},
    **{f"{ACTOR}.kl_loss_coef": 0.001, f"{ACTOR}.kl_loss_type": "low_var_kl", f"{ACTOR}.clip_ratio_c": 3.0},
    **{
        f"{ROLLOUT}.n": 1,
        f"{ROLLOUT}.gpu_memory_utilization": 0.5,
        f"{ROLLOUT}.tensor_model_parallel_size": 2,
    },
    **{f"{MODEL}.enable_gradient_checkpointing": True, f"{MODEL}.lora_alpha": 16},
    **{f"{ACTOR}.clip_ratio{side}": 0.2 for side in ("", "_low", "_high")},
    **{"trainer.total_epochs": 30, "trainer.n_gpus_per_node": 8, "trainer.nnodes": 1},
    **{"trainer.logger": ["console", "wandb"], "custom_reward_function.name": "compute_score"},
}
# Other names that some versions of verl have for a setting.
RENAMED = {
    "reward.custom_": "custom_",
    "reward.reward_model.": "reward_model.",
    f"{MODEL}.lora.rank": f"{MODEL}.lora_rank",
    f"{MODEL}.lora.alpha": f"{MODEL}.lora_alpha",
    f"{ACTOR}.optim.clip_grad": f"{ACTOR}.grad_clip",
    f"{ACTOR}.optim.warmup_style": f"{ACTOR}.optim.lr_scheduler_type",
}
# These change only speed, memory, logging or storage.
HARMLESS = re.compile(
    r"micro_batch_size|fsdp_config|megatron|profiler|_token_len_|use_dynamic_bsz|use_remove_padding|ulysses"
    r"|use_fused|use_liger|torch_compile|offload|\.strategy$|_workers$|free_cache|chunked_prefill|max_num_"
    r"|^ray_|use_shm|val_batch_size|return_raw|load_format|layered_summon|rollout\.mode$"
    r"|^trainer\.(?:project_name|experiment_name|default_|resume_|val_before|log_val|max_\w+_to_keep|use_legacy)"
)
_SAME = {
    **{"model.name": f"{MODEL}.path", "seed": "data.seed", "prompts_per_step": "data.train_batch_size"},
    **{"data.prompt_column": "data.prompt_key", "data.max_prompt_tokens": "data.max_prompt_length"},
    **{"sampling.group_size": f"{ROLLOUT}.n", "sampling.max_new_tokens": "data.max_response_length"},
    **{f"sampling.{key}": f"{ROLLOUT}.{key}" for key in ("temperature", "top_p")},
    **{f"sampling.vllm.{key}": f"{ROLLOUT}.{key}" for key in ("gpu_memory_utilization", "enforce_eager")},
    **{"algorithm.clip_high": f"{ACTOR}.clip_ratio_high", "algorithm.entropy_coef": f"{ACTOR}.entropy_coeff"},
    **{"algorithm.updates_per_batch": f"{ACTOR}.ppo_epochs", "optimizer.learning_rate": f"{ACTOR}.optim.lr"},
    **{f"optimizer.{key}": f"{ACTOR}.optim.{key}" for key in ("weight_decay", "betas")},
    "optimizer.max_grad_norm": f"{ACTOR}.grad_clip",
    "learner.activation_checkpointing": f"{MODEL}.enable_gradient_checkpointing",
}


def _listed(value: object) -> list[str]:
    return list(map(str, value)) if isinstance(value, list) else [str(value)] if value else []


def _data(job: Foreign) -> Settings:
    train, tests = _listed(job["data.train_files"]), _listed(job["data.val_files"])
    if not job["data.filter_overlong_prompts"] and job["data.truncation"] != "error":
        job.lose("data.truncation", "longer prompts are left out, and not cut")
    return {
        "data.train": [{"path": each} for each in train]
        if train[1:]
        else {"path": train[0]}
        if train
        else None,
        "data.test": {"path": tests[0]} if tests else None,
        **{f"data.test_sets.set_{number}": {"path": each} for number, each in enumerate(tests[1:], 2)},
        "data.chat_template_kwargs": job.under("data.apply_chat_template_kwargs") or None,
        "evaluation.max_prompts": job.count("data.val_max_samples") or 2**17,
        "evaluation.every_steps": job.count("trainer.test_freq"),
    }


def _algorithm(job: Foreign) -> Settings:
    name = job.choose("algorithm.adv_estimator", {"grpo": "grpo", "gae": "ppo"}, "grpo")
    if name == "grpo" and not job["algorithm.norm_adv_by_std_in_grpo"]:
        name = "dr_grpo"
    name = job.choose(f"{ACTOR}.policy_loss.loss_mode", {"vanilla": name, "gspo": "gspo"}, name)
    modes = {"token-mean": "batch", "seq-mean-token-mean": "output", "seq-mean-token-sum-norm": "constant"}
    # Our PPO has its KL term in the reward, and the other methods have theirs in the loss.
    in_loss = job[f"{ACTOR}.kl_loss_coef"], f"{ACTOR}.use_kl_loss"
    in_reward = job["algorithm.kl_ctrl.kl_coef"], "algorithm.use_kl_in_reward"
    (weight, own), (_, other) = (in_reward, in_loss) if name == "ppo" else (in_loss, in_reward)
    if job[other]:
        job.lose(other, f"{name} has its KL term in the {'reward' if name == 'ppo' else 'loss'}")
    if job[own] and name != "ppo":
        job.choose(f"{ACTOR}.kl_loss_type", {"low_var_kl": None, "k3": None}, "low_var_kl")
    size, part = job.count("data.train_batch_size") or 1, job.count(f"{ACTOR}.ppo_mini_batch_size") or 1
    if size > part or (job.count(f"{ACTOR}.ppo_epochs") or 1) > 1:
        job.lose(f"{ACTOR}.clip_ratio_c", "there is no second clip for negative advantages")
    if job[f"{ACTOR}.clip_ratio"] not in (0.2, job[f"{ACTOR}.clip_ratio_low"]):
        job.lose(f"{ACTOR}.clip_ratio", "clip_ratio_low and clip_ratio_high take its place")
    of_ppo = {
        "gamma": "algorithm.gamma",
        "gae_lambda": "algorithm.lam",
        "critic_learning_rate": "critic.optim.lr",
    }
    return {
        "algorithm.name": name,
        "algorithm.denominator": job.choose(f"{ACTOR}.loss_agg_mode", modes, "batch"),
        "algorithm.kl_coef": weight if job[own] else 0,
        "algorithm.reset_reference": False,
        "algorithm.clip": job[f"{ACTOR}.clip_ratio_low"],
        "algorithm.mini_batches": max(1, size // part),
        **{f"algorithm.{ours}": job[theirs] for ours, theirs in of_ppo.items() if name == "ppo"},
    }


def _rewards(job: Foreign) -> list[Settings] | None:
    if job["reward_model.enable"]:
        if job["custom_reward_function.path"]:
            job.lose(
                "custom_reward_function.path",
                "only the reward model is used. To add it, list it in `rewards`",
            )
        return [{"kind": "classifier", "model": job["reward_model.model.path"]}]
    if path := job["custom_reward_function.path"]:
        kwargs = job.under("custom_reward_function.reward_kwargs")
        return [
            {
                "kind": "function",
                "path": f"{path}:{job['custom_reward_function.name']}",
                "kwargs": kwargs or None,
            }
        ]
    job.lost.append(
        "verl picks a built-in reward by `data_source`. This uses math_answer, which accepts more forms"
    )
    return None


def converted(job: Foreign) -> Settings:
    """Return our settings, by dotted key. Those that are None stay at our defaults."""
    steps, epochs = job.count("trainer.total_training_steps"), job["trainer.total_epochs"]
    schedule = job.choose(
        f"{ACTOR}.optim.lr_scheduler_type", {"constant": "constant", "cosine": "cosine"}, "constant"
    )
    warmup, ratio = job.count(f"{ACTOR}.optim.lr_warmup_steps"), job[f"{ACTOR}.optim.lr_warmup_steps_ratio"]
    processes = (job.count("trainer.n_gpus_per_node") or 1) * (job.count("trainer.nnodes") or 1)
    if job[f"{ROLLOUT}.name"]:
        job.choose(f"{ROLLOUT}.name", {"vllm": None, "hf": None}, "vLLM")
    settings = {ours: job[theirs] for ours, theirs in _SAME.items()} | _data(job) | _algorithm(job)
    settings |= {
        "rounds": 1,
        **({"steps_per_round": steps} if steps else {"epochs": epochs}),
        "rewards": _rewards(job),
        "sampling.top_k": job.count(f"{ROLLOUT}.top_k"),
        "sampling.vllm.tensor_parallel_size": min(
            processes, job.count(f"{ROLLOUT}.tensor_model_parallel_size") or 1
        ),
        "optimizer.schedule": schedule,
        "optimizer.final_fraction": None if schedule == "constant" else job[f"{ACTOR}.optim.min_lr_ratio"],
        **({"optimizer.warmup_steps": warmup} if warmup else {"optimizer.warmup_ratio": ratio}),
        "learner.processes": processes,
        "checkpoint.every_steps": job.count("trainer.save_freq"),
        "trackers": [
            each for each in _listed(job["trainer.logger"]) if each in ("tensorboard", "wandb", "mlflow")
        ]
        or None,
    }
    if rank := job.count(f"{MODEL}.lora_rank"):
        targets = job[f"{MODEL}.target_modules"]
        settings |= {"lora.rank": rank, "lora.alpha": job[f"{MODEL}.lora_alpha"]}
        settings["lora.target_modules"] = targets if isinstance(targets, list) else None
    return settings
