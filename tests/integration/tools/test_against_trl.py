"""One scripted exchange in each model's own format, played by TRL and by us."""

import copy
import json

import pytest
import toolbox
from models import assert_same_gradient, gradient
from runs import table
from scripted import CHATML, END, next_turn, one_step, play, tagged, write_model
from templates import real_template
from transformers import AutoTokenizer

from grpo_flow.flows.api import train
from grpo_flow.grpo_stages.engines.training.learner import TorchLearner

trl = pytest.importorskip("trl")
FILE = toolbox.__file__
LLAMA = ["<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>", "<|begin_of_text|>", "<|eom_id|>"]
HARMONY = ["<|return|>", "<|call|>", "<|start|>", "<|end|>", "<|channel|>", "<|message|>"]


def qwen(name, **arguments):
    return tagged(name, **arguments) + END


def thinking(name, **arguments):
    return f"<think>\nI need {name}.\n</think>\n\n{qwen(name, **arguments)}"


def xml(name, **arguments):
    given = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"I need it.\n</think>\n\n<tool_call>\n<function={name}>\n{given}</function>\n</tool_call>{END}"


def llama(name, **arguments):
    return f"{json.dumps({'name': name, 'parameters': arguments})}<|eot_id|>"


def harmony(name, **arguments):
    return f" to=functions.{name}<|channel|>commentary json<|message|>{json.dumps(arguments)}<|call|>"


FORMATS = {
    "qwen2_5": (CHATML, qwen, "{}" + END),
    "qwen3": (CHATML, thinking, "<think>\nSo.\n</think>\n\n{}" + END),  # It rewrites earlier turns.
    "qwen3_5_think": (CHATML, xml, "So.\n</think>\n\n{}" + END),
    "llama3_1": (LLAMA, llama, "{}<|eot_id|>"),
    "gptoss": (HARMONY, harmony, "<|channel|>final<|message|>{}<|return|>"),
}


def theirs(folder, model, scripts, **tools):
    """Return TRL's batch and its gradient."""
    import datasets

    settings = trl.GRPOConfig(
        output_dir=str(folder),
        loss_type="grpo",
        beta=0,
        num_generations=len(scripts),
        per_device_train_batch_size=len(scripts),
        max_completion_length=1000,
        bf16=False,
        use_cpu=True,
        gradient_checkpointing=False,
        report_to="none",
    )
    tokenizer, row = AutoTokenizer.from_pretrained(model), {"prompt": [{"role": "user", "content": "Go."}]}
    trainer = trl.GRPOTrainer(
        str(model),
        reward_funcs=toolbox.tool_messages,
        args=settings,
        train_dataset=datasets.Dataset.from_list([row]),
        processing_class=tokenizer,
        **tools,
    )
    trainer._generate_single_turn = lambda contexts, *_, **__: (
        [next_turn(tokenizer, scripts, context, place) for place, context in enumerate(contexts)],
        None,
        None,
    )
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    batch = trainer._generate_and_score_completions([copy.deepcopy(row) for _ in scripts])
    trainer.compute_loss(trainer.model, batch).backward()
    return batch, gradient(trainer.model)


@pytest.mark.parametrize(("name", "is_described"), [*((name, False) for name in FORMATS), ("qwen3", True)])
def test_ids_masks_and_gradients_equal_trls(tmp_path, monkeypatch, name, is_described):
    special, call, reply = FORMATS[name]
    model = write_model(tmp_path / "model", special, real_template(name))
    if is_described:  # Then transformers reads the turns.
        trl.chat_template_utils.add_response_schema(AutoTokenizer.from_pretrained(model)).save_pretrained(
            model
        )
    scripts = [
        [call("multiply", a=6, b=7), call("add", step=3), reply.format("It is 42.")],
        [call("multiply", a=1, b=0), call("absent"), call("shout", text="hi"), reply.format("No.")],
        [reply.format("I will not.")],
    ]
    tools = [toolbox.multiply, toolbox.shout]
    batch, expected = theirs(tmp_path, model, scripts, tools=tools, environment_factory=toolbox.Counter)

    found, backward = [], TorchLearner.backward

    def watched(self, *arguments):
        result = backward(self, *arguments)
        found.append(gradient(self._model.module))
        return result

    monkeypatch.setattr(TorchLearner, "backward", watched)
    play(monkeypatch, model, *scripts)
    settings = [
        f"tools=['{FILE}:multiply', '{FILE}:shout']",
        f"environment={FILE}:Counter",
        f"rewards=[{{kind: function, path: '{FILE}:tool_messages'}}]",
        "algorithm.kl_coef=0",
    ]
    train(
        "tiny",
        tmp_path / "run",
        one_step(tmp_path, model, 3, *settings, rows=[{"prompt": "Go."}]),
        direct=True,
    )
    ours = table(tmp_path / "run", "round-001/step-0001/sample/rollouts")
    assert not all(ours.loss_mask[0])
    for index, row in enumerate(ours.itertuples()):
        is_prompt, is_completion = (batch[key][index].bool() for key in ("prompt_mask", "completion_mask"))
        assert list(row.prompt_ids) == batch["prompt_ids"][index][is_prompt].tolist()
        assert list(row.completion_ids) == batch["completion_ids"][index][is_completion].tolist()
        assert list(row.loss_mask) == batch["tool_mask"][index][is_completion].bool().tolist()
    assert_same_gradient(found[0], expected)
