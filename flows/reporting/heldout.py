"""Held-out results as text: a round's, and those of `evaluate`."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from .display import printable

if TYPE_CHECKING:
    from ...grpo_stages.operations.evaluation.results import Evaluation, PairedDifference

_FIGURES = (
    ("sampled_accuracy", "sampled accuracy", ".1%"),
    ("accuracy", "accuracy", ".1%"),
    ("reward", "reward", ".3f"),
)


def figure_parts(figures: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield the name of each figure that a test set has, and its value with any interval."""
    for key, name, form in _FIGURES:
        if (value := figures.get(key)) is not None:
            low, high = figures.get(f"{key}_low"), figures.get(f"{key}_high")
            interval = "" if low is None or high is None else f" ({low:{form}} to {high:{form}})"
            is_greedy = key == "accuracy" and figures.get("sampled_accuracy") is not None
            yield "greedy accuracy" if is_greedy else name, f"{value:{form}}{interval}"
    if len(sources := figures.get("sources", {})) > 1:
        yield from ((name, f"{value:.3f}") for name, value in sources.items() if value is not None)


def _line(figures: Mapping[str, Any]) -> str:
    parts = [" ".join(part) for part in figure_parts(figures)]
    return ", ".join(
        [*parts, *([f"mean length {figures['mean_length']:.1f}"] if "mean_length" in figures else [])]
    )


def describe_heldout(title: str, figures: Mapping[str, Any]) -> str:
    """Return a line for the main test set, and one for each of the others."""
    others = (f"  {name}: {_line(own) or 'no score'}." for name, own in figures.get("test_sets", {}).items())
    return printable("\n".join([f"{title} {_line(figures)}.", *others]))


def describe_difference(difference: "PairedDifference") -> str:
    """Return two sentences on how the second model differs from the first, and whether that is noise."""
    form = "+.3f" if difference.measure == "reward" else "+.1%"
    interval = "" if difference.low is None else f" ({difference.low:{form}} to {difference.high:{form}})"
    verdict = "That is more than noise" if difference.is_significant else "That could be noise"
    return (
        f"The second differs in {difference.measure} by {difference.value:{form}}{interval}, and is "
        "better on "
        f"{difference.better} of {difference.prompts} prompts and worse on {difference.worse}. "
        f"{verdict} (p = {difference.p_value:.2g})."
    )


def name_of(result: "Evaluation") -> str:
    """Return the name of the model that was evaluated."""
    return f"{result.model} at {result.at}" if result.at else result.model


def describe_evaluation(result: "Evaluation") -> str:
    """Return the text of `grpo-flow evaluate`."""
    lines = []
    for each in filter(None, (result, result.other)):
        lines.append(describe_heldout(f"{name_of(each)}, on {each.prompts:,} prompts:", each.model_dump()))
        lines += [f"Warning: {warning}" for warning in each.warnings]
    if result.other:
        lines.append(
            describe_difference(result.difference) if result.difference else "They have no score in common."
        )
    return "\n".join([*lines, "The brackets hold 95% intervals."])
