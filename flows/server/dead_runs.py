"""Marking a flow run Crashed when its process has died without saying so."""

import socket
from datetime import timedelta

from prefect.client.orchestration import get_client
from prefect.client.schemas.filters import FlowRunFilter, TaskRunFilter
from prefect.client.schemas.objects import StateType
from prefect.events.actions import ChangeFlowRunState
from prefect.events.schemas.automations import AutomationCore, EventTrigger, Posture
from prefect.settings import get_current_settings
from prefect.states import Crashed, State

from ...storage import GrpoFlowError, RunFolder

TAG = "grpo-flow"  # Our deployments have this tag, and so do all our flow runs.
HEARTBEAT_SECONDS = 30  # This is the shortest interval that Prefect allows.
MISSED_HEARTBEATS = 3
AUTOMATION = "grpo-flow: mark dead runs as crashed"


def mark_dead_runs_crashed() -> None:
    """Create the automation on the server, unless it is there already.

    Without it, a flow run would stay Running forever if its process were killed together with its runner, or
    if its machine were lost.
    """
    seconds = MISSED_HEARTBEATS * (get_current_settings().flows.heartbeat_frequency or HEARTBEAT_SECONDS)
    trigger = EventTrigger(
        match={"prefect.resource.id": "prefect.flow-run.*"},
        match_related={"prefect.resource.role": "tag", "prefect.resource.id": f"prefect.tag.{TAG}"},
        after={"prefect.flow-run.heartbeat"},
        expect={"prefect.flow-run.*"},
        for_each={"prefect.resource.id"},
        posture=Posture.Proactive,
        within=timedelta(seconds=seconds),
    )
    message = f"No heartbeat for {seconds} seconds. Retry, or the same command again, resumes the run."
    crash = ChangeFlowRunState(state=StateType.CRASHED, message=message)
    automation = AutomationCore(name=AUTOMATION, trigger=trigger, actions=[crash])
    with get_client(sync_client=True) as client:
        # An existing automation is left alone: an update would make it forget the runs that it waits on.
        if not client.read_automations_by_name(AUTOMATION):
            client.create_automation(automation)


def machine_tag() -> str:
    """Return the tag of the flow runs that commands have started on this machine."""
    return f"command on {socket.gethostname()}"


def _is_dead(run: str, locked: str | None) -> bool:
    try:
        folder = RunFolder(run)
        # A command does not wait for another run's bucket. `serve` asks it, in the background.
        return run == locked or not ((locked and folder.bucket) or folder.mirror.has_writer())
    except GrpoFlowError:
        return False


def crash_killed_commands(locked: str | None = None) -> None:
    """Mark this machine's command-line runs Crashed if they are Running, and nothing writes to their folders.

    Their embedded server died with them, so no automation has missed their heartbeats. `locked` is a run
    whose lock the caller holds, so that no other process can be training it.
    """
    running = {"state": {"type": {"any_": [StateType.RUNNING]}, "name": None}}
    crashed: State[None] = Crashed(message="Its process was killed. The same command again resumes the run.")
    with get_client(sync_client=True) as client:
        ours = FlowRunFilter.model_validate(running | {"tags": {"all_": [machine_tag()]}})
        for run in client.read_flow_runs(flow_run_filter=ours):
            folder = run.parameters.get("into") or run.parameters.get("run")
            if folder is None or not _is_dead(folder, locked):
                continue
            parts = FlowRunFilter.model_validate(running | {"parent_flow_run_id": {"any_": [run.id]}})
            ids = [each.id for each in (*client.read_flow_runs(flow_run_filter=parts), run)]
            for task in client.read_task_runs(
                flow_run_filter=FlowRunFilter.model_validate({"id": {"any_": ids}}),
                task_run_filter=TaskRunFilter.model_validate(running),
            ):
                client.set_task_run_state(task.id, crashed, force=True)
            for each in ids:  # Without force, one that has ended meanwhile stays as it is.
                client.set_flow_run_state(each, crashed)
