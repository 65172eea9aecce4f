"""The rates of a test set: greedy accuracy, Pass@K, the majority vote and best-of-K."""

from collections.abc import Hashable, Iterator

from ....storage import Row
from ...algorithms import pass_rates
from ...algorithms.means import mean
from ...core.rollouts import Rollouts
from ...rewards.math.extraction import final_answer
from ...rewards.math.forms import comparable
from ...rewards.math.numbers import plain_number
from ...rewards.math.thinking import visible_part
from ...rewards.verifier import Verifier


def _votes(group: Rollouts, verifier: Verifier) -> Iterator[Hashable | None]:
    """Yield each rollout's answer for the majority vote, or None if it has no answer.

    Equal numbers count as the same answer. Other answers do if they are spelt alike.
    """
    texts = (
        whole if last is None else last for whole, last in zip(group.completion, group.reply, strict=True)
    )
    for text, reason, opens_think in zip(texts, group.finish_reason, group.opens_think, strict=True):
        if verifier.kind != "math_answer":
            yield visible_part(text, opens_think).strip() or None
        else:
            answer = final_answer(text, reason == "stop", opens_think)
            yield None if answer is None else plain_number(answer) or comparable(answer)


def _by_prompt(
    greedy: Rollouts, samples: Rollouts, size: int, verifier: Verifier
) -> Iterator[tuple[str, int, list[float]]]:
    """Yield each metric, its K, and its value on each prompt that has verdicts."""
    yield "greedy", 1, [float(correct) for correct in greedy.correct if correct is not None]
    groups = [group for group in samples.groups() if None not in group.correct]
    verdicts = [list(map(bool, group.correct)) for group in groups]
    votes = [list(_votes(group, verifier)) for group in groups]
    scores = [[score for score in group.score if score is not None] for group in groups]
    ranked = [pair for pair in zip(verdicts, scores, strict=True) if len(pair[0]) == len(pair[1])]
    for k in sorted({size, *(2**power for power in range(size.bit_length()))} - {0}):
        yield "pass", k, [pass_rates.pass_at_k(correct, k) for correct in verdicts]
        yield "majority", k, [pass_rates.majority_at_k(a, b, k) for a, b in zip(verdicts, votes, strict=True)]
        yield "best_of", k, [pass_rates.best_of_k(*pair, k) for pair in ranked]


def rate_rows(name: str, greedy: Rollouts, samples: Rollouts, size: int, verifier: Verifier) -> list[Row]:
    """Return a test set's rows of the `rates` table. Each prompt has `size` sampled rollouts."""
    return [
        {"test_set": name, "metric": metric, "k": k, "value": mean(values), "prompts": len(values)}
        | dict(zip(("low", "high"), pass_rates.wilson_interval(values), strict=True))
        for metric, k, values in _by_prompt(greedy, samples, size, verifier)
        if values
    ]
