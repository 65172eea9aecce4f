"""A run's status as text: the tables of its rounds, and its state."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from ...grpo_stages.config.recipes import RECIPES
from ...storage import Status
from ...storage.status import RoundSummary
from ...storage.usage import Usage
from .display import counted, figure, printable


def _reward_model(summary: RoundSummary) -> str:
    if summary.reward_model_trained is None:
        return "-"
    before = figure(summary.auc_before, ".2f")
    if summary.labels is not None:  # That table has no room for both figures.
        return figure(summary.auc_after, ".2f") if summary.reward_model_trained else before
    return (
        f"{before} → {figure(summary.auc_after, '.2f')}" if summary.reward_model_trained else f"{before} kept"
    )


def _true_score(summary: RoundSummary) -> str:
    low, high = summary.true_score_low, summary.true_score_high
    form = ".0%" if 0 <= (summary.true_score or 0) <= 1 else ".3g"
    return figure(summary.true_score, form) + (
        "" if low is None or high is None else f" ±{(high - low) / 2:{form}}"
    )


def _of_policy(summary: RoundSummary, value: float | None, form: str) -> str:
    """Format a figure of the training rollouts, unless they do not come from the policy in training."""
    return figure(value if RECIPES[summary.method].is_on_policy else None, form)


def round_table(
    rounds: Sequence[RoundSummary], *, is_narrow: bool = False
) -> tuple[list[str], list[list[str]]]:
    """Return the headings and the rows of the status table. A run with `labels` has other columns.

    A narrow table leaves out the figures on the reward model.
    """
    has_budget = any(each.labels is not None for each in rounds)
    has_samples = any(each.heldout_sampled_accuracy is not None for each in rounds)
    has_drift = any(each.kl_from_start is not None for each in rounds)
    has_accuracy = any(each.heldout_accuracy is not None for each in rounds)
    has_model = any(each.reward_model_trained is not None for each in rounds)
    shows_reward = not has_accuracy and any(each.heldout_reward is not None for each in rounds)
    columns: dict[str, tuple[bool, Callable[[RoundSummary], str]]] = {
        "round": (True, lambda each: str(each.round)),
        "reward": (True, lambda each: _of_policy(each, each.reward, ".3f")),
        "train\naccuracy": (not has_budget, lambda each: _of_policy(each, each.train_accuracy, ".1%")),
        "true\nscore": (has_budget, _true_score),
        "labels": (has_budget, lambda each: figure(each.labels, ",")),
        "KL": (not has_drift, lambda each: figure(each.kl, ".4f")),
        "KL from\nstart": (has_drift, lambda each: figure(each.kl_from_start, ".1f")),
        "held-out\n" + ("greedy" if has_samples else "accuracy"): (
            not shows_reward,
            lambda each: figure(each.heldout_accuracy, ".1%"),
        ),
        "held-out\nsampled": (has_samples, lambda each: figure(each.heldout_sampled_accuracy, ".1%")),
        "held-out\nreward": (shows_reward, lambda each: figure(each.heldout_reward, ".3f")),
        "reward\nmodel\nAUC" if has_budget else "reward-model\nAUC": (
            has_model and not is_narrow,
            _reward_model,
        ),
        "unverified\nsignal": (
            not (has_budget or is_narrow),
            lambda each: figure(each.unverified_signal, ".0%"),
        ),
        "time": (True, lambda each: str(timedelta(seconds=round(each.seconds)))),
    }
    shown = {heading: cell for heading, (is_shown, cell) in columns.items() if is_shown}
    return list(shown), [[cell(each) for cell in shown.values()] for each in rounds]


def heldout_table(rounds: Sequence[RoundSummary]) -> tuple[list[str], list[list[str]]]:
    """Return a row for each round's test set, if there is more to show than the main table's one figure."""
    sources = list(dict.fromkeys(name for each in rounds for name in each.heldout_rewards))
    if len(sources) < 2 and not any(each.test_sets for each in rounds):
        return [], []
    rows = []
    for each in rounds:
        main = {
            "accuracy": each.heldout_accuracy,
            "reward": each.heldout_reward,
            "sources": each.heldout_rewards,
        }
        sets: dict[str, Any] = {"test": main} | {name: dict(own) for name, own in each.test_sets.items()}
        for name, own in sets.items() if each.heldout_rewards or each.test_sets else ():
            values = [own["reward"], *map(own["sources"].get, sources)]
            rows.append(
                [str(each.round), name, figure(own["accuracy"], ".1%"), *(figure(v, ".3f") for v in values)]
            )
    return ["round", "held-out set", "accuracy", "reward", *sources], rows


def describe_changes(changes: dict[str, Any]) -> str:
    """List the settings that changed, with the old and the new value of those that are numbers."""
    return ", ".join(
        f"{key} {old} → {new}" if isinstance(new, int | float) and old is not None else key
        for key, (old, new) in changes.items()
    )


def _usage(usage: Usage) -> str:
    line = f"tokens: {usage.sampled_tokens:,} sampled, {usage.trained_tokens:,} trained"
    if usage.judge_calls:
        line += f"; judge calls: {usage.judge_calls:,}"
    if usage.judge_input_tokens or usage.judge_output_tokens:
        line += f" ({usage.judge_input_tokens:,} tokens in, {usage.judge_output_tokens:,} out)"
    return line


def describe_state(status: Status) -> str:
    """Return the run's state, and how much of its plan it has done."""
    extent = f"{status.rounds_done} of {status.rounds_planned} rounds, {counted(status.steps_done, 'step')}"
    return f"{status.state}, {'a rerun of one stage' if status.is_rerun else extent}"


def describe_heldout_score(rounds: Sequence[RoundSummary]) -> str | None:
    """Return the newest held-out score in a few words, or None if the rounds have none."""
    for each in rounds[::-1]:
        for name, value, form in (
            ("sampled accuracy", each.heldout_sampled_accuracy, ".1%"),
            ("accuracy", each.heldout_accuracy, ".1%"),
            ("reward", each.heldout_reward, ".3f"),
        ):
            if value is not None:
                return f"Round {each.round}: held-out {name} {value:{form}}."
    return None


def outcome_lines(status: Status, digits: int | None = None) -> list[str]:
    """Return short lines with the held-out score, the best round, and `digits` of the weights' digest."""
    lines = [
        describe_heldout_score(status.rounds),
        None if status.best_round is None else f"The best round is {status.best_round}.",
        status.weights_digest and f"Weights digest {status.weights_digest[:digits]}.",
    ]
    return list(filter(None, lines))


def _pairs(status: Status) -> str | None:
    last = next((each for each in status.rounds[::-1] if each.pair_accuracy is not None), None)
    if last is None or status.is_rerun:
        return None
    pairs = counted(last.heldout_pairs or 0, "held-out pair")
    return f"reward model: ranks {last.pair_accuracy:.0%} of {pairs} correctly in round {last.round}"


def print_status(status: Status) -> None:
    """Print the table of rounds, and then the run's state, warnings and error, to standard output."""
    output = Console(markup=False, emoji=False, highlight=False)
    for headings, rows in (round_table(status.rounds), heldout_table(status.rounds)):
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for heading in headings:
            table.add_column(heading, justify="right")
        for row in rows:
            table.add_row(*row)
        if rows and not status.is_rerun:
            output.print(table)
    lines = [
        f"{status.run}: {describe_state(status)}",
        _usage(status.usage),
        None if status.best_round is None or status.is_rerun else f"best round: {status.best_round}",
        _pairs(status),
        *(f"round {round} changed: {describe_changes(own)}" for round, own in status.changes.items()),
        status.weights_digest and f"weights digest: {status.weights_digest}",
        status.forked_from and f"forked from {status.forked_from}",
        *(f"Warning: {warning}" for warning in status.warnings),
        status.error,
        status.waiting_for,
    ]
    output.print(printable("\n".join(filter(None, lines))), soft_wrap=True)
