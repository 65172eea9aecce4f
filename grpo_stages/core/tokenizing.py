"""Chat templates and decoding, done so that a run's text is the same whenever it is made."""

import json
import re
from collections.abc import Sequence
from datetime import date
from functools import lru_cache
from typing import Any

_TODAY = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")


def dated_template(tokenizer: Any, today: date) -> str:
    """Return the chat template with `today` written in wherever it would read the clock."""
    return _TODAY.sub(lambda call: json.dumps(today.strftime(call[2])), tokenizer.get_chat_template())


@lru_cache(maxsize=1)  # Some tokenizers count their vocabulary afresh each time.
def _vocabulary(tokenizer: Any) -> tuple[int, set[int | None]]:
    """Return the vocabulary's size, and the ids that carry no text: BOS, EOS, padding and unknown."""
    return len(tokenizer), {getattr(tokenizer, f"{role}_token_id") for role in ("bos", "eos", "pad", "unk")}


def decode(tokenizer: Any, ids: Sequence[int], keeps_special: bool = True) -> str:
    """Return the text of these tokens, as rewards and people see it.

    BOS, EOS, padding and unknown tokens are left out. Other special tokens are kept by default, because tags
    such as <think> may be special tokens.
    """
    size, silent = _vocabulary(tokenizer)  # A model's vocabulary is often padded beyond its tokenizer's.
    known = [token for token in ids if token < size and not (keeps_special and token in silent)]
    return tokenizer.decode(known, skip_special_tokens=not keeps_special, clean_up_tokenization_spaces=False)
