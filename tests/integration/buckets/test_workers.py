"""Two Prefect workers that share only a server and a bucket."""

import os
import subprocess
import sys

import psutil
import pytest
from served import Served, until

from grpo_flow.flows.api import audit, train
from grpo_flow.storage import read_status


@pytest.mark.slow
def test_two_workers_take_turns_on_one_scheduled_run(s3, new_machine, small, tmp_path):
    runs, served = s3.new_folder(), Served(tmp_path)
    train("tiny", f"{runs}/job", [*small, "rounds=0"], direct=True)
    expected = train("tiny", tmp_path / "unbroken", [*small, "rounds=4"], direct=True)
    served.start()
    served.process.suspend()  # Its server goes on, and its runner takes no flow run.
    try:
        served.api.post("/work_pools/", json={"name": "gpus", "type": "process"}).raise_for_status()
        shared = os.environ | {"PREFECT_API_URL": f"{served.url}/api", "GRPO_FLOW_RUNS": runs}
        code = f"from grpo_flow.flows.deployments import deploy; deploy('gpus', {runs!r})"
        subprocess.run([sys.executable, "-c", code], env=shared, check=True)
        schedule = ["schedule", "job", "--every", "20s", "--max-rounds", "4"]
        subprocess.run([sys.executable, "-m", "grpo_flow.flows.cli", *schedule], env=shared, check=True)
        for round in range(1, 5):
            (home := tmp_path / f"worker-{round % 2}").mkdir(exist_ok=True)
            own = {"GRPO_FLOW_CACHE": str(home / "cache"), "PREFECT_HOME": str(home), "TMPDIR": str(home)}
            worker = ["-m", "prefect", "worker", "start", "--pool", "gpus", "--run-once", "--limit", "1"]
            while read_status(f"{runs}/job").rounds_done < round:
                subprocess.run([sys.executable, *worker], env=shared | own, cwd=home, check=True)
            assert read_status(f"{runs}/job").rounds_done == round
            assert list(home.glob(f"cache/**/round-00{round}/checkpoint/optimizer.safetensors"))
        until(lambda: not served.deployment("advance")["schedules"][0]["active"])
    finally:
        served.process.resume()
        psutil.wait_procs(served.stop(), 30)
    new_machine()
    assert read_status(f"{runs}/job").weights_digest == expected.weights_digest
    assert audit(f"{runs}/job").sound
