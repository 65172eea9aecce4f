"""What the embedded Prefect server costs a run of 300 small steps, and how many task records it keeps.

python benchmarks/prefect_cost.py
"""

import os
import resource
import sqlite3
import tempfile
import time
from contextlib import closing
from pathlib import Path

RUN = [
    *("sft=null", "reward_model=null", "rewards=[{kind: length, target: 4}]", "evaluation.max_prompts=4"),
    *("rounds=3", "steps_per_round=100", "prompts_per_step=2", "checkpoint.every_steps=25"),
    "sampling={engine: torch, group_size: 4, max_new_tokens: 8}",
]


def cpu_seconds(whose: int) -> float:
    usage = resource.getrusage(whose)
    return usage.ru_utime + usage.ru_stime


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"PREFECT_HOME": folder, "OMP_NUM_THREADS": "1"}
        os.environ["PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL"] = "ERROR"
        from grpo_flow.flows.api import train

        # The first run creates the database, and shows what starting and stopping the server costs.
        for name, overrides in {"start-up": ["rounds=0"], "direct": [], "prefect": []}.items():
            before = time.monotonic(), *map(cpu_seconds, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
            train("tiny", Path(folder, name), [*RUN, *overrides], direct=name == "direct")
            after = time.monotonic(), *map(cpu_seconds, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
            wall, own, server = (late - early for early, late in zip(before, after, strict=True))
            print(f"{name}: {wall:.0f} s, with {own:.0f} CPU s in the trainer and {server:.0f} in the server")
        with closing(sqlite3.connect(Path(folder, "prefect.db"))) as database:
            query = """select f.name, f.state_type, count(*)
                from task_run t join flow_run f on f.id = flow_run_id
                where t.state_type = 'COMPLETED' and t.name like 'round-%' group by f.id order by f.created"""
            print("Completed tasks:", *database.execute(query), sep="\n  ")
        print(
            "Stages in the run folder:", len(list(Path(folder, "prefect").glob("round-*/**/manifest.json")))
        )
