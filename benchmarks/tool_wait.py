"""How much longer a step takes with a tool that waits 200 ms than with one that answers at once.

    python benchmarks/tool_wait.py

A small model first learns to call the tool in every turn. Each step then has 64 rollouts of three calls.
"""

import json
import os
import statistics
import tempfile
from datetime import datetime
from importlib import resources
from pathlib import Path

import waiting_tools

from grpo_flow.flows.api import export, train

STEPS = 6
KINDS = {
    "a plain function": f"tools=['{waiting_tools.__file__}:wait']",
    "an environment's async method": f"environment={waiting_tools.__file__}:Waiting",
}


def calling_model(folder: Path) -> list[str]:
    """Return the overrides of `tiny` for a model that always calls."""
    chatml = (resources.files("grpo_flow.configs") / "chatml_tools.jinja").read_text()
    (folder / "chat.jinja").write_text(chatml.replace("<|im_end|>", "<eos>"))
    turn = [{"role": "assistant", "tool_calls": [{"name": "wait"}]}, {"role": "tool", "content": "ok"}]
    rows = ({"prompt": f"Go {number}", "completion": turn * 4, "answer": "1"} for number in range(50))
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = [f"data={{train: {folder}/rows.jsonl}}", "evaluation.max_prompts=0", "reward_model=null"]
    settings += ["rewards=[{kind: math_answer}]", "learner.token_budget=8192"]
    warm_start = [
        f"model.chat_template={folder}/chat.jinja",
        "sft={steps: 300, batch_size: 1, learning_rate: 4e-3}",
    ]
    train(
        "tiny", folder / "warm", [*settings, *warm_start, KINDS["a plain function"], "rounds=0"], direct=True
    )
    export(folder / "warm", folder / "model")
    sampling = "sampling={group_size: 8, max_new_tokens: 450, max_turns: 4, temperature: 0.3}"
    return [*settings, f"model={folder}/model", sampling, "sft=null", "rounds=1", f"steps_per_round={STEPS}"]


def steps(run: Path) -> tuple[list[float], float]:
    """Return each step's seconds, and the mean number of calls in a step."""
    seconds, calls = [], 0
    for step in sorted(run.glob("round-001/step-*")):
        manifests = [json.loads(path.read_text()) for path in step.glob("*/manifest.json")]
        start, end = (
            min(each["started_at"] for each in manifests),
            max(each["finished_at"] for each in manifests),
        )
        seconds.append((datetime.fromisoformat(end) - datetime.fromisoformat(start)).total_seconds())
        calls += sum(each["summary"].get("tool_calls", {}).get("ok", 0) for each in manifests)
    return seconds, calls / len(seconds)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        overrides = calling_model(Path(scratch))
        for kind, setting in KINDS.items():
            for wait in ("0", "0.2"):
                os.environ["WAIT_SECONDS"] = wait
                train("tiny", run := Path(scratch, f"{kind} {wait}"), [*overrides, setting], direct=True)
                (first, *later), calls = steps(run)
                median = statistics.median(later)
                print(f"{kind}, {wait} s: {calls:.0f} calls a step, first {first:.2f} s, then {median:.2f} s")
