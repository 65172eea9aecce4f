"""The built-in rewards that need no checker."""

import re

from .math.references import accepted, reference_answers
from .math.thinking import tagged_answers, visible_part
from .outputs import RewardInput

_INSIDE = r"(?:(?!</?(?:think|answer)>).)*+"
_FORMAT = re.compile(
    rf"\s*<think>{_INSIDE}</think>\s*<answer>(?!\s*</answer>){_INSIDE}</answer>\s*", re.DOTALL
)


def has_exact_answer(gold: str | None) -> bool:
    """Whether `exact_match` can use a reference answer, that is, whether it is not blank."""
    return bool(gold and gold.strip())


# For each answer reward, the check of whether it can read a reference answer.
ANSWER_CHECKS = {"math_answer": reference_answers, "exact_match": has_exact_answer}


def exact_match(output: RewardInput, ignore_case: bool) -> bool | None:
    """Whether the rollout's answer is one that the reference answer accepts, apart from runs of white space.

    The answer is the text after any thinking. If that text has `<answer>` tags, it is their content, and they
    must agree. A rollout that was cut off counts only with tags. None means that there is no reference
    answer.
    """
    if output.answer is None or not has_exact_answer(output.answer):
        return None
    visible = visible_part(output.reply, output.opens_think)
    answers = tagged_answers(visible) or ([visible] if output.finished else [])
    given, gold = (
        {" ".join((t.casefold() if ignore_case else t).split()) for t in side}
        for side in (answers, accepted(output.answer))
    )
    return len(given) == 1 and given <= gold


def has_format(output: RewardInput) -> bool:
    """Whether the rollout is exactly `<think>...</think><answer>...</answer>`, with an answer in it.

    White space around the two parts is allowed, and a `<think>` that ends the prompt counts.
    """
    return _FORMAT.fullmatch(f"<think>{output.reply}" if output.opens_think else output.reply) is not None


def length_reward(output: RewardInput, target: int, max_new_tokens: int) -> float:
    """Return minus the distance between the rollout's length and `target`, over `max_new_tokens`."""
    length = output.conversation.sampled_tokens if output.conversation else len(output.ids)
    return -abs(length - target) / max_new_tokens
