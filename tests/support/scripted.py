"""A policy that says what a test tells it to, so that a model with random weights can call tools."""

import json

import torch
from runs import write_jsonl
from templates import tokenizer_with
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from grpo_flow.grpo_stages.engines.protocols import Completion
from grpo_flow.grpo_stages.engines.sampling.torch_sampler import TorchSampler

CHATML = ["<|im_end|>", "<|im_start|>"]
END = CHATML[0]


def tagged(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def write_model(folder, special_tokens=CHATML, template=None):
    """The first special token is the EOS."""
    tokenizer = tokenizer_with(special_tokens, template)
    tokenizer.eos_token = special_tokens[0]
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=1,
        max_position_embeddings=4096,
        initializer_range=0.1,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(0)
    LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def next_turn(tokenizer, scripts, context, place):
    """Rollouts take the scripts in rotation. Each script is a list of turns, and begins in its own way."""
    text = tokenizer.decode(context)
    script = next((each for each in scripts if each[0] in text), scripts[place % len(scripts)])
    said = 0
    while said < len(script) - 1 and script[said] in text:
        text, said = text.partition(script[said])[2], said + 1
    return tokenizer.encode(script[said], add_special_tokens=False)


def play(monkeypatch, model, *scripts):
    """Make the torch sampler follow the scripts, and report the model's true log-probs for them."""
    tokenizer = AutoTokenizer.from_pretrained(model)

    def sample(self, requests, decoding):
        completions = []
        for place, (context, _, limit) in enumerate(requests):
            ids = next_turn(tokenizer, scripts, context, place)[: limit or decoding.max_new_tokens]
            with torch.no_grad():
                logits = self._model.module(torch.tensor([[*context, *ids]])).logits[0, len(context) - 1 : -1]
            logprobs = (logits / (decoding.temperature or 1)).log_softmax(-1)[range(len(ids)), ids]
            reason = "stop" if ids[-1] in decoding.eos_ids else "length"
            completions.append(Completion(ids, logprobs.tolist(), reason))
        return completions

    monkeypatch.setattr(TorchSampler, "sample", sample)


def one_step(folder, model, group_size, *more, rows=({"prompt": "What is 6 times 7?", "answer": "42"},)):
    """Overrides of `tiny` for a run of one step on one group."""
    return [
        f"model.name={model}",
        f"data={{train: {write_jsonl(folder / 'rows.jsonl', rows)}, test: null, max_prompt_tokens: 2500}}",
        *("sft=null", "reward_model=null", "rewards=[{kind: math_answer}]", "evaluation.max_prompts=0"),
        *("rounds=1", "steps_per_round=1", "prompts_per_step=1", "learner.token_budget=8192"),
        f"sampling={{group_size: {group_size}, max_new_tokens: 1000}}",
        *more,
    ]
