"""Suspending a deployment's flow run while its run waits for labels, and resuming it when they arrive."""

from contextlib import suppress
from uuid import UUID, uuid4

import httpx
from prefect.exceptions import PrefectException
from prefect.flow_runs import resume_flow_run, suspend_flow_run
from prefect.runtime import flow_run

from ...grpo_stages.core.log import log
from ...storage import RunFolder, first_line
from ...storage.errors import RunInUseError
from ...storage.labelling import WAITING, Waiting
from .backend import served_api


def suspend(folder: RunFolder) -> None:
    """End this flow run's process, and leave it Suspended. When it is resumed, the flow starts again."""
    with suppress(RunInUseError), folder.locked():
        if waiting := Waiting.of(folder):
            folder.write_document(WAITING, waiting.model_copy(update={"flow_run": str(flow_run.id)}))
    # Prefect would skip a second suspension with the same key, and a run waits many times.
    suspend_flow_run(timeout=None, key=str(uuid4()))


def resume(flow_run_id: str, port: int | None) -> bool:
    """Resume a suspended flow run, and say whether that worked."""
    try:
        with served_api(port):
            resume_flow_run(UUID(flow_run_id), _sync=True)  # type: ignore[call-arg] # Also in a notebook.
    except (httpx.HTTPError, PrefectException, RuntimeError) as error:
        log.warning(
            "The suspended flow run was not resumed (%s). Press Resume on its page in the Prefect UI.",
            first_line(error),
        )
        return False
    return True
