"""The study's table and plots, from its run folders."""

from pathlib import Path

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from study_arms import ARMS, SEEDS, run_folder

from grpo_flow.grpo_stages.algorithms.ranking import auc
from grpo_flow.grpo_stages.data.readers.tasks import generate
from grpo_flow.storage import open_run, read_status

PANELS = {
    "Methods (the paper's Figure 5)": [
        "rft",
        "online_rft",
        "grpo",
        "grpo_process",
        "grpo_process_slower",
        "ppo",
    ],
    "Learned reward alone (Figure 6)": [name for name in ARMS if name.startswith("learned")],
}


def _spread(values: pd.Series, scale: float = 100, digits: int = 0) -> str:
    low, mean, high = (
        f"{scale * value:z.{digits}f}" for value in (values.min(), values.mean(), values.max())
    )
    return f"{mean} ({low} to {high})"


def heldout(folder: Path) -> pd.DataFrame:
    """Greedy accuracy and Pass@1, by round."""
    rates = (
        open_run(folder).table("evaluate/rates").query("k == 1").pivot(index="round", columns="metric").value
    )
    return pd.DataFrame({"greedy": rates["greedy"], "sampled": rates["pass"]})


def _by_round(root: Path, name: str, rate: float) -> pd.DataFrame:
    return pd.concat({seed: heldout(run_folder(root, seed, name, rate)) for seed in SEEDS}, names=["seed"])


def _table(root: Path, rates: dict[str, float]) -> list[str]:
    lines = ["| arm | learning rate | greedy | Pass@1 | Pass@1 less `grpo`'s | warned |", "| --- " * 6 + "|"]
    frames = {name: _by_round(root, name, rates[name]).unstack() for name in ARMS}
    start = frames["grpo"]
    lines.append(f"| the warm start | | {_spread(start.greedy[0])} | {_spread(start.sampled[0])} | | |")
    for name, frame in frames.items():
        warned = sum(bool(read_status(run_folder(root, seed, name, rates[name])).warnings) for seed in SEEDS)
        figures = map(_spread, (frame.greedy[3], frame.sampled[3], frame.sampled[3] - start.sampled[3]))
        lines.append(f"| `{name}` | {rates[name]:g} | {' | '.join(figures)} | {warned or ''} |")
    return [*lines, ""]


def _step_quality(folder: Path) -> dict[str, float | None]:
    """A step is truly right if the output up to it is the start of the faultless solution."""
    run = open_run(folder)
    worked = {row["prompt"]: row["solution"] for row in generate("sums", "train", None)}
    solutions = run.table("prompts/train").set_index("prompt_id").prompt.map(worked)

    def truth(prompt_ids: pd.Series, prefixes: pd.Series) -> pd.Series:
        pairs = zip(solutions[prompt_ids], prefixes, strict=True)
        return pd.Series(
            [f"{whole}\n".startswith(prefix.rstrip("\n") + "\n") for whole, prefix in pairs], prefixes.index
        )

    labels = run.table("step_labels/labels")
    # Those that were completed.
    labels = labels[labels.step < labels.groupby("rollout_id").step.transform("max")]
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
            _band(axes, _by_round(root, name, rates[name]).reset_index(), "round", "sampled", name)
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
    panels[0].set_ylabel("held-out Pass@1")
    figure.savefig(root / "study.png")
    quality = pd.DataFrame(
        _step_quality(run_folder(root, seed, "grpo_process", rates["grpo_process"])) for seed in SEEDS
    )
    lines += [f"{name}: {_spread(values, 1, 2)}" for name, values in quality.items()]
    (root / "results.md").write_text("\n".join(lines) + "\n")
    print("\n".join(lines))
