"""Moving a job over from TRL or verl."""

import dataclasses

import pandas as pd
import pytest
import torch
import yaml
from runs import tables

from grpo_flow.flows.api import audit, convert, train
from grpo_flow.grpo_stages.operations.convert.trl import DEFAULTS
from grpo_flow.storage import UserError, open_run

VERL = """#!/bin/bash
set -x
DATA=${DATA:-data}
LENGTH=$((4 * 7))
python3 -m verl.trainer.main_ppo \\
    algorithm.adv_estimator=grpo \\
    data.train_files="['$DATA/a/train.parquet','$DATA/b/train.parquet']" data.val_files=$DATA/test.parquet \\
    data.train_batch_size=4 data.max_response_length=$LENGTH data.truncation='error' \\
    actor_rollout_ref.model.path=MODEL actor_rollout_ref.model.use_remove_padding=True \\
    actor_rollout_ref.actor.optim.lr=1e-4 actor_rollout_ref.actor.ppo_mini_batch_size=2 \\
    actor_rollout_ref.actor.use_kl_loss=True actor_rollout_ref.actor.kl_loss_type=low_var_kl \\
    actor_rollout_ref.rollout.n=3 actor_rollout_ref.rollout.name=vllm actor_rollout_ref.rollout.top_k=-1 \\
    +actor_rollout_ref.actor.mystery=7 actor_rollout_ref.rollout.temperature=$WARMTH \\
    custom_reward_function.path=score.py +custom_reward_function.reward_kwargs.bonus=0.5 \\
    trainer.logger='["console"]' trainer.n_gpus_per_node=1 trainer.test_freq=2 trainer.total_epochs=1 $@
"""
SCORE = """
def compute_score(data_source, solution_str, ground_truth, extra_info, bonus):
    return {"score": bonus + solution_str.endswith(ground_truth), "index": extra_info["index"]}
"""


def test_a_verl_script_moves_over_and_runs(tmp_path, monkeypatch, warm_model, cli):
    monkeypatch.chdir(tmp_path)
    for first, name in enumerate(["a/train", "b/train", "test"], 1):
        rows = [
            {"data_source": name, "prompt": [{"role": "user", "content": f"{first}+{n}+1+1="}]}
            | {
                "reward_model": {"style": "rule", "ground_truth": str(first + n + 2)},
                "extra_info": {"index": n},
            }
            for n in range(1, 7)
        ]
        (path := tmp_path / f"data/{name}.parquet").parent.mkdir(parents=True, exist_ok=True)
        pd.DataFrame(rows).to_parquet(path)
    (tmp_path / "score.py").write_text(SCORE)
    (tmp_path / "run.sh").write_text(VERL.replace("MODEL", str(warm_model)), newline="\r\n")
    (tmp_path / "jobs").mkdir()
    code, _, notices = cli("convert", "run.sh", "--out", "jobs/job.yaml")
    assert code == 0
    lost = [
        line.split()[4].partition("=")[0]
        for line in (tmp_path / "jobs/job.yaml").read_text().splitlines()
        if line[0] == "#"
    ]
    assert [key.rpartition(".")[2] for key in lost] == ["temperature", "clip_ratio_c", "mystery"]
    assert "use_remove_padding" in notices
    assert train("jobs/job.yaml", "run", direct=True).steps_done == 3
    assert tables("run", "*/*/update/metrics")["update"].tolist() == [1, 2] * 3
    steps = open_run("run").steps()
    assert steps.reward.min() >= 0.5 and steps["logged/compute_score/index"].notna().all()
    assert audit("run", recompute=True).sound
    assert "exists" in cli("convert", "run.sh", "--out", "jobs/job.yaml")[2]


def test_verls_arguments_alone_get_verls_defaults(cli):
    config = yaml.safe_load(
        cli("convert", "data.train_files=a.parquet", "actor_rollout_ref.model.path=a/b")[1]
    )
    assert (config["algorithm"]["name"], config["algorithm"]["mini_batches"], config["epochs"]) == (
        "ppo",
        4,
        30,
    )
    assert (config["optimizer"], config["algorithm"]["kl_coef"]) == ({"weight_decay": 0.01}, 0)


def test_a_trl_job_moves_over_with_trls_own_rewards_and_schedule(tmp_path, monkeypatch, chat_model):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    from transformers import get_scheduler

    monkeypatch.chdir(tmp_path)
    rows = [{"prompt": [{"role": "user", "content": f"{n}+1?"}], "solution": f"${n + 1}$"} for n in range(12)]
    datasets.DatasetDict(train=datasets.Dataset.from_list(rows)).save_to_disk("sums")
    theirs = {"num_generations": 4, "max_completion_length": 8, "num_train_epochs": 1, "learning_rate": 1e-3}
    theirs |= {"use_cpu": True, "bf16": False, "reward_weights": [1.0, 0.5, 2.0]}
    script = {"model_name_or_path": str(chat_model), "dataset_name": "sums"}
    script["reward_funcs"] = ["accuracy_reward", "think_format_reward", "get_soft_overlong_punishment"]
    (tmp_path / "trl.yaml").write_text(yaml.safe_dump(theirs | script))
    assert convert("trl.yaml", "job.yaml").not_carried == []
    assert train("job.yaml", "run", direct=True).steps_done == 6
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 1e-3)
    schedule = get_scheduler("linear", optimizer, num_warmup_steps=0, num_training_steps=6)
    expected = [1e-3 * schedule.lr_lambdas[0](step) for step in range(6)]
    assert open_run("run").steps().learning_rate.tolist() == pytest.approx(expected)

    # All the fields, as TRL writes them out, give the same settings.
    (tmp_path / "all.json").write_text(trl.GRPOConfig(output_dir="x", **theirs).to_json_string())
    whole, short = (yaml.safe_load(convert(name).config) for name in ("all.json", "trl.yaml"))
    assert [whole[key] for key in ("algorithm", "optimizer", "prompts_per_step")] == [
        short[key] for key in ("algorithm", "optimizer", "prompts_per_step")
    ]
    lost = convert("all.json").not_carried
    assert [line.partition("=")[0].split()[0] for line in lost] == [
        "reward_weights",
        "No",
        "Nothing",
        "Nothing",
    ]


def test_our_table_of_trls_defaults_is_right():
    trl = pytest.importorskip("trl")
    classes = (trl.GRPOConfig, trl.ModelConfig, trl.ScriptArguments)
    theirs = {field.name: field.default for kind in classes for field in dataclasses.fields(kind)}
    assert {key: theirs.get(key, value) for key, value in DEFAULTS.items()} == DEFAULTS
    assert DEFAULTS.keys() - theirs.keys() == {"num_processes"}


def test_trls_optimizer_steps_become_batches(tmp_path):
    given = {
        "per_device_train_batch_size": 16,
        "steps_per_generation": 4,
        "num_iterations": 2,
        "max_steps": 80,
    }
    (file := tmp_path / "trl.yaml").write_text(yaml.safe_dump(given | {"loss_type": "cispo", "delta": 1.5}))
    text, lost, _ = convert(str(file))
    config = yaml.safe_load(text)
    assert (config["prompts_per_step"], config["steps_per_round"], config["algorithm"]["mini_batches"]) == (
        8,
        10,
        4,
    )
    assert {"loss_type=cispo", "delta=1.5"} <= {line.partition(":")[0] for line in lost}


@pytest.mark.parametrize(
    ("text", "message"), [("import trl", "to_json_string"), ("max_steps: many", "whole number")]
)
def test_what_cannot_be_converted_is_named(tmp_path, text, message):
    (tmp_path / "job").write_text(text)
    with pytest.raises(UserError, match=message):
        convert(str(tmp_path / "job"))


def test_a_shell_script_is_read_as_far_as_it_can_be_known(tmp_path):
    (script := tmp_path / "run.sh").write_text(
        'if [ "$MODE" = debug ]; then LR=1e-4; fi\n'
        "DATA=(data.train_batch_size=128 actor_rollout_ref.model.path=a/b)\n"
        "# python3 old.py \\\n"
        'python3 -m verl.trainer.main_ppo algorithm.adv_estimator=grpo "${DATA[@]}" \\\n'
        "  actor_rollout_ref.actor.optim.lr=${LR:-1e-6} actor_rollout_ref.model.lora.rank=8 \\\n"
        "  actor_rollout_ref.actor.clip_ratio_low=0.1 actor_rollout_ref.rollout.n=4; echo done"
    )
    text, lost, _ = convert(str(script))
    config = yaml.safe_load(text)
    assert (config["model"]["name"], config["prompts_per_step"], config["lora"]["rank"]) == ("a/b", 128, 8)
    assert (config["algorithm"]["clip"], config["algorithm"]["clip_high"]) == (0.1, 0.2)
    assert config["sampling"]["group_size"] == 4
    assert "optim.lr=$(LR, which is set in a branch)" in lost[0]
