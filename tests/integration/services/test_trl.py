"""The gradient of one fixed batch, against TRL's. `.ci/run` installs TRL for this."""

from dataclasses import replace

import pytest
import torch
from models import CPU, assert_same_gradient, gradient, make_episodes, make_loss, make_module

from grpo_flow.grpo_stages.engines.models.causal_model import CausalModel
from grpo_flow.grpo_stages.engines.models.scratch_model import make_tokenizer
from grpo_flow.grpo_stages.engines.training.learner import TorchLearner

trl = pytest.importorskip("trl")


def padded(rows, side="right"):
    return torch.nn.utils.rnn.pad_sequence(
        list(map(torch.as_tensor, rows)), batch_first=True, padding_side=side
    )


@pytest.mark.parametrize(("first_update", "entropy_coef"), [(True, 0), (False, 0), (False, 0.5)])
def test_the_gradient_matches_trl(tmp_path, first_update, entropy_coef):
    import datasets

    episodes, model = make_episodes(), CausalModel(make_module(), CPU)
    logprobs = model.logprobs(episodes, 0.6, 1000)
    loss = make_loss(episodes, logprobs, kl_coef=0.04)
    old = None if first_update else loss.old_logprobs
    loss = replace(loss, old_logprobs=old, sampler_logprobs=logprobs if first_update else old)
    loss = replace(loss, entropy_weight=entropy_coef / len(logprobs))
    ours = loss(TorchLearner(model).backward(episodes, loss, 0.6, 30))

    make_module().save_pretrained(tmp_path / "model")
    settings = trl.GRPOConfig(
        output_dir=str(tmp_path),
        loss_type="grpo",
        use_bias_correction_kl=False,
        beta=0.04,
        epsilon=0.2,
        entropy_coef=entropy_coef,
        temperature=0.6,
        num_generations=4,
        per_device_train_batch_size=len(episodes),
        bf16=False,
        use_cpu=True,
        gradient_checkpointing=False,
        report_to="none",
    )
    trainer = trl.GRPOTrainer(
        str(tmp_path / "model"),
        reward_funcs=lambda completions, **_: [0.0] * len(completions),
        args=settings,
        train_dataset=datasets.Dataset.from_dict({"prompt": ["unused"] * 3}),
        processing_class=make_tokenizer(),
    )
    prompts, completions, _ = zip(*episodes, strict=True)
    lengths = list(map(len, completions))
    batch = {
        "prompt_ids": padded(prompts, "left"),
        "prompt_mask": padded([[1] * len(prompt) for prompt in prompts], "left"),
        "completion_ids": padded(completions),
        "completion_mask": padded([[1] * length for length in lengths]),
        "advantages": padded(loss.advantages.split(lengths))[:, 0],
        "ref_per_token_logps": padded(loss.reference_logprobs.split(lengths)),
        "num_items_in_batch": torch.tensor(sum(lengths)),
    }
    if not first_update:
        batch["old_per_token_logps"] = padded(old.split(lengths))
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    theirs = trainer.compute_loss(trainer.model, batch)
    theirs.backward()
    assert entropy_coef or ours.item() == pytest.approx(theirs.item(), abs=1e-5)
    assert_same_gradient(gradient(model.module), gradient(trainer.model))
