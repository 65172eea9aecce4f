"""Checking a deployment's job variables against its work pool."""

from typing import Any

from prefect.client.orchestration import get_client
from prefect.exceptions import ObjectNotFound
from prefect.settings import get_current_settings

from ...storage import UserError
from .backend import require_server


def checked_job_variables(
    pool: str, variables: dict[str, Any], environment: dict[str, str]
) -> dict[str, Any]:
    """Return the variables with `environment` added to their `env`.

    A variable that the pool's template lacks raises a `UserError`. Prefect would ignore it, and a job that
    had asked for a GPU would run without one.
    """
    if get_current_settings().api.url is None:
        raise UserError("PREFECT_API_URL is not set. Set it to the server that has the work pool.")
    require_server("Start it, and set PREFECT_API_URL.")
    with get_client(sync_client=True) as client:
        try:
            template = client.read_work_pool(pool).base_job_template
        except ObjectNotFound as error:
            raise UserError(
                f"There is no work pool {pool!r}. Make it with `prefect work-pool create`."
            ) from error
    known = template.get("variables", {}).get("properties", {})
    if unknown := [name for name in variables if known and name not in known]:
        raise UserError(
            f"The work pool {pool!r} has no job variable {unknown[0]!r}. Add it to the pool's job "
            "template, or "
            f"use one of: {', '.join(known)}."
        )
    given = variables.get("env") or {}
    if isinstance(given, list):  # Kubernetes also takes a list, whose entries can refer to secrets.
        return variables | {
            "env": [*given, *({"name": key, "value": value} for key, value in environment.items())]
        }
    return variables | {"env": environment | given}
