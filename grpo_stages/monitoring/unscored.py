"""Stopping a run whose rewards or judge have given nothing for several steps, as when a service is down."""

from ...storage import Artifact, RunFolder
from ..config import Config, ConfigHistory, HumanJudge
from ..core.errors import UnusableArtifactError
from ..execution.job import Job, RunJob


class UnscoredWatch:
    """Checks each new `score` and `label` artifact. A resume makes those that it rejects again."""

    def __init__(self, folder: RunFolder, config: Config, rounds: int) -> None:
        self._folder, self._configs = folder, ConfigHistory.of(folder)
        self._limit = min(config.max_unscored_steps, folder.record().steps_in(rounds))

    def _is_empty(self, artifact: Artifact) -> bool | None:
        """Say whether a stage got no value at all. None means that it asked for none that matters."""
        summary, config = artifact.summary, self._configs.at(artifact.address.round)
        if artifact.address.stage == "label":
            is_program = not isinstance(config.judge, HumanJudge)
            return not summary["labelled"] if summary["asked"] and is_program else None
        if summary["reward"] is not None:
            failed = [row["source"] for row in artifact.rows("errors")] if summary["errors"] else []
            return failed.count("judge") == artifact.manifest.files["scores.parquet"].rows
        is_given = self._folder.input_of(artifact, "rollouts").summary["is_given"]
        return None if is_given or config.algorithm.recipe.needs_verdicts else True

    def _empty_run(self, stage: str) -> list[Artifact]:
        """Return this run's last artifacts of a stage, back to the last one that had a value."""
        empty: list[Artifact] = []
        for address in reversed(self._folder.addresses(stage)):
            artifact = self._folder.require(address)
            if self._folder.inherits(address) or (is_empty := self._is_empty(artifact)) is False:
                break
            empty[:0] = [artifact] if is_empty else []
        return empty

    def wrap(self, perform: RunJob, job: Job) -> Artifact:
        """Perform the job, and stop the run if too many steps in a row have now had nothing to learn from."""
        artifact, stage = perform(job), job.stage.name
        is_suspect = self._limit and stage in ("score", "label") and self._is_empty(artifact)
        if is_suspect and len(empty := self._empty_run(stage)) >= (self._limit if job.address.round else 1):
            table, column = ("errors", "error") if stage == "score" else ("labels", "label_error")
            error = next(filter(None, (row[column] for row in artifact.rows(table))), "returned None")
            what = (
                "The judge gave no label"
                if artifact.summary.get("reward", 0) is not None
                else "No rollout got a reward"
            )
            when = f"in {len(empty)} steps in a row" if job.address.round else "in round 0"
            raise UnusableArtifactError(
                empty[0].address,
                f"{what} {when}. The last time, it {error}. "
                "Once the cause is fixed, run the same command, which does those steps again. "
                "To allow such steps, set max_unscored_steps=0.",
            )
        return artifact
