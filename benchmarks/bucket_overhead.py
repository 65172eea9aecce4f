"""How much longer the `quickstart` config's steps take when the run lives in a bucket.

    python benchmarks/bucket_overhead.py s3://bucket/scratch [--pairs 2]

Each run has two rounds of five steps, so one checkpoint is uploaded during ten steps. The config's own
rounds have nine. Runs on disk and in the bucket take turns, each in a new process, and do the same work.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import uuid
from datetime import datetime
from pathlib import Path

SETTINGS = ["rounds=2", "steps_per_round=5", "evaluation.max_prompts=4", "reward_model.heldout_prompts=1"]


def measure(bucket: str | None) -> dict[str, float | str]:
    """Train once. Return the seconds of its steps, those after its last stage, and its weights' digest."""
    with tempfile.TemporaryDirectory() as folder:
        run = f"{bucket}/{uuid.uuid4().hex[:8]}" if bucket else f"{folder}/run"
        command = [
            "-m",
            "grpo_flow.flows.cli",
            "train",
            "quickstart",
            "--direct",
            "--run",
            run,
            "--set",
            *SETTINGS,
        ]
        environment = os.environ | {"GRPO_FLOW_CACHE": folder}
        subprocess.run([sys.executable, *command], env=environment, check=True, capture_output=True)
        ended = time.time()
        found = (json.loads(path.read_text()) for path in Path(folder).rglob("manifest.json"))
        manifests = {each["address"]: each for each in found}

    def moment(address: str, key: str) -> float:
        return datetime.fromisoformat(manifests[address][key]).timestamp()

    spans = (
        moment(f"round-00{round}/step-0005/update", "finished_at")
        - moment(f"round-00{round}/step-0001/sample", "started_at")
        for round in (1, 2)
    )
    return {
        "steps_seconds": round(sum(spans), 1),
        "closing_seconds": round(ended - moment("round-002/evaluate", "finished_at"), 1),
        "digest": manifests["round-002/checkpoint"]["summary"]["weights_digest"][:12],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bucket", help="A folder in a bucket. The runs are left there.")
    parser.add_argument("--pairs", type=int, default=2)
    arguments = parser.parse_args()
    totals = {"disk": 0.0, "bucket": 0.0}
    for pair in range(arguments.pairs):
        for place in sorted(totals, reverse=pair % 2 == 0):
            result = measure(arguments.bucket if place == "bucket" else None)
            totals[place] += float(result["steps_seconds"])
            print(place, json.dumps(result), flush=True)
    print(f"The bucket adds {totals['bucket'] / totals['disk'] - 1:+.1%} to the steps.")


if __name__ == "__main__":
    main()
