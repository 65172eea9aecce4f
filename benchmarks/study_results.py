"""The study's table and plots, from its run folders."""

from pathlib import Path

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from study_arms import ARMS, LEARNING_RATES, SEEDS, TUNING_SEED, run_folder

from grpo_flow.grpo_stages.algorithms.ranking import auc
from grpo_flow.storage import open_run, read_status

PANELS = {
    "Methods (the paper's Figure 5)": ["rft", "online_rft", "grpo", "grpo_process", "ppo"],
    "Learned reward alone (Figure 6)": [name for name in ARMS if name.startswith("learned")],
}


def _spread(values: pd.Series, scale: float = 100, digits: int = 1) -> str:
    low, mean, high = (f"{scale * value:.{digits}f}" for value in (values.min(), values.mean(), values.max()))
    return f"{mean} ({low} to {high})"


def _by_round(root: Path, name: str, rate: float) -> pd.DataFrame:
    """A row for each seed and round."""
    statuses = {seed: read_status(run_folder(root, seed, name, rate)) for seed in SEEDS}
    return pd.DataFrame(
        [{"seed": seed, **each.model_dump()} for seed in SEEDS for each in statuses[seed].rounds]
    )


def _table(root: Path, rates: dict[str, float]) -> list[str]:
    tried = ", ".join(f"{rate:g}" for rate in LEARNING_RATES)
    lines = [
        f"| arm | tuning seed at {tried} | accuracy | gain | against `grpo` | seconds |",
        "| --- " * 6 + "|",
    ]
    accuracies = {
        name: _by_round(root, name, rates[name]).pivot(index="seed", columns="round") for name in ARMS
    }
    for name, frame in accuracies.items():
        accuracy = frame.heldout_accuracy
        trials = (
            read_status(run_folder(root, TUNING_SEED, name, rate)).rounds[-1] for rate in LEARNING_RATES
        )
        cells = [
            f"`{name}`",
            ", ".join(f"{100 * (each.heldout_accuracy or 0):.0f}" for each in trials),
            _spread(accuracy[3]),
            _spread(accuracy[3] - accuracy[0]),
            _spread(accuracy[3] - accuracies["grpo"].heldout_accuracy[3]),
            f"{frame.seconds[[1, 2, 3]].sum(axis=1).mean():.0f}",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return [*lines, "", f"Accuracy at the start: {_spread(accuracies['grpo'].heldout_accuracy[0])}"]


def _step_quality(folder: Path) -> dict[str, float | None]:
    """A step is truly right if the output up to it is the start of the worked solution."""
    run = open_run(folder)
    solutions = run.table("prompts/train").set_index("prompt_id").solution

    def truth(prompt_ids: pd.Series, prefixes: pd.Series) -> pd.Series:
        pairs = zip(solutions[prompt_ids], prefixes, strict=True)
        return pd.Series(
            [f"{whole}\n".startswith(prefix.rstrip("\n") + "\n") for whole, prefix in pairs], prefixes.index
        )

    labels = run.table("step_labels/labels")
    labels = labels[
        labels.step < labels.groupby("rollout_id").step.transform("max")
    ]  # Those that were completed.
    heldout = run.table("reward_data/heldout")
    heldout = heldout.assign(score=run.table("reward_train/heldout_scores").score_after).query("round == 3")
    true = truth(labels.prompt_id, labels.prefix)
    return {
        "share of those steps that are right": true.mean(),
        "hard labels' accuracy": (labels.hard_label == true).mean(),
        "soft labels' AUC": auc(list(zip(labels.soft_label, true, strict=True))),
        "process model's AUC": auc(
            list(zip(heldout.score, truth(heldout.prompt_id, heldout.completion), strict=True))
        ),
    }


def _band(axes: Axes, frame: pd.DataFrame, x: str, y: str, label: str, style: str = "-") -> None:
    grouped = frame.groupby(x)[y]
    (line,) = axes.plot(grouped.mean(), style, marker="o", markersize=3, label=label)
    axes.fill_between(
        grouped.min().index, grouped.min(), grouped.max(), color=line.get_color(), alpha=0.1, linewidth=0
    )
    axes.set_xlabel(x)
    axes.set_xticks(grouped.mean().index, grouped.mean().index)


def write_results(root: Path, rates: dict[str, float]) -> None:
    figure = Figure((13, 4), dpi=100, layout="constrained")
    *panels, last = figure.subplots(1, 3)
    for axes, (title, names) in zip(panels, PANELS.items(), strict=True):
        axes.set_title(title)
        for name in names:
            _band(axes, _by_round(root, name, rates[name]), "round", "heldout_accuracy", name)
    lines = _table(root, rates)
    last.set(title="GRPO, before and after (Figure 7)", xscale="log")
    for when, style in (("before", "--"), ("after", "-")):
        frames = (
            pd.read_parquet(next(root.glob(f"seed-{seed}/sampled-{when}/*/evaluate/rates.parquet")))
            for seed in SEEDS
        )
        sampled = pd.concat(frames)
        for metric in ("pass", "majority"):
            rows = sampled[sampled.metric == metric]
            _band(last, rows, "k", "value", f"{metric}@k {when}", style)
            lines += [f"{metric}@{k} {when}: {_spread(rows[rows.k == k].value)}" for k in (1, rows.k.max())]
    for axes in (*panels, last):
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.minorticks_off()
        axes.legend(fontsize=8)
    panels[0].set_ylabel("held-out accuracy")
    figure.savefig(root / "study.png")
    quality = pd.DataFrame(
        _step_quality(run_folder(root, seed, "grpo_process", rates["grpo_process"])) for seed in SEEDS
    )
    lines += [f"{name}: {_spread(values, 1, 2)}" for name, values in quality.items()]
    (root / "results.md").write_text("\n".join(lines) + "\n")
    print("\n".join(lines))
