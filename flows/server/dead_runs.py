"""The automation that marks a flow run Crashed when its heartbeats stop."""

from datetime import timedelta

from prefect.client.orchestration import get_client
from prefect.client.schemas.objects import StateType
from prefect.events.actions import ChangeFlowRunState
from prefect.events.schemas.automations import AutomationCore, EventTrigger, Posture
from prefect.settings import get_current_settings

TAG = "grpo-flow"  # On our deployments, and so on their runs.
HEARTBEAT_SECONDS = 30  # Prefect's shortest.
MISSED_HEARTBEATS = 3
AUTOMATION = "grpo-flow: mark dead runs as crashed"


def mark_dead_runs_crashed() -> None:
    """A process that is killed with its runner, or loses its machine, would stay Running for good."""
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
        # Left alone once it exists: an update would forget the runs that it is waiting on.
        if not client.read_automations_by_name(AUTOMATION):
            client.create_automation(automation)
