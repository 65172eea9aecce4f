"""What a training run's page in the Prefect UI shows: its progress, and each round's results."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from typing import Any

from prefect import artifacts, get_run_logger
from prefect.client.orchestration import get_client
from prefect.client.schemas.filters import ArtifactFilter
from prefect.runtime import flow_run

from ...grpo_stages.core.log import log
from ...grpo_stages.execution.job import Job, JobWrapper, RunJob
from ...grpo_stages.operations.opening import OpenRun
from ...storage import Address, Artifact, first_line, read_status
from .display import describe_step, figure
from .groups import GroupReader, shorten, shortened, spread
from .progress import Pace
from .status import describe_heldout_score, outcome_lines, round_table
from .ui_artifacts import SHOWN_DIGITS, key_of, show_table

SHOWN_STEPS, SHOWN_ROLLOUTS, SHOWN_CHARACTERS, SHOWN_ROUNDS = 3, 8, 600, 20
MADE_UP_ROUNDS = 5  # Only so many of the latest rounds get a summary that they lack.


def _markdown_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [[heading.replace("\n", " ") for heading in headings], ["--:"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _card(lines: Iterable[str | None]) -> str:
    """Return a description with a paragraph for each line, since a card cuts a long one off."""
    return "\n\n".join(filter(None, lines))


def _published(**wanted: Sequence[str]) -> list[Any]:
    """Return the server's artifacts whose fields have any of the given values."""
    query = ArtifactFilter.model_validate({name: {"any_": values} for name, values in wanted.items()})
    with get_client(sync_client=True) as client:
        return client.read_artifacts(artifact_filter=query)


class _RunPage:
    def __init__(self, opened: OpenRun, pool: ThreadPoolExecutor) -> None:
        self._folder, self._run, self._record = opened.folder, str(opened.folder), opened.folder.record()
        self._pool = pool
        self._total = self._record.steps_in(opened.rounds)
        self._pace = Pace(self._total)
        self._card: Any = None  # The id of Prefect's progress artifact, once there is one.
        self._heldout: str | None = None
        self._known: set[str] = set()  # The keys of what has been published.

    def later(self, function: Callable[..., None], *arguments: Any) -> None:
        """Call a function on a background thread, so that a slow or absent server does not delay training."""

        def publish() -> None:
            try:
                function(*arguments)
            except Exception as error:
                log.warning(
                    "Could not update the Prefect UI (%s). The run is not affected.", first_line(error)
                )

        self._pool.submit(copy_context().run, publish)

    def _show_progress(self, done: int, *lines: str | None) -> None:
        note = _card(lines)
        key, percent = (
            key_of(self._run, "progress"),
            min(100, 100 * done / self._total) if self._total else 100,
        )
        if self._card is None:  # After Retry, the flow run has a card already.
            self._card = next((each.id for each in _published(key=[key], flow_run_id=[flow_run.id])), None)
        if self._card is None:
            self._card = artifacts.create_progress_artifact(percent, key, note)
        else:
            artifacts.update_progress_artifact(self._card, percent, note)

    def _show_step(self, update: Artifact, left: object) -> None:
        done = self._record.steps_done(update.address)
        place = f"Step {done} of {self._total}, {left} left"
        get_run_logger().info("%s: %s.", place, describe_step(self._folder, update, ", "))
        self._show_progress(done, f"{place}.", self._heldout)

    def show_state(self, word: str) -> None:
        """Put the state of the run as a whole on its progress card."""
        status = read_status(self._run)
        self._heldout = describe_heldout_score(status.rounds)
        word = "Waiting for labels" if status.state == "waiting" else word
        place = f"{word} at step {status.steps_done} of {self._total}."
        self._show_progress(status.steps_done, place, *outcome_lines(status, SHOWN_DIGITS))

    def _note_score(self) -> None:
        self._heldout = describe_heldout_score(read_status(self._run).rounds)
        if self._heldout:
            get_run_logger().info("%s", self._heldout)

    def _show_summary(self, round: int, what: str) -> None:
        from .figures import Figures
        from .plots import plot

        rounds = [summary for summary in read_status(self._run).rounds if summary.round <= round]
        table = _markdown_table(*round_table(rounds[-SHOWN_ROUNDS:], is_narrow=True))
        page = (
            f"## Round {round}\n\n{table}\n\n![Plots of the run]({plot(Figures.of(self._folder, '', round))})"
        )
        artifacts.create_markdown_artifact(
            page,
            key_of(self._run, what),
            _card([f"Summary after round {round}", describe_heldout_score(rounds[-1:])]),
        )

    def _show_groups(self, round: int, what: str) -> None:
        reader, rows = GroupReader(self._folder), []
        for step in spread(
            [each for each in self._folder.addresses("sample") if each.round == round], SHOWN_STEPS
        ):
            group = shortened(reader.groups(self._folder.require(step))[0], SHOWN_CHARACTERS)
            rows.append({"step": step.step, "text": group["question"], "result": "prompt"})
            for each in spread(
                sorted(group["rollouts"], key=lambda each: -each["advantage"]), SHOWN_ROLLOUTS
            ):
                verdict = {True: "right, ", False: "wrong, ", None: ""}[each["correct"]]
                result = (
                    f"{verdict}reward {figure(each['reward'], '.3f')}, advantage {each['advantage']:+.2f}"
                )
                rows.append({"step": step.step, "text": each["text"], "result": result})
        show_table(rows, self._run, what, f"Sample groups of round {round}")

    def _show_warning(self, round: int, what: str) -> None:
        events = (event.details for event in self._folder.record().events if event.kind == "reward_hacking")
        warning = next(each for each in events if each["round"] == round)
        rows = [
            {
                "wrong rollout": shorten(row["completion"], SHOWN_CHARACTERS),
                "learned reward": figure(row["learned_reward"], ".3f"),
                "id": row["rollout_id"],
            }
            for row in warning["rollouts"]
        ]
        show_table(rows, self._run, what, warning["message"])

    def _show_once(self, round: int, name: str, show: Callable[[int, str], None]) -> None:
        """Publish an artifact unless the server has it. So what a stop or an outage has cost is made up."""
        if (key := key_of(self._run, what := f"round-{round:03d}-{name}")) not in self._known:
            if not _published(key=[key]):
                show(round, what)
            self._known.add(key)

    def show_warnings(self) -> None:
        """Publish the reward-hacking warnings that the UI lacks."""
        for event in self._folder.record().events:
            if event.kind == "reward_hacking":
                self._show_once(event.details["round"], "reward-hacking", self._show_warning)

    def show_rounds(self, done: int) -> None:
        """Publish what the UI lacks of the rounds up to `done`. A fork's parent has those that they share."""
        for round in range(max(0, done - MADE_UP_ROUNDS) + 1, done + 1):
            if not self._folder.inherits(Address(round, None, self._record.phase_of(round).round_ends_with)):
                self._show_once(round, "groups", self._show_groups)
                self._show_once(round, "summary", self._show_summary)

    def wrap(self, perform: RunJob, job: Job) -> Artifact:
        """Perform a job, and then publish what it has added."""
        address = job.address
        if address.step:
            self._pace.begin(self._record.steps_done(address) - 1)
        try:
            artifact = perform(job)
        finally:
            if address.facts.is_update or job.stage.name == "label":
                self.later(self.show_warnings)
        if address.facts.is_update:
            self.later(self._show_step, artifact, self._pace.time_left(self._record.steps_done(address)))
        if address.facts.is_evaluation:
            self.later(self._note_score)
        if self._record.ends_round(address) and address.round > 0:
            self.later(self.show_rounds, address.round)
        return artifact


@contextmanager
def run_in_view(opened: OpenRun) -> Iterator[JobWrapper]:
    """Yield a job wrapper that publishes progress, round summaries, groups and warnings to the UI.

    At the end it waits for what is not yet published. After an interrupt, the next flow run makes that up.
    """
    pool = ThreadPoolExecutor(1)
    page = _RunPage(opened, pool)
    page.later(page.show_state, "Started")
    page.later(page.show_rounds, opened.folder.rounds_done())
    page.later(page.show_warnings)
    try:
        yield page.wrap
    except Exception:
        page.later(page.show_state, "Failed")
        pool.shutdown()
        raise
    except BaseException:
        pool.shutdown(wait=False, cancel_futures=True)
        raise
    page.later(page.show_state, "Finished")
    pool.shutdown()
