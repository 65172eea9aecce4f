"""Make a Kubernetes work pool whose jobs ask for a GPU, and register grpo-flow's deployments on it.

    pip install prefect-kubernetes
    python examples/deploy_to_kubernetes.py IMAGE s3://bucket/runs
    prefect worker start --pool gpus

PREFECT_API_URL must name a server that the jobs can reach. They read their AWS_* variables from the
Kubernetes secret `grpo-flow`.
"""

import sys
from typing import Any

from prefect.client.orchestration import get_client
from prefect.client.schemas.actions import WorkPoolCreate
from prefect_kubernetes.worker import KubernetesWorker

from grpo_flow.flows.deployments import deploy

POOL = "gpus"


def template_with_gpus() -> dict[str, Any]:
    """Return Prefect's job template with the variable `gpus`, which it lacks, and with the secret."""
    template = KubernetesWorker.get_default_base_job_template()
    template["variables"]["properties"]["gpus"] = {"title": "GPUs", "type": "integer", "default": 1}
    pod = template["job_configuration"]["job_manifest"]["spec"]["template"]["spec"]
    pod["terminationGracePeriodSeconds"] = 600  # A pod that is evicted saves a checkpoint, and uploads it.
    container = pod["containers"][0]
    container.setdefault("resources", {}).setdefault("limits", {})["nvidia.com/gpu"] = "{{ gpus }}"
    container["envFrom"] = [{"secretRef": {"name": "grpo-flow"}}]
    return template


if __name__ == "__main__":
    image, runs = sys.argv[1:]
    with get_client(sync_client=True) as client:
        pool = WorkPoolCreate(name=POOL, type="kubernetes", base_job_template=template_with_gpus())
        client.create_work_pool(pool, overwrite=True)
    deploy(POOL, runs, image=image, job_variables={"gpus": 1, "pod_watch_timeout_seconds": 1800})
