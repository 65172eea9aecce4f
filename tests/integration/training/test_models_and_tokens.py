"""Runs on models with the quirks that have silently broken other trainers."""

import json
import shutil

import pytest
import torch
from architectures import save_architecture
from models import make_module
from runs import GSM8K, SMOL, manifest, needs_gsm8k, table, tables
from tokenizers import processors

from grpo_flow.flows.api import check, export, train
from grpo_flow.grpo_stages.engines.models.scratch_model import make_tokenizer
from grpo_flow.grpo_stages.engines.training.learner import TorchLearner
from grpo_flow.storage import UserError

PLAIN = [
    "sft=null",
    "reward_model=null",
    "rewards=[{kind: math_answer}]",
    "evaluation.max_prompts=0",
    "rounds=1",
]
EXTRA_EOS = list(range(20, 30))


def save_quirky_model(folder, kind="llama", chat=True):
    """It ships top_k 1, declares EOS ids in three places, and has more ids than its tokenizer."""
    tokenizer = make_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<bos>"})
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<bos> $A", special_tokens=[("<bos>", tokenizer.bos_token_id)]
    )
    if chat:
        tokenizer.chat_template = "{{ bos_token }}{% for m in messages %}{{ m.content }}\n{% endfor %}"
    make_module(kind, vocab_size=500, eos_token_id=EXTRA_EOS[:5]).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps({"top_k": 1, "eos_token_id": EXTRA_EOS[5:]}))
    return tokenizer


@pytest.fixture(scope="module", params=[("llama", True), ("gpt2", False), ("mistral", True)], ids=str)
def quirky(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("quirky")
    tokenizer, seen = save_quirky_model(folder / "model", *request.param), []
    backward = TorchLearner.backward
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            TorchLearner, "backward", lambda s, batch, *a: (seen.extend(batch), backward(s, batch, *a))[1]
        )
        overrides = [*PLAIN, f"model.name={folder / 'model'}", "data.train.size=8", "steps_per_round=3"]
        train("tiny", folder / "run", overrides, direct=True)
    return tables(folder / "run", "*/*/sample/rollouts"), tokenizer, seen


def test_every_declared_eos_ends_an_output(quirky):
    rollouts, tokenizer, _ = quirky
    stops = {tokenizer.eos_token_id, *EXTRA_EOS}
    ends = set(rollouts.query("finish_reason == 'stop'").completion_ids.str[-1])
    assert ends <= stops
    assert ends & set(EXTRA_EOS[:5])
    assert ends & set(EXTRA_EOS[5:])
    assert not any(stops & set(ids[:-1]) for ids in rollouts.completion_ids)


def test_prompts_have_exactly_one_bos(quirky):
    rollouts, tokenizer, _ = quirky
    assert {list(ids).count(tokenizer.bos_token_id) for ids in rollouts.prompt_ids} == {1}


def test_sampled_ids_reach_the_loss_unchanged_even_beyond_the_tokenizer(quirky):
    rollouts, tokenizer, seen = quirky
    assert [(list(row.prompt_ids), list(row.completion_ids), None) for row in rollouts.itertuples()] == seen
    assert max(map(max, rollouts.completion_ids)) >= len(tokenizer)


def test_samples_differ_within_groups_and_between_steps_despite_top_k_1(quirky):
    rollouts = quirky[0]
    assert rollouts.prompt_id.nunique() == 8  # So every step has the same prompts.
    assert rollouts.completion_ids.map(tuple).nunique() > 0.9 * len(rollouts)


def test_pickled_weights_are_converted_and_never_stored(warm_model, tmp_path):
    from safetensors.torch import load_file

    model = shutil.copytree(warm_model, tmp_path / "model")
    torch.save(load_file(model / "model.safetensors"), model / "pytorch_model.bin")
    (model / "model.safetensors").unlink()
    train("tiny", tmp_path / "run", [*PLAIN, f"model.name={model}", "steps_per_round=1"], direct=True)
    assert not list((tmp_path / "run").rglob("*.bin"))
    assert tables(tmp_path / "run", "*/*/score/scores").correct.any()


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("./absent", "has no config.json"),
        ("scratch:50x2", "multiple of 32"),
        ("not a hub id", "Cannot load the model"),
        ("google-t5/t5-small", "cannot be the policy"),
    ],
)
def test_a_wrong_model_is_explained(tmp_path, name, words):
    with pytest.raises(UserError, match=words):
        train("tiny", tmp_path, [f"model.name={name}"], direct=True)


@pytest.mark.slow
@needs_gsm8k
def test_smollm2_takes_steps_on_gsm8k(tmp_path):
    overrides = [
        *PLAIN,
        f"model.name={SMOL}",
        f"data={{train: {GSM8K}/train.jsonl, test: {GSM8K}/test.jsonl}}",
        "steps_per_round=2",
        "prompts_per_step=1",
        "sampling={group_size: 2, max_new_tokens: 12}",
    ]
    assert train("tiny", tmp_path, overrides, direct=True).steps_done == 2
    assert len(manifest(tmp_path, "round-000/model")["summary"]["revision"]) == 40
    assert [len(table(tmp_path, f"round-000/prompts/{split}")) for split in ("train", "test")] == [7473, 1319]
    assert tables(tmp_path, "*/*/update/metrics").logprob_gap_max.max() < 1e-3
    shutil.rmtree(tmp_path / "round-001/checkpoint")


@pytest.mark.slow
def test_the_quickstart_learns(tmp_path):
    first, *_, last = (
        summary.heldout_accuracy for summary in train("quickstart", tmp_path, direct=True).rounds
    )
    assert last >= max(0.5, first + 0.3)


def with_tokenizer(name, folder):
    save_architecture(name, folder, vocab_size=400)
    make_tokenizer().save_pretrained(folder)
    return [*PLAIN, f"model.name={folder}", "steps_per_round=1", "prompts_per_step=1"]


def test_a_quantised_checkpoint_is_refused_by_check(tmp_path):
    settings, file = with_tokenizer("qwen3", tmp_path), tmp_path / "config.json"
    file.write_text(
        json.dumps(json.loads(file.read_text()) | {"quantization_config": {"quant_method": "fp8"}})
    )
    with pytest.raises(UserError, match=r"quantised checkpoint.*bfloat16"):
        check("tiny", settings)


def test_check_keeps_longrope_within_its_original_context(tmp_path):
    settings = with_tokenizer("phi3_longrope", tmp_path)
    with pytest.raises(UserError, match="usable context is 32 tokens"):
        check("tiny", [*settings, "sampling.max_new_tokens=40"])
    (warning,) = check("tiny", [*settings, "sampling.max_new_tokens=8"])["warnings"]
    assert "Past 32 tokens" in warning


@pytest.mark.parametrize("lora", ["null", "{}"])
def test_the_export_of_a_model_that_takes_images_has_its_processors_settings(lora, tmp_path):
    settings = with_tokenizer("gemma3", tmp_path / "model")
    (tmp_path / "model/preprocessor_config.json").write_text(
        '{"image_processor_type": "Gemma3ImageProcessor"}'
    )
    train("tiny", tmp_path / "run", [*settings, f"lora={lora}"], direct=True)
    export(tmp_path / "run", tmp_path / "out")
    assert "Gemma3ImageProcessor" in (tmp_path / "out/preprocessor_config.json").read_text()
