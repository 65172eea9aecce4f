"""The progress bars, tables and plots that a flow publishes in the Prefect UI.

Prefect renders markdown and descriptions without escaping them, so those hold only our own words and numbers.
Text from a user or a model goes into tables, which Prefect shows literally.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from typing import Any

from prefect import artifacts, get_run_logger

from ...grpo_stages.core.log import log
from ...grpo_stages.execution.job import Job, JobWrapper, RunJob
from ...grpo_stages.operations.evaluation.results import Evaluation
from ...grpo_stages.operations.opening import OpenRun
from ...storage import Artifact, Audit, Comparison, Row, RunFolder, first_line, read_status
from .display import describe_step, figure
from .groups import read_groups, shorten, spread
from .heldout import describe_difference, figure_parts, name_of
from .status import round_table

SHOWN_STEPS, SHOWN_OUTPUTS, SHOWN_CHARACTERS = 3, 8, 600
SHOWN_PANELS = 6


def _key(run: str, what: str) -> str:
    """Return the key of a Prefect artifact, made from the run's name and `what`.

    Prefect treats artifacts with one key as versions of each other, so a run's rounds are shown together.
    """
    name = re.sub(r"[^a-z0-9]+", "-", RunFolder(run).path.name.lower()).strip("-")[:100]
    return f"{name or 'run'}-{what}"


def _table(rows: Sequence[Row], run: str, what: str, description: str) -> None:
    artifacts.create_table_artifact(list(rows), _key(run, what), description)


def _markdown_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [[heading.replace("\n", " ") for heading in headings], ["--:"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


class _RunView:
    def __init__(self, opened: OpenRun, pool: ThreadPoolExecutor) -> None:
        self._opened = opened
        self._folder = opened.folder
        self._run = str(opened.folder)
        self._pool = pool
        self._record = opened.folder.record()
        self._progress: Any = None  # The id of Prefect's progress artifact, once there is one.
        self._events_seen = len(opened.folder.record().events)

    def _later(self, function: Callable[..., None], *arguments: Any) -> None:
        """Call a function on a background thread, so that a slow or absent server does not delay training."""

        def publish() -> None:
            try:
                function(*arguments)
            except Exception as error:
                log.warning(
                    "Could not update the Prefect UI (%s). The run is not affected.", first_line(error)
                )

        self._pool.submit(copy_context().run, publish)

    def _show_progress(self, update: Artifact) -> None:
        done, total = self._record.steps_done(update.address), self._record.steps_in(self._opened.rounds)
        note = f"Step {done} of {total}: {describe_step(self._folder, update, ', ')}"
        get_run_logger().info("%s", note)
        if self._progress is None:
            self._progress = artifacts.create_progress_artifact(
                100 * done / total, _key(self._run, "progress"), note
            )
        else:
            artifacts.update_progress_artifact(self._progress, 100 * done / total, note)

    def _show_summary(self, round: int) -> None:
        from .plots import Curves, plot, titles_for

        rounds = [summary for summary in read_status(self._run).rounds if summary.round <= round]
        curves = [Curves.of(self._folder, round)]
        image = plot(titles_for(curves)[:SHOWN_PANELS], curves, "png")
        table = _markdown_table(*round_table(rounds[-20:]))
        page = f"## Round {round}\n\n{table}\n\n![Plots of the run]({image})"
        artifacts.create_markdown_artifact(page, _key(self._run, "summary"), f"Summary after round {round}")

    def _show_groups(self, round: int) -> None:
        steps = spread(
            [each for each in self._folder.addresses("advantage") if each.round == round], SHOWN_STEPS
        )
        rows = [
            {
                "step": group["step"],
                "correct": {True: "right", False: "wrong", None: "-"}[output["correct"]],
                "reward": figure(output["reward"], ".3f"),
                "advantage": figure(output["advantage"], "+.2f"),
                "completion": output["completion"],
                "prompt": group["prompt"],
            }
            for group in read_groups(
                self._folder, list(map(self._folder.require, steps)), 1, SHOWN_CHARACTERS
            )
            for output in spread(sorted(group["outputs"], key=lambda each: -each["advantage"]), SHOWN_OUTPUTS)
        ]
        _table(rows, self._run, "groups", f"Sample groups of round {round}")

    def _show_warnings(self) -> None:
        events = self._folder.record().events
        for event in events[self._events_seen :]:
            if event.kind == "reward_hacking":
                rows = [
                    {
                        "wrong completion": shorten(row["completion"], SHOWN_CHARACTERS),
                        "learned reward": figure(row["learned_reward"], ".3f"),
                        "rollout": row["rollout_id"],
                    }
                    for row in event.details["rollouts"]
                ]
                _table(rows, self._run, "reward-hacking", event.details["message"])
        self._events_seen = len(events)

    def wrap(self, perform: RunJob, job: Job) -> Artifact:
        try:
            artifact = perform(job)
        finally:
            if job.address.facts.is_update or job.stage.name == "label":
                self._later(self._show_warnings)
        if job.address.facts.is_update:
            self._later(self._show_progress, artifact)
        if self._record.ends_round(job.address) and job.address.round > 0:
            self._later(self._show_summary, job.address.round)
            self._later(self._show_groups, job.address.round)
        return artifact


@contextmanager
def run_in_view(opened: OpenRun) -> Iterator[JobWrapper]:
    """Yield a job wrapper that publishes progress, round summaries, groups and warnings to the UI.

    At the end it waits for what is not yet published. After an interrupt it drops that instead.
    """
    pool = ThreadPoolExecutor(1)
    try:
        yield _RunView(opened, pool).wrap
    except BaseException as error:
        pool.shutdown(wait=isinstance(error, Exception), cancel_futures=not isinstance(error, Exception))
        raise
    pool.shutdown()


def show_comparison(comparison: Comparison, into: str) -> None:
    """Publish a table of how the rerun in the folder `into` differs from the original."""
    changes = [(f"setting {key}", f"{old!r} -> {new!r}") for key, (old, new) in comparison.settings.items()]
    changes += [(each.place, each.description) for each in comparison.differences]
    if comparison.identical:
        changes.append(("every file", "identical"))
    rows = [{"what": what, "change": change} for what, change in changes]
    _table(rows, into, "difference", "How the rerun differs from the original")


def show_evaluation(result: Evaluation) -> None:
    """Publish a table of an evaluation's figures, and of the difference if it compared two models."""
    rows = [
        {
            "model": name_of(each),
            "test set": name,
            "prompts": figures["prompts"],
            "figure": figure,
            "value": value,
        }
        for each in filter(None, (result, result.other))
        for name, figures in ({"test": each.model_dump()} | each.model_dump()["test_sets"]).items()
        for figure, value in figure_parts(figures)
    ]
    about = describe_difference(result.difference) if result.difference else "The evaluation's figures"
    _table(rows, result.model, "evaluation", about)


def show_audit(audit: Audit) -> None:
    """Publish a table of the audit's findings, cut to 200 rows."""
    counts = f"{audit.artifacts} artifacts checked, {audit.recomputed} recomputed"
    findings = [
        ("sound" if audit.sound else "broken", "the run", counts),
        *(("broken", each.address, each.message) for each in audit.broken),
        *(("made from a broken artifact", address, "") for address in audit.dependents),
        *(("not reproducible here", each.address, each.message) for each in audit.not_reproducible_here),
        *(("note", "", note) for note in audit.notes),
    ]
    rows = [{"finding": finding, "where": where, "detail": detail} for finding, where, detail in findings]
    _table(rows[:200], audit.run, "audit", "The audit's findings")
