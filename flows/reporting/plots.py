"""The plots of one run or several, for the report and for the Prefect UI."""

import base64
import io
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from ...storage import Row, RunFolder
from ...storage.catalog import STAGES
from ...storage.metrics import round_rows, step_rows

COLOURS = ["#2563eb", "#ea580c", "#059669", "#9333ea", "#db2777", "#0891b2", "#a16207", "#475569"]
GREY = "#94a3b8"
PANEL_INCHES = (4.3, 2.7)


@dataclass(frozen=True)
class Curves:
    """The figures of one run that the plots are drawn from."""

    steps: list[Row]
    rounds: list[Row]
    resets: list[int]  # The steps after which the reference was reset.
    warnings: list[int]  # The steps at which reward hacking was reported.
    seconds: dict[str, float]  # The total time of each stage.

    @classmethod
    def of(cls, folder: RunFolder, last_round: float = math.inf) -> Self:
        """Read a run's figures from its manifests, up to and including `last_round`."""
        record = folder.record()
        artifacts = [artifact for artifact in folder.artifacts() if artifact.address.round <= last_round]
        seconds: dict[str, float] = defaultdict(float)
        for artifact in artifacts:
            seconds[artifact.address.stage] += artifact.manifest.seconds
        hacking = [event.details for event in record.events if event.kind == "reward_hacking"]
        return cls(
            steps=step_rows(artifacts, record),
            rounds=round_rows(artifacts, record),
            resets=[
                record.steps_done(each.address) for each in artifacts if each.address.facts.points_to_policy
            ],
            warnings=[record.steps_in(details["round"] - 1) + details["step"] for details in hacking],
            seconds=seconds,
        )


def _line(axes: Axes, rows: Sequence[Row], key: str, x: str = "global_step", **style: Any) -> None:
    known = [row for row in rows if row[key] is not None]
    if known:
        style = {"linewidth": 1.5, "markersize": 3, "marker": "o" if len(known) <= 40 else ""} | style
        axes.plot([row[x] for row in known], [row[key] for row in known], **style)


def _by_step(*series: tuple[str, str | None], percent: bool = False, resets: bool = False) -> "Panel":
    """Return a panel that plots figures against the step. Each series is a figure's key and its label.

    With several runs, colours tell the runs apart and dashes the series. With one run, colours tell the
    series apart.
    """

    def draw(axes: Axes, runs: Sequence[Curves]) -> None:
        for number, run in enumerate(runs):
            for index, (key, label) in enumerate(series):
                colour = COLOURS[(number if len(runs) > 1 else index) % len(COLOURS)]
                dashes = ["-", "--", ":"][index if len(runs) > 1 else 0]
                rows = run.rounds if key.startswith("heldout") else run.steps
                _line(axes, rows, key, color=colour, linestyle=dashes, label=None if number else label)
            for step in run.resets if resets else ():
                axes.axvline(step + 0.5, color=GREY, linestyle=":", linewidth=1)
        axes.set_xlabel("step")
        if percent:
            axes.set_ylim(bottom=0, top=min(1.02, max(0.05, 1.1 * axes.get_ylim()[1])))
            axes.yaxis.set_major_formatter(PercentFormatter(1))

    return draw


def _reward_and_accuracy(axes: Axes, runs: Sequence[Curves]) -> None:
    series = [("reward", "reward"), ("accuracy", "verifier accuracy"), ("learned_reward", "learned part")]
    _by_step(*series)(axes, runs)
    for step in {step for run in runs for step in run.warnings}:
        axes.axvline(step, color="#dc2626", linewidth=6, alpha=0.25)


def _true_score(axes: Axes, runs: Sequence[Curves]) -> None:
    for number, run in enumerate(runs):
        ends = {row["round"]: row for row in run.steps if row["true_score_low"] is not None}
        starts = {row["round"]: row["global_step"] - row["step"] for row in ends.values()}
        for round, row in ends.items():
            span, colour = [starts[round], row["global_step"]], COLOURS[number % len(COLOURS)]
            axes.plot(span, [row["true_score"]] * 2, color=colour, linewidth=1.5)
            axes.fill_between(
                span, row["true_score_low"], row["true_score_high"], color=colour, alpha=0.15, lw=0
            )
    axes.set_xlabel("step")


def _reward_model(axes: Axes, runs: Sequence[Curves]) -> None:
    for number, run in enumerate(runs):
        colour = COLOURS[number % len(COLOURS)]
        rows = [row | {"x": row["round"] + 0.12 * (number - (len(runs) - 1) / 2)} for row in run.rounds]
        for row in rows:
            if None not in (ends := [row["reward_model_auc_before"], row["reward_model_auc_after"]]):
                axes.plot([row["x"]] * 2, ends, color=colour, linewidth=1)
        for when, face in (("before", "white"), ("after", colour)):
            dots = {"marker": "o", "markersize": 6, "linestyle": "", "color": colour, "markerfacecolor": face}
            _line(axes, rows, f"reward_model_auc_{when}", "x", label=None if number else when, **dots)
    if axes.lines:
        axes.axhline(0.5, color=GREY, linestyle=":", linewidth=1)
    axes.set_xlabel("round")


def _time_by_stage(axes: Axes, runs: Sequence[Curves]) -> None:
    stages = [stage for stage in STAGES if any(stage in run.seconds for run in runs)]
    height = 0.8 / len(runs)
    for number, run in enumerate(runs):
        places = [index - 0.4 + height * (number + 0.5) for index in range(len(stages))]
        seconds = [run.seconds.get(stage, 0) for stage in stages]
        axes.barh(places, seconds, height, color=COLOURS[number % len(COLOURS)])
    axes.set_yticks(range(len(stages)), stages)
    axes.invert_yaxis()
    axes.set_xlabel("seconds")


Panel = Callable[[Axes, Sequence[Curves]], None]
PANELS: dict[str, Panel] = {
    "Reward against verifier accuracy": _reward_and_accuracy,
    "True score by round (95% interval)": _true_score,
    "KL from the starting policy (nats)": _by_step(("kl_from_start", None)),
    "Held-out accuracy (greedy)": _by_step(("heldout_accuracy", None), percent=True),
    "KL to the reference (dotted: resets)": _by_step(("kl", None), resets=True),
    "Reward model's AUC at each retraining": _reward_model,
    "Entropy (nats a token)": _by_step(("entropy", None)),
    "Rollout length (tokens)": _by_step(("mean_length", None)),
    "Truncated rollouts": _by_step(("truncated", None), percent=True),
    "Clipped tokens": _by_step(("clip_fraction", None), percent=True),
    "Groups without signal": _by_step(
        ("no_signal", "equal rewards"), ("unverified_signal", "equal verdicts only"), percent=True
    ),
    "Time by stage": _time_by_stage,
}


def titles_for(runs: Sequence[Curves]) -> list[str]:
    """Return the titles of the panels to show. Two of them are only for runs that have their figures."""
    needs = {
        "True score by round (95% interval)": "true_score",
        "KL from the starting policy (nats)": "kl_from_start",
    }
    rows = [row for run in runs for row in run.steps]
    return [
        title for title in PANELS if title not in needs or any(row[needs[title]] is not None for row in rows)
    ]


def _draw(axes: Axes, title: str, runs: Sequence[Curves]) -> None:
    PANELS[title](axes, runs)
    axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=8)
    axes.xaxis.label.set_fontsize(8)
    axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
    axes.grid(color="#e2e8f0", linewidth=0.6)
    axes.set_axisbelow(True)
    if not axes.patches and not any(line.get_transform() == axes.transData for line in axes.lines):
        axes.text(0.5, 0.5, "not measured", color=GREY, ha="center", transform=axes.transAxes)
        axes.set(xticks=[], yticks=[])
    elif axes.get_legend_handles_labels()[0]:
        bottom, top = axes.get_ylim()
        axes.set_ylim(top=top + 0.15 * (top - bottom))
        axes.legend(loc="upper left", ncols=3, fontsize=8, frameon=False, columnspacing=1, borderpad=0)


def plot(titles: Sequence[str], runs: Sequence[Curves], kind: str) -> str:
    """Draw the named panels, two to a row, and return the image as a `data:` URL.

    `kind` is png or svg. The image holds no text that came from the user.
    """
    columns, rows = min(2, len(titles)), (len(titles) + 1) // 2
    figure = Figure((PANEL_INCHES[0] * columns, PANEL_INCHES[1] * rows), dpi=100, layout="constrained")
    for number, title in enumerate(titles, 1):
        _draw(figure.add_subplot(rows, columns, number), title, runs)
    image = io.BytesIO()
    figure.savefig(image, format=kind)
    media_type = "svg+xml" if kind == "svg" else kind
    return f"data:image/{media_type};base64,{base64.b64encode(image.getvalue()).decode()}"
