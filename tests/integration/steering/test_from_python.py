"""Configs and functions as Python objects, and stages of the user's own."""

import os
import sys
import threading

import pytest
import yaml
from forgery import edit, forge
from places import ROOT
from runs import manifest, table

from grpo_flow.flows.api import Config, advance, audit, check, train
from grpo_flow.grpo_stages.config import load_config
from grpo_flow.storage import UserError, open_run, read_status


def tiny():
    return yaml.safe_load((ROOT / "configs/tiny.yaml").read_text())


def test_a_dict_and_a_config_train_as_the_file_does(small, tmp_path):
    expected = train("tiny", tmp_path / "file", [*small, "rounds=1"], direct=True).weights_digest
    for name, config in {"dict": tiny(), "object": Config(**tiny())}.items():
        assert train(config, tmp_path / name, [*small, "rounds=1"], direct=True).weights_digest == expected
    with pytest.raises(UserError, match="Did you mean `rounds`"):
        train(tiny() | {"round": 1}, tmp_path / "mistake")
    with pytest.raises(UserError, match="is no config"):
        check(["tiny"])


def test_a_closure_is_stored_with_the_run_and_works_on_another_machine(small, tmp_path, monkeypatch, cli):
    scale = 0.01

    def brevity(completions, **_):
        return [-scale * len(text) for text in completions]

    config = tiny() | {"rewards": [brevity], "judge": lambda completions, **_: [1.0] * len(completions)}
    train(config, run := tmp_path / "run", [*small, "rounds=1"], direct=True)
    advance(run, 1, {"rewards+": lambda completions, **_: [scale] * len(completions)}, direct=True)
    monkeypatch.setenv("GRPO_FLOW_CACHE", str(tmp_path / "another"))
    moved = run.rename(tmp_path / "moved")
    assert cli("advance", moved, "--rounds", 1, "--direct")[0] == 0
    rollouts = open_run(moved).rollouts()
    assert rollouts.brevity.tolist() == [-scale * len(text) for text in rollouts.completion]
    assert set(rollouts.query("round > 1").function) == {scale}
    monkeypatch.setenv("GRPO_FLOW_CACHE", str(tmp_path / "a third"))
    result = audit(moved, recompute=True, trust_code=True)
    assert result.sound and result.notes == []
    lock = threading.Lock()
    with pytest.raises(UserError, match="cannot be sent to a worker"):
        check(tiny() | {"rewards": [lambda completions: lock]})


def test_another_lambda_is_another_reward(small, tmp_path):
    config = tiny() | {"rewards": [lambda completions: [9.0] * len(completions)]}
    train(config, run := tmp_path / "run", [*small, "rounds=0"], direct=True)
    status = advance(run, 1, {"rewards": [lambda completions: [1.0] * len(completions)]}, direct=True)
    assert status.changes[1].keys() == {"rewards.0.path"}


def test_a_tool_may_be_a_python_object(with_tools, tmp_path):
    def roll() -> int:
        """Roll a die with many sides."""
        return 41

    config = load_config("tiny", [*with_tools, "rounds=1"]).model_dump(mode="json")
    train(config | {"tools": [roll]}, tmp_path / "run", direct=True)
    assert open_run(tmp_path / "run").rollouts().tool_calls.str.contains('"41"').any()


STAGE = """
def lengths(round, rollouts, model):
    from pathlib import Path
    assert (Path(model) / "model.safetensors").exists()
    return rollouts.assign(length=rollouts.completion.str.len()).groupby("step").length.mean()

def headline(round, heldout):
    return {"twice": 2 * round, "right": heldout.correct.mean()}

def lost(batch): ...
"""


def test_a_users_stage_is_stored_and_audited(run, tmp_path):
    (file := tmp_path / "stage.py").write_text(STAGE)
    status = advance(run, 2, [f"after_round=['{file}:lengths', '{file}:headline']"], direct=True)
    stored = open_run(run)
    lengths = stored.rollouts().query("round > 2").assign(n=lambda rows: rows.completion.str.len())
    assert (
        stored.table("after_round/lengths").length.tolist()
        == lengths.groupby(["round", "step"]).n.mean().tolist()
    )
    assert stored.rounds()["after_round/headline/twice"].tolist()[3:] == [6, 8]
    assert table(run, "round-004/after_round/headline").right[0] == status.rounds[4].heldout_accuracy
    assert any("--trust-code" in note for note in audit(run, recompute=True).notes)
    assert audit(run, recompute=True, trust_code=True).notes == []
    edit(run, "round-004/after_round/headline.parquet", "twice", lambda _: 9)
    forge(run)
    assert audit(run, recompute=True, trust_code=True).broken[0].address == "round-004/after_round"


def test_a_users_stage_that_fails_is_resumed_after_its_fix(run, tmp_path):
    (file := tmp_path / "stage.py").write_text(STAGE)
    with pytest.raises(UserError, match="takes `batch`, and can be given only: round, rollouts"):
        advance(run, 1, [f"after_round+={file}:lost"], direct=True)
    assert read_status(run).changes == {}
    file.write_text("def lost(): 1 / 0")
    with pytest.raises(UserError, match="raised ZeroDivisionError"):
        advance(run, 1, [f"after_round+={file}:lost"], direct=True)
    assert read_status(run).rounds_done == 2
    evaluated = manifest(run, "round-003/evaluate")
    file.write_text("def lost(): ...")
    assert advance(run, 1, direct=True).rounds_done == 3 and manifest(run, "round-003/evaluate") == evaluated


CELLS = [
    "import re\nfrom grpo_flow.flows.api import train\nDIGIT = re.compile(r'\\d')",
    "def count(text):\n    return len(DIGIT.findall(text))",
    "def digits(completions, **_):\n    return [count(text) / 10 for text in completions]",
]


def in_notebook(cells, folder):
    """Runs the cells in a real kernel, and returns all that they print."""
    from jupyter_client import KernelManager

    manager, printed = KernelManager(transport="ipc", ip=str(folder / "k")), []
    manager.kernel_spec.argv[0] = sys.executable
    manager.start_kernel(cwd=folder, env={k: v for k, v in os.environ.items() if "LOGGING" not in k})
    try:
        client = manager.blocking_client()
        client.start_channels()
        client.wait_for_ready(120)
        for cell in cells:
            reply = client.execute_interactive(
                cell, timeout=600, output_hook=lambda each: printed.append(each["content"])
            )
            assert reply["content"]["status"] == "ok", printed
        client.stop_channels()
    finally:
        manager.shutdown_kernel(now=True)
    return "".join(each.get("text") or each.get("data", {}).get("text/plain", "") for each in printed)


def test_a_notebook_trains_under_prefect_and_a_new_kernel_resumes(small, tmp_path_factory):
    pytest.importorskip("ipykernel")
    folder = tmp_path_factory.mktemp("k")
    call = f"train({tiny()!r} | {{'rewards': [digits]}}, 'run', {small!r} + ['rounds=%d'], direct=%s)"
    printed = in_notebook([*CELLS, call % (1, False), "import gc; gc.collect()"], folder)
    assert printed.count("Sampling with torch") == 1 and "never awaited" not in printed, printed
    in_notebook(["pass", *CELLS, call % (2, True)], folder)
    rollouts = open_run(folder / "run").rollouts()
    assert rollouts.digits.tolist() == (rollouts.completion.str.count(r"\d") / 10).tolist()
    assert rollouts["round"].max() == 2 and len(list(folder.glob("run/inline/*"))) == 1
