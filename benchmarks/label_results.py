"""The tables and the plot of `label_budget.py`, from its results file. It trains nothing.

python benchmarks/label_results.py docs/images/labels.png
"""

import argparse
from pathlib import Path

import pandas as pd
from label_arms import ARMS, KL_TERMS, MAIN_KL, TUNING_SEED
from label_budget import RESULTS, read_results
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

COLOURS = {"all": "#64748b", "few": "#db2777", "frozen": "#ea580c", "retrained": "#2563eb"}


def by_round(file: Path) -> pd.DataFrame:
    return pd.DataFrame(
        {"task": trial.task, "arm": trial.arm, "seed": trial.seed, "term": trial.kl, "round": number}
        | {"changes": " ".join(trial.changes), "warned": bool(result["warnings"]), **figures}
        for trial, result in read_results(file).items()
        for number, figures in enumerate(result["rounds"])
    )


def spread(values: pd.Series, form: str = ".0%") -> str:
    return f"{values.mean():{form}}" + (
        f" ({values.min():{form}} to {values.max():{form}})" if len(values) > 1 else ""
    )


def row(name: str, runs: pd.DataFrame, full_gain: float) -> str:
    """The figures at the end, and the best round of the mean over the seeds."""
    first, last = (runs[runs["round"] == number] for number in (0, runs["round"].max()))
    share = (last.true.mean() - first.true.mean()) / full_gain
    cells = [name, len(last), f"{last.labels.mean():,.0f}", spread(last.true), f"{share:.0%}"]
    cells += [
        f"{runs.groupby('round').true.mean().max():.0%}",
        f"{last.kl.mean():.1f}",
        spread(last.variety, ".2f"),
    ]
    return f"| {' | '.join(map(str, [*cells, last.warned.sum()]))} |"


def tables(frame: pd.DataFrame) -> list[str]:
    head = "| {} | seeds | labels | true score | of the full gain | best round | KL | variety | warned |"
    rule, lines = "| --- " * 9 + "|", []
    for task, runs in frame[frame.seed != TUNING_SEED].groupby("task", sort=False):
        plain = runs[runs.changes == ""]
        main = plain[plain.term == MAIN_KL]
        full, start = main[main.arm == "all"].groupby("round").true.mean(), main[main["round"] == 0]
        gain = full.iloc[-1] - full.iloc[0]
        lines += [
            "",
            f"{task} starts at {start.true.mean():.0%}, with a variety of {start.variety.mean():.2f}.",
        ]
        lines += ["", head.format("arm"), rule]
        lines += [row(ARMS[arm], main[main.arm == arm], gain) for arm in ARMS if arm in set(main.arm)]
        variants = runs[runs.changes != ""].groupby(["arm", "changes"])
        lines += [row(f"{ARMS[arm]}, with `{name}`", own, gain) for (arm, name), own in variants]
        if plain.term.nunique() > 1:
            cells = dict(list(plain.groupby(["term", "arm"])))
            keys = [
                (term, arm) for term in KL_TERMS for arm in ("frozen", "retrained") if (term, arm) in cells
            ]
            lines += [
                "",
                head.format("KL term, and model"),
                rule,
                *(row(": ".join(key), cells[key], gain) for key in keys),
            ]
    for (arm, changes), own in frame[frame.seed == TUNING_SEED].groupby(["arm", "changes"]):
        lines.append(f"Tuning {arm} {changes}: {', '.join(f'{value:.0%}' for value in own.true)}")
    return lines


def plot(frame: pd.DataFrame, path: Path) -> None:
    """A row for each task. A line is the mean over the seeds, and its band their range.

    The arm `few` is drawn at whichever of its rates ends highest.
    """
    frame = frame[(frame.seed != TUNING_SEED) & (frame.term == MAIN_KL)]
    ends = frame[(frame.arm == "few") & (frame["round"] == 1)].groupby(["task", "changes"]).true.mean()
    best = dict(ends.groupby("task").idxmax().tolist())
    frame = frame[frame.changes == frame.task.map(best).where(frame.arm == "few", "")]
    tasks = list(frame.task.unique())
    figure = Figure((9.5, 0.3 + 2.7 * len(tasks)), dpi=110, layout="constrained")
    for task, panels in zip(tasks, figure.subplots(len(tasks), 2, sharey="row", squeeze=False), strict=True):
        for axes, x, name in zip(
            panels, ("labels", "kl"), ("labels", "KL from the starting policy"), strict=True
        ):
            for arm, colour in COLOURS.items():
                rounds = frame[(frame.task == task) & (frame.arm == arm)].groupby("round")
                places, true = rounds[x].mean(), rounds.true
                axes.plot(places, true.mean(), "o-", color=colour, markersize=3.5, label=ARMS[arm])
                axes.fill_between(places, true.min(), true.max(), color=colour, alpha=0.15, linewidth=0)
            axes.set_title(
                f"{task.capitalize()}: true score against {name}", loc="left", fontsize=10, weight="bold"
            )
            axes.set_xlabel("nats" if x == "kl" else "labels bought")
            axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
            axes.spines[["top", "right"]].set_visible(False)
            axes.grid(color="#e2e8f0", linewidth=0.6)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("image", type=Path)
    parser.add_argument("--results", type=Path, default=RESULTS)
    arguments = parser.parse_args()
    results = by_round(arguments.results)
    print("\n".join(tables(results)))
    plot(results, arguments.image)
