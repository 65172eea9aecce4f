"""Schedules on the `advance` deployment: one for each run."""

import re
from datetime import timedelta

from prefect.client.orchestration import get_client
from prefect.client.schemas.actions import DeploymentScheduleCreate
from prefect.client.schemas.schedules import CronSchedule, IntervalSchedule
from prefect.context import FlowRunContext
from prefect.exceptions import ObjectNotFound
from pydantic import ValidationError

from ...grpo_stages.core.log import log
from ...storage import RunFolder, UserError
from ...storage.files import hash_value
from .backend import require_server, served_api
from .run_names import RUN_NAME, no_such_run, runs_folder

Timing = CronSchedule | IntervalSchedule
ADVANCE = "advance/advance"
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def timing(cron: str | None, every: str | None, timezone: str | None) -> Timing:
    """Build a Prefect schedule from a cron expression, or else from an interval such as `30m` or `1d`."""
    try:
        if cron is not None:
            return CronSchedule(cron=cron, timezone=timezone)
        if match := re.fullmatch(r"([1-9]\d{0,5})([smhd])", every or ""):
            return IntervalSchedule(
                interval=timedelta(seconds=int(match[1]) * _SECONDS[match[2]]), timezone=timezone
            )
    except ValidationError as error:
        problem = error.errors()[0]
        raise UserError(
            f"{problem['input']!r} is no valid {problem['loc'][0]}. "
            'Write a schedule as in --cron "0 2 * * *" --timezone Europe/Berlin.'
        ) from error
    raise UserError(f"{every!r} is not an interval. Write it as 90s, 30m, 6h or 1d.")


def set_schedule(run: str, when: Timing | None, parameters: dict[str, int | None], port: int | None) -> None:
    """Replace the run's schedule. If `when` is None, remove it."""
    slug = f"{re.sub(r'[^a-z0-9]+', '-', run.lower()).strip('-')}-{hash_value(run)[:6]}".lstrip("-")
    if not RUN_NAME.fullmatch(run):
        raise UserError(f"{run!r} is not a run's name. Give the name of its folder, such as `quickstart`.")
    if when and not RunFolder(f"{runs_folder()}/{run}").exists():
        log.warning(
            "In %s: %s If the server lacks it too, the schedule pauses itself at its first tick.",
            *(runs_folder(), no_such_run(run)),
        )
    with served_api(port), get_client(sync_client=True) as client:
        require_server("Start `grpo-flow serve`, and give its --port or set PREFECT_API_URL.")
        try:
            deployment = client.read_deployment_by_name(ADVANCE)
        except ObjectNotFound as error:
            raise UserError(
                f"{client.api_url} has no deployment {ADVANCE}. Start `grpo-flow serve` first."
            ) from error
        old = [schedule for schedule in deployment.schedules if schedule.parameters.get("run") == run]
        if when is None and not old:
            raise UserError(f"The run {run} has no schedule to remove.")
        for schedule in old:
            client.delete_deployment_schedule(deployment.id, schedule.id)
        if when is not None:
            given = {key: value for key, value in parameters.items() if value is not None}
            new = DeploymentScheduleCreate(schedule=when, slug=slug, parameters={"run": run, **given})
            client.create_deployment_schedules(deployment.id, [new])


def fell_due_while_busy(folder: RunFolder) -> bool:
    """Say whether the current flow run is a tick that waited for a free place while the run was training."""
    context = FlowRunContext.get()
    run, addresses = context and context.flow_run, folder.addresses()
    if not (run and run.auto_scheduled and run.expected_start_time and addresses) or run.run_count > 1:
        return False
    return run.expected_start_time < folder.require(addresses[-1]).manifest.finished_at


def pause_own_schedule() -> bool:
    """Pause the schedule that started the current flow run, and say whether one did."""
    context = FlowRunContext.get()
    run = context.flow_run if context else None
    creator = run.created_by if run else None
    if run and run.deployment_id and creator and creator.type == "SCHEDULE" and creator.id:
        with get_client(sync_client=True) as client:
            try:
                client.update_deployment_schedule(run.deployment_id, creator.id, active=False)
            except ObjectNotFound:
                return False
        log.info("The schedule that started this flow run is now paused.")
        return True
    return False
