"""The judge of the bundled `judged` config. It stands in for one that is costly, and you can copy it."""

import re
from functools import cache
from itertools import pairwise
from typing import Any

SENTIMENT_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MIN_WORDS = 8
MIN_CONFIDENCE = 0.99


@cache
def _classifier() -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers.pipeline("text-classification", SENTIMENT_MODEL, device="cpu")


def is_varied(text: str) -> bool:
    """Say whether a text has at least eight words, and repeats no long word and no pair of words."""
    words = re.findall(r"[a-z']+", text.lower())
    pieces = [*(word for word in words if len(word) > 3), *pairwise(words)]
    return len(words) >= MIN_WORDS and len(set(pieces)) == len(pieces)


def is_positive(prompts: list[str], completions: list[str], **_: Any) -> list[bool]:
    """Say of each review whether it is clearly positive, and does not repeat itself."""
    results = _classifier()(list(map(str.__add__, prompts, completions)), batch_size=32)
    return [
        result["label"] == "POSITIVE" and result["score"] > MIN_CONFIDENCE and is_varied(completion)
        for result, completion in zip(results, completions, strict=True)
    ]
