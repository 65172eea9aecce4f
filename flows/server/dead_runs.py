"""The automation that marks a flow run Crashed when its heartbeats stop."""

from datetime import timedelta

from prefect.client.orchestration import get_client
from prefect.client.schemas.objects import StateType
from prefect.events.actions import ChangeFlowRunState
from prefect.events.schemas.automations import AutomationCore, EventTrigger, Posture
from prefect.settings import get_current_settings

TAG = "grpo-flow"  # Our deployments have this tag, and so do their flow runs.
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
    message = f"No heartbeat for {seconds} seconds. Retry resumes the run."
    crash = ChangeFlowRunState(state=StateType.CRASHED, message=message)
    automation = AutomationCore(name=AUTOMATION, trigger=trigger, actions=[crash])
    with get_client(sync_client=True) as client:
        # An existing automation is left alone: an update would make it forget the runs that it waits on.
        if not client.read_automations_by_name(AUTOMATION):
            client.create_automation(automation)
