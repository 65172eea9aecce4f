"""A small Llama with random weights and a byte tokenizer, made without any download."""

import re
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from ....storage.errors import UserError
from .loading import quiet_transformers

PREFIX = "scratch:"
HEAD_WIDTH = 32
EOS = "<eos>"


def make_tokenizer() -> PreTrainedTokenizerFast:
    """Make a byte-level tokenizer in which each two-digit number is also one token.

    With those tokens, a small model learns to add in seconds.
    """
    merges = [(tens, units) for tens in "123456789" for units in "0123456789"]
    tokens = [EOS, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=EOS, pad_token=EOS)


def write_scratch_model(name: str, seed: int, folder: Path) -> None:
    """Write a random Llama and its tokenizer to the folder. `name` has the form scratch:WIDTHxLAYERS."""
    shape = re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", name.removeprefix(PREFIX))
    if shape is None or int(shape[1]) % HEAD_WIDTH:
        raise UserError(
            f"model.name is {name!r}. Write scratch:WIDTHxLAYERS, with a width that is a multiple of "
            f"{HEAD_WIDTH}, as in scratch:64x2."
        )
    width, tokenizer = int(shape[1]), make_tokenizer()
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=int(shape[2]),
        num_attention_heads=width // HEAD_WIDTH,
        max_position_embeddings=2048,
        tie_word_embeddings=True,
        initializer_range=0.5 * width**-0.5,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    with torch.random.fork_rng(devices=[]), quiet_transformers():
        torch.manual_seed(seed)
        LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
