"""Sending copies of a run's figures to TensorBoard, Weights & Biases or MLflow."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib.util import find_spec
from typing import Any, Protocol

from ...storage import Artifact, Row, RunFolder, UserError, first_line, flatten
from ...storage.catalog import STAGES
from ...storage.files import hash_value
from ...storage.metrics import STEP_FIGURES, heldout_row, round_rows, step_rows
from ..config import Config
from ..core.log import log
from ..execution.job import Job, JobWrapper, RunJob

PROJECT = "grpo-flow"


class Tracker(Protocol):
    """A service that shows a run's figures. The run folder stays the record of them."""

    last_step: int  # The last step that it received before this start of the run, or -1.

    def log(self, step: int, figures: dict[str, float]) -> None:
        """Send the figures of one step. Steps are counted over the whole run."""

    def close(self) -> None:
        """Send anything that is still waiting, and end the tracker's run."""


def _identity(folder: RunFolder) -> str:
    """Return an id for the run, which stays the same when the run resumes."""
    return hash_value(folder.record().created_at.isoformat())[:16]


class TensorBoard:
    """Writes event files to `tensorboard/` in the run folder. Each start of the run replaces them."""

    last_step = -1  # The new file needs every earlier step again.

    def __init__(self, folder: RunFolder, config: Config) -> None:
        from torch.utils.tensorboard import SummaryWriter

        for old in folder.path.glob("tensorboard/events.out.tfevents.*"):
            old.unlink()
        self._writer = SummaryWriter(str(folder.path / "tensorboard"), flush_secs=10)

    def log(self, step: int, figures: dict[str, float]) -> None:
        """Write each figure as a scalar."""
        for name, value in figures.items():
            self._writer.add_scalar(name, value, step)

    def close(self) -> None:
        """Flush and close the event file."""
        self._writer.close()


class WeightsAndBiases:
    """Sends figures to Weights & Biases. A resumed run continues the same W&B run."""

    def __init__(self, folder: RunFolder, config: Config) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", PROJECT),
            name=folder.path.name,
            id=_identity(folder),
            resume="allow",
            dir=folder.path,
            config=config.model_dump(mode="json"),
            settings=wandb.Settings(console="off", quiet=True),
        )
        self._run.define_metric("*", step_metric="global_step")
        self.last_step = self._run.summary.get("global_step", -1)

    def log(self, step: int, figures: dict[str, float]) -> None:
        """Send the figures with `global_step`, which is the x axis of their charts."""
        self._run.log(figures | {"global_step": step})

    def close(self) -> None:
        """Finish the W&B run."""
        self._run.finish()


class MLflow:
    """Sends figures to MLflow. A resumed run continues the same MLflow run, which it finds by a tag."""

    def __init__(self, folder: RunFolder, config: Config) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        from mlflow import MlflowClient
        from mlflow.entities import Param

        self._client = client = MlflowClient()
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", PROJECT)
        experiment = client.get_experiment_by_name(name)
        experiment_id = experiment.experiment_id if experiment else client.create_experiment(name)
        earlier = client.search_runs([experiment_id], f"tags.grpo_flow_run = '{_identity(folder)}'")
        tags = {"grpo_flow_run": _identity(folder)}
        run = (
            earlier[0] if earlier else client.create_run(experiment_id, tags=tags, run_name=folder.path.name)
        )
        self._id = run.info.run_id
        history = (metric for key in run.data.metrics for metric in client.get_metric_history(self._id, key))
        self.last_step = max((metric.step for metric in history), default=-1)
        if not earlier:
            settings = flatten(config.model_dump(mode="json"))
            client.log_batch(self._id, params=[Param(key, str(value)[:500]) for key, value in settings])

    def log(self, step: int, figures: dict[str, float]) -> None:
        """Send the figures as one batch of metrics."""
        from mlflow.entities import Metric

        moment = int(time.time() * 1000)
        self._client.log_batch(self._id, [Metric(key, value, moment, step) for key, value in figures.items()])

    def close(self) -> None:
        """Mark the MLflow run as finished."""
        self._client.set_terminated(self._id)


TRACKERS: dict[str, Any] = {"tensorboard": TensorBoard, "wandb": WeightsAndBiases, "mlflow": MLflow}


def require_trackers(config: Config) -> None:
    """Raise a `UserError` if the config lists a tracker whose library is not installed."""
    for name in config.trackers:
        if find_spec(name) is None:
            raise UserError(
                f'`trackers` has {name}, which is not installed. Run pip install ".[{name}]", '
                "or set trackers=[]."
            )


class _Tracking:
    def __init__(self, folder: RunFolder, config: Config) -> None:
        self._folder = folder
        self._record = folder.record()
        self._trackers: dict[str, Tracker] = {}
        self._lock = threading.Lock()
        for name in config.trackers:
            with self._dropped_on_failure(name):
                self._trackers[name] = TRACKERS[name](folder, config)
        for address in folder.addresses() if self._trackers else ():
            self._send(folder.require(address), is_history=True)

    @contextmanager
    def _dropped_on_failure(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each library has errors of its own, and none may stop the training.
            self._trackers.pop(name, None)
            log.warning(
                "%s failed (%s). Training goes on. The next start resends its metrics.",
                name,
                first_line(error),
            )

    def _send(self, artifact: Artifact, is_history: bool = False) -> None:
        address = artifact.address
        rows: list[Row] = round_rows([artifact], self._record)
        if address.facts.is_update:
            step = (
                self._folder.find(address._replace(stage=stage))
                for stage in STAGES
                if stage not in ("label", "evaluate")
            )
            rows = step_rows(filter(None, step), self._record)
        elif address.facts.is_evaluation:
            rows = [heldout_row(artifact, self._record)]
        elif address.stage == "label":  # It follows its step's update.
            step_count = self._record.steps_done(address)
            rows = [
                {"global_step": step_count} | {key: artifact.summary[key] for key in STEP_FIGURES["label"]}
            ]
        for row in rows:
            names = [name for name in row if name not in ("round", "step", "global_step")]
            figures = {name: float(row[name]) for name in names if row[name] is not None}
            for name, tracker in list(self._trackers.items()):
                with self._dropped_on_failure(name):
                    if not is_history or row["global_step"] > tracker.last_step:
                        tracker.log(row["global_step"], figures)

    def wrap(self, perform: RunJob, job: Job) -> Artifact:
        artifact = perform(job)
        if self._trackers:
            with self._lock:
                self._send(artifact)
        return artifact

    def close(self) -> None:
        for name, tracker in list(self._trackers.items()):
            with self._dropped_on_failure(name):
                tracker.close()


@contextmanager
def tracking(folder: RunFolder, config: Config) -> Iterator[JobWrapper]:
    """Start the trackers, and yield a job wrapper that sends them each new artifact's figures.

    Each tracker first gets the stored figures that it lacks. A tracker that fails is dropped with a warning.
    A rerun of one stage is not tracked.
    """
    if folder.record().is_rerun:
        config = config.model_copy(update={"trackers": ()})
    require_trackers(config)
    with closing(_Tracking(folder, config)) as active:
        yield active.wrap
