"""A run's main charts as one picture, for the Prefect UI, which runs no scripts of ours."""

import base64
import io

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from .charts import COLOURS, Chart, charts_of
from .figures import Figures

GREY = "#94a3b8"
PANEL_INCHES = (4.3, 2.5)
MAX_PANELS = 6
# The first of these that a run has are drawn.
TITLES = [
    *("Held-out accuracy", "Training accuracy", "True score by round", "Reward", "Pairs ranked correctly"),
    *("KL from the starting policy", "KL to the reference", "Rollout length", "Loss"),
]


def _draw(axes: Axes, chart: Chart, run: Figures) -> None:
    # Later curves are named after the user's test sets, in any script, which the fonts may lack.
    for series, colour in zip(chart.series[:2], COLOURS, strict=False):
        x, y = ([point[key] for point in series.points] for key in "xy")
        axes.plot(x, y, color=colour, marker="o" if len(x) <= 40 else "", markersize=3, label=series.name)
        bounded = [point for point in series.points if point.get("low") is not None]
        at, low, high = ([point[key] for point in bounded] for key in ("x", "low", "high"))
        axes.fill_between(at, low, high, color=colour, alpha=0.12, linewidth=0)
    for step in run.warned_steps:
        axes.axvline(step, color="#dc2626", linewidth=6, alpha=0.25)
    if chart.chance is not None:
        axes.axhline(chart.chance, color=GREY, linestyle=":", linewidth=1)
    if chart.is_share:
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    if len(chart.series) > 1:
        axes.legend(fontsize=8, frameon=False)
    axes.set_title(chart.title, loc="left", fontsize=10, fontweight="bold")
    axes.set_xlabel(chart.x_title, fontsize=8)
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=8)
    axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
    axes.grid(color="#e2e8f0", linewidth=0.6)


def plot(run: Figures) -> str:
    """Draw the run's main charts, two to a row, and return the picture as a `data:` URL."""
    known = {chart.title: chart for chart in charts_of([run])}
    charts = [known[title] for title in TITLES if title in known][:MAX_PANELS]
    rows = max(1, (len(charts) + 1) // 2)
    figure = Figure((PANEL_INCHES[0] * 2, PANEL_INCHES[1] * rows), dpi=100, layout="constrained")
    for number, chart in enumerate(charts, 1):
        _draw(figure.add_subplot(rows, 2, number), chart, run)
    image = io.BytesIO()
    figure.savefig(image, format="png")
    return f"data:image/png;base64,{base64.b64encode(image.getvalue()).decode()}"
