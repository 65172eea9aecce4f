"""Reading a run as a user would: with pandas and json."""

import json
import shutil
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
import pytest
from places import ROOT

from grpo_flow.flows.api import train
from grpo_flow.grpo_stages.execution.checkpointing import Checkpoints
from grpo_flow.grpo_stages.execution.executor import Executor
from grpo_flow.storage.run_folder import RunFolder

GSM8K = ROOT.parent / "shared" / "data" / "gsm8k"
needs_gsm8k = pytest.mark.skipif(not GSM8K.is_dir(), reason="no local copy of GSM8K")
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def table(run, path):
    return pd.read_parquet(Path(run, f"{path}.parquet"))


def tables(run, pattern):
    return pd.concat(map(pd.read_parquet, sorted(Path(run).glob(f"{pattern}.parquet"))), ignore_index=True)


def manifest(run, address):
    return json.loads(Path(run, address, "manifest.json").read_text())


def manifests(run):
    found = Path(run).glob("round-*/**/manifest.json")
    return {path.parent.relative_to(run).as_posix(): json.loads(path.read_text()) for path in found}


def ids(run):
    """An id hashes an artifact's files, settings and inputs, so equal ids mean equal runs."""
    return {address: content["id"] for address, content in manifests(run).items()}


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


class Stop(KeyboardInterrupt):
    pass


@contextmanager
def stopping_before(address):
    """Stops the run inside it just before the stage at `address`. As after a kill, there is no checkpoint."""
    perform = Executor.perform

    def stopping(self, job):
        if str(job.address) == address:
            raise Stop
        return perform(self, job)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Stop):
        patch.setattr(Executor, "perform", stopping)
        patch.setattr(Checkpoints, "save_before_stopping", lambda _: None)
        yield


def train_until(address, run, overrides):
    with stopping_before(address):
        train("tiny", run, overrides, direct=True)


def copy_round_0(run, folder):
    """The run as if it had stopped after round 0, whose warm start is most of the time that `tiny` takes."""
    shutil.copytree(run, folder, ignore=shutil.ignore_patterns("round-00[1-9]"))
    RunFolder(folder).amend_record(outcome=None)
    return folder


def snapshot(run):
    """Every file's bytes and modification time."""
    return {
        path: (path.read_bytes(), path.stat().st_mtime_ns) for path in Path(run).rglob("*") if path.is_file()
    }


def exploitable(folder):
    """Overrides under which the only reward is a model taught to like a solution's first line alone."""
    from grpo_flow.grpo_stages.data.readers.tasks import generate

    pairs = [
        {"prompt": row["prompt"], "chosen": row["solution"].split("\n")[0], "rejected": row["solution"]}
        for row in generate("sums", "train", 64)
    ]
    return [
        f"reward_model.pairs={write_jsonl(folder / 'pairs.jsonl', pairs)}",
        *("rewards=[{kind: reward_model}]", "rounds=1", "steps_per_round=12", "prompts_per_step=8"),
        *("sampling.group_size=8", "optimizer.learning_rate=1e-3"),
    ]
