"""The built-in rewards that need no checker."""

import re

from .math.extraction import reference_answer, tagged_answers, visible_part
from .outputs import RewardInput

_INSIDE = r"(?:(?!</?(?:think|answer)>).)*+"
_FORMAT = re.compile(
    rf"\s*<think>{_INSIDE}</think>\s*<answer>(?!\s*</answer>){_INSIDE}</answer>\s*", re.DOTALL
)


def has_exact_answer(gold: str | None) -> bool:
    return bool(gold and gold.strip())


# For each answer reward, the check of whether it can read a reference answer.
ANSWER_CHECKS = {"math_answer": reference_answer, "exact_match": has_exact_answer}


def exact_match(output: RewardInput, ignore_case: bool) -> bool | None:
    """What follows the thinking, or its one `<answer>`, is the gold, apart from runs of white space."""
    if output.answer is None or not has_exact_answer(output.answer):
        return None
    visible = visible_part(output.text, output.opens_think)
    answers = tagged_answers(visible) or ([visible] if output.finished else [])
    given, gold = (
        {" ".join((t.casefold() if ignore_case else t).split()) for t in side}
        for side in (answers, [output.answer])
    )
    return given == gold


def has_format(output: RewardInput) -> bool:
    return _FORMAT.fullmatch("<think>" * output.opens_think + output.text) is not None


def length_reward(output: RewardInput, target: int, max_new_tokens: int) -> float:
    return -abs(len(output.ids) - target) / max_new_tokens
