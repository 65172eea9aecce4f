"""What each chart of a run shows. The report and the Prefect UI draw them."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from ...grpo_stages.algorithms.means import mean
from ...grpo_stages.algorithms.true_score import Tally
from ...storage import Row
from .figures import Figures

COLOURS = ["#2563eb", "#ea580c", "#059669", "#9333ea", "#db2777", "#0891b2", "#a16207", "#475569"]
PARTS = 8  # A run's steps are pooled into this many points, where one step has too few labels.
MAX_LOGGED = 12


@dataclass(frozen=True)
class Series:
    """One curve. A point has `x` and `y`, and may have `low` and `high`, a `note` and the `place` to open."""

    name: str
    points: list[Row]
    kind: Literal["line", "bars"] = "line"
    is_right: bool = False  # It has an axis of its own, on the right.
    run: int = 0


@dataclass(frozen=True)
class Chart:
    """A chart, with a sentence that says how to read it."""

    section: str
    title: str
    about: str
    series: list[Series] = field(default_factory=list)
    is_share: bool = False  # The left axis is in percent.
    x_title: str = "step"
    chance: float | None = None  # The value that guessing would get.


def _place(row: Row) -> str:
    return f"round-{row['round']:03d}/step-{row['step']:04d}/sample"


def _by_step(run: Figures, name: str, key: str) -> Series:
    known = (row for row in run.steps if row.get(key) is not None)
    return Series(name, [{"x": row["global_step"], "y": row[key], "place": _place(row)} for row in known])


def _heldout(run: Figures, name: str, test_set: str, *keys: str) -> Series:
    points = []
    for each in run.of_stage("evaluate"):
        value = each.summary if test_set == "test" else each.summary.get("test_sets", {}).get(test_set)
        for key in keys:
            value = value and value.get(key)
        if isinstance(value, int | float):
            points.append({"x": run.step_of(each), "y": value, "place": str(each.address)})
    return Series(name, points)


def _accuracies(run: Figures) -> Iterator[Chart]:
    rates: dict[str, dict[str, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for each in run.of_stage("evaluate"):
        for row in each.rows("rates"):
            if row["k"] == 1 and (name := {"greedy": "greedy", "pass": "sampled"}.get(row["metric"])):
                point = {"x": run.step_of(each), "y": row["value"], "low": row["low"], "high": row["high"]}
                note = f"{row['prompts']:,} prompts"
                rates[row["test_set"]][name].append(point | {"note": note, "place": str(each.address)})
    for test_set, own in rates.items():
        title = "Held-out accuracy" + ("" if test_set == "test" else f": {test_set}")
        about = "The share of right rollouts on prompts that were not trained on, with 95% intervals."
        yield Chart("Results", title, about, [Series(*each) for each in own.items()], is_share=True)


def _results(run: Figures) -> Iterator[Chart]:
    yield from _accuracies(run)
    about = "The share of each step's rollouts that the verifier calls right."
    yield Chart("Results", "Training accuracy", about, [_by_step(run, "accuracy", "accuracy")], is_share=True)
    ends = {row["round"]: row for row in run.steps if row["true_score"] is not None}
    points = [
        {"x": row["global_step"], "y": row["true_score"], "place": _place(row)}
        | {"low": row["true_score_low"], "high": row["true_score_high"]}
        for row in ends.values()
    ]
    about = "The judge's mean label in each round, from the randomly chosen labels, with 95% intervals."
    yield Chart("Results", "True score by round", about, [Series("true score", points)])
    others = dict.fromkeys(
        name for each in run.of_stage("evaluate") for name in each.summary.get("test_sets", ())
    )

    def with_heldout(key: str, *keys: str) -> list[Series]:
        sets = {"test": "held-out"} | {name: f"held-out {name}" for name in others}
        return [_by_step(run, "training", key), *(_heldout(run, sets[name], name, *keys) for name in sets)]

    about = "The weighted sum of the reward sources. Held-out rollouts are greedy."
    yield Chart("Results", "Reward", about, with_heldout("reward", "reward"))
    keys = list(dict.fromkeys(key for row in run.steps for key in row))
    for key in (key for key in keys if key.startswith("phrase/")):
        title, about = (
            f"Rollouts with “{key.removeprefix('phrase/')}”",
            "Counted in all of each step's rollouts.",
        )
        yield Chart("Results", title, about, [_by_step(run, "share", key)], is_share=True)
    for name in (key.removeprefix("reward/") for key in keys if key.startswith("reward/")):
        series = with_heldout(f"reward/{name}", "sources", name)
        yield Chart("Reward sources", f"Reward source: {name}", "Its mean, before its weight.", series)
    for key in [key for key in keys if key.startswith(("source/", "logged/"))][:MAX_LOGGED]:
        about = (
            "The mean over one data source." if key[0] == "s" else "The mean of what your function logged."
        )
        yield Chart("Reward sources", key, about, [_by_step(run, "training", key)])


def _pooled(run: Figures) -> Iterator[Row]:
    """Yield the true and the learned score of each part of the run, with its KL and the labels by its end."""
    spent = {run.step_of(each): each.summary["spent"] for each in run.of_stage("label")}
    steps, labels = [row for row in run.steps if row["is_on_policy"] and "random_labels" in row], 0
    for start in range(0, len(steps), size := math.ceil(len(steps) / PARTS) or 1):
        part = steps[start : start + size]
        first, last = part[0]["global_step"], part[-1]["global_step"]
        tally = Tally().plus(group for row in part for group in row["random_labels"])
        labels = max((n for step, n in spent.items() if step <= last), default=labels + tally.n)
        if (learned := mean(row["learned_reward"] for row in part)) is not None and tally.n:
            figures = dict(zip(("true", "low", "high"), tally.estimate(), strict=True))
            figures |= {
                "learned": learned,
                "kl": mean(row["kl_from_start"] for row in part),
                "labels": labels,
            }
            yield figures | {"note": f"steps {first} to {last}", "place": _place(part[-1])}


def _reward_model(run: Figures) -> Iterator[Chart]:
    def measured(key: str, count: str, noun: str) -> Iterator[Series]:
        for when in ("before", "after"):
            points = [
                {"x": run.step_of(each), "y": value, "note": f"{each.summary[count]:,} {noun}"}
                for each in run.of_stage("reward_train")
                if (value := each.summary[f"{key}_{when}"]) is not None
            ]
            yield Series(f"{when} retraining", points)

    about = "Of two held-out rollouts for one prompt, how often it scores the better one higher."
    series = list(measured("accuracy", "heldout_pairs", "pairs"))
    yield Chart("Reward model", "Pairs ranked correctly", about, series, is_share=True, chance=0.5)
    about = "The same across prompts. Telling easy prompts from hard ones raises it, and teaches nothing."
    series = list(measured("auc", "heldout_rollouts", "rollouts"))
    yield Chart("Reward model", "Pooled AUC", about, series, chance=0.5)
    parts = list(_pooled(run))
    about = "If the learned reward (right axis) rises and the true score does not, the policy is hacking it."
    for key, name, axis in (
        ("kl", "KL", "KL from the starting policy (nats)"),
        ("labels", "labels", "labels"),
    ):
        known = [part | {"x": part[key]} for part in parts if part[key] is not None]
        true = Series("true score", [part | {"y": part["true"]} for part in known])
        points = [part | {"y": part["learned"], "low": None, "high": None} for part in known]
        series = [true, Series("learned reward", points, is_right=True)]
        yield Chart("Reward model", f"True and learned score against {name}", about, series, x_title=axis)


# The title, the sentence, whether the figures are shares, and the name of each figure's curve.
_OF_STEPS: list[tuple[str, str, bool, dict[str, str]]] = [
    ("KL from the starting policy", "In nats for a whole rollout.", False, {"kl_from_start": "KL"}),
    ("KL to the reference", "In nats for a token. It falls to 0 at each reset.", False, {"kl": "KL"}),
    ("Entropy", "In nats for a token. Near 0, the rollouts are all alike.", False, {"entropy": "entropy"}),
    ("Rollout length", "The mean number of tokens.", False, {"mean_length": "length"}),
    ("Truncated rollouts", "The share that reached the limit on tokens.", True, {"truncated": "truncated"}),
    (
        "Groups without a signal",
        "If a group's verdicts are all equal and its rewards are not, the update follows the other rewards.",
        True,
        {
            "equal_rewards": "equal rewards",
            "no_signal": "all advantages 0",
            "unverified_signal": "equal verdicts only",
        },
    ),
    ("Loss", "Before each step's first update.", False, {"loss": "policy", "value_loss": "critic"}),
    ("Gradient norm", "Before it is clipped.", False, {"grad_norm": "norm"}),
    ("Clipped tokens", "The share whose ratio was clipped.", True, {"clip_fraction": "clipped"}),
    (
        "Resting prompts",
        "The curriculum samples these only now and then.",
        False,
        {"resting_prompts": "prompts"},
    ),
]


def _training(run: Figures) -> Iterator[Chart]:
    for title, about, is_share, names in _OF_STEPS:
        yield Chart("Training", title, about, [_by_step(run, names[key], key) for key in names], is_share)
    seconds: dict[str, float] = defaultdict(float)
    for artifact in run.artifacts:
        seconds[artifact.address.stage] += artifact.manifest.seconds
    series = [Series("time", [{"x": value, "y": stage} for stage, value in seconds.items()], "bars")]
    yield Chart("Training", "Time by stage", "Some stages run at the same time.", series, x_title="seconds")


def charts_of(runs: Sequence[Figures]) -> list[Chart]:
    """Return the charts for which any of the runs has figures, each with the curves of all the runs."""
    charts: dict[str, Chart] = {}
    for part in (_results, _reward_model, _training):
        for number, run in enumerate(runs):
            for chart in part(run):
                whole = charts.setdefault(chart.title, replace(chart, series=[]))
                whole.series.extend(replace(each, run=number) for each in chart.series if each.points)
    return [chart for chart in charts.values() if chart.series]
