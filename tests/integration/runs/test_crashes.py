"""Real processes, really killed. `pytest -m slow` sweeps what the default run only samples."""

import os
import random
import re
import shutil
import signal
import subprocess
import sys
import time

import pytest
from processes import finish, start, wait_for
from runs import copy_round_0, ids, manifests

from grpo_flow.storage import read_status
from grpo_flow.storage.journal import Journal

_STEP = ["sample", "score", "logprobs", "advantage", "update"]


def _round(number):
    for step in range(1, 5):
        stages = [*_STEP, "checkpoint"] if step == 2 else _STEP
        yield from (f"round-{number:03d}/step-{step:04d}/{stage}" for stage in stages)
    stages = ["checkpoint", "reward_data", "reward_train", "reset_reference", "evaluate"]
    yield from (f"round-{number:03d}/{stage}" for stage in stages)


ADDRESSES = [
    *(
        f"round-000/{stage}"
        for stage in ["model", "prompts", "sft", "reward_data", "reward_train", "evaluate"]
    ),
    *(address for number in (1, 2, 3) for address in _round(number)),
]
POINTS = [(when, address) for address in ADDRESSES for when in ("before", "after")]


def rollouts_in(found):
    files = [file for content in found.values() for file in content["files"].items()]
    return sum(record["rows"] for name, record in files if name in ("rollouts.parquet", "heldout.parquet"))


def rollouts_kept(run):
    """Those that stages have sampled and stored without committing."""
    paths = (path for path in run.glob("unfinished/*") if not (run / path.stem.replace(".", "/")).exists())
    return sum(len(entry["value"][0]) for path in paths for entry in Journal(path))


def assert_resumes(run, unbroken):
    """To the very same artifacts, leaving what was committed alone and sampling only what was not."""
    committed, kept, log = manifests(run), rollouts_kept(run), run.with_suffix(".log")
    assert finish(start("train", "tiny", "--run", run, "--direct", log=log)) == 0, log.read_text()
    assert read_status(run).weights_digest == read_status(unbroken).weights_digest
    assert ids(run) == ids(unbroken)
    now = manifests(run)
    if "round-000/prompts" in committed:
        assert all(now.get(address, content) == content for address, content in committed.items())
    sampled = sum(map(int, re.findall(r"sampled (\d+)", log.read_text())))
    assert sampled == rollouts_in(now) - rollouts_in(committed) - kept
    assert not any((run / ".staging").glob("*"))


def crash(run, point):
    if (run / point[1]).exists():  # It ran beside the stage of an earlier crash, and got there first.
        return
    log = run.with_suffix(".log")
    process = start("train", "tiny", "--run", run, "--direct", log=log, crash=point)
    assert finish(process) == -signal.SIGKILL, log.read_text()
    assert read_status(run).state == "interrupted"
    assert (run / point[1]).exists() == (point[0] == "after")


def test_the_sweep_covers_every_stage(tiny_run):
    assert set(ids(tiny_run)) <= set(ADDRESSES)


def test_one_run_survives_a_crash_at_each_kind_of_commit(tiny_run, tmp_path):
    run = tmp_path / "run"
    for point in POINTS:
        if point[1].startswith(("round-000", "round-002/step-0002")) or re.match(
            r"round-002/(?!step)", point[1]
        ):
            crash(run, point)
    assert_resumes(run, tiny_run)


@pytest.fixture(scope="module")
def crashing_run(tmp_path_factory):
    return tmp_path_factory.mktemp("sweep") / "run"


@pytest.mark.slow
@pytest.mark.parametrize("point", POINTS, ids="-".join)
def test_a_crash_at_every_commit(point, crashing_run, tiny_run, tmp_path):
    """One run crashes at each point in turn, and a copy of what each crash left is trained to the end."""
    crash(crashing_run, point)
    assert_resumes(shutil.copytree(crashing_run, tmp_path / "run"), tiny_run)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 30))])
def test_kill_9_at_a_random_moment(seed, tiny_run, tmp_path):
    """Up to a stage's length after a random stage began. Every fifth run is killed under Prefect."""
    generator, run, log = random.Random(seed), tmp_path / "run", tmp_path / "killed.log"
    index = generator.randrange(len(ADDRESSES) - 8)
    process = start("train", "tiny", "--run", run, *(["--direct"] if seed % 5 != 4 else []), log=log)
    wait_for(lambda: any((run / address).exists() for address in ADDRESSES[index:]), process)
    time.sleep(generator.uniform(0, 2 if ADDRESSES[index + 1].endswith("sft") else 0.15))
    process.kill()
    assert finish(process) == -signal.SIGKILL
    assert_resumes(run, tiny_run)


def test_a_second_process_is_refused_and_ctrl_c_resumes(tiny_run, tmp_path, cli):
    run, log = copy_round_0(tiny_run, tmp_path / "run"), tmp_path / "first.log"
    process = start("train", "tiny", "--run", run, "--direct", log=log)
    wait_for((run / "round-001/step-0002/score").exists, process)
    os.kill(process.pid, signal.SIGSTOP)
    try:
        assert read_status(run).state == "running"
        for second in (["train", "tiny", "--run", run], ["advance", run, "--rounds", 1]):
            code, _, error = cli(*second)
            assert code == 2
            assert f"in use by process {process.pid}" in error
    finally:
        os.kill(process.pid, signal.SIGINT)
        os.kill(process.pid, signal.SIGCONT)
    assert finish(process) == 130
    assert "run the same command again" in log.read_text()
    assert "Traceback" not in log.read_text()
    assert read_status(run).state == "interrupted"
    assert_resumes(run, tiny_run)


@pytest.mark.parametrize(
    "address",
    [
        "round-002/checkpoint",
        *(
            pytest.param(address, marks=pytest.mark.slow)
            for address in [
                "round-000/model",
                "round-000/sft",
                "round-002/step-0001/sample",
                "round-002/reward_train",
            ]
        ),
    ],
)
def test_a_full_disk_is_explained_and_the_run_resumes(address, tiny_run, tmp_path):
    """On a real file system: a tmpfs in a mount namespace, with no room for the artifact at `address`."""
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("cannot make a mount namespace")
    run, disk = tmp_path / "run", tmp_path / "disk"
    if not address.startswith("round-000"):
        copy_round_0(tiny_run, run)
    crash(run, ("before", address))
    shutil.rmtree(run / ".staging")
    disk.mkdir()
    script = """
        mount -t tmpfs -o size=32m tmpfs "$2" && cp -r "$1" "$2/run" && rm -r "$1" || exit 99
        head -c 8192 /dev/zero > "$2/room"; cat /dev/zero > "$2/filler" 2> /dev/null; rm "$2/room"
        "$3" -m grpo_flow.flows.cli train tiny --run "$2/run" --direct
        code=$?; cp -r "$2/run" "$1"; exit $code
    """
    command = ["unshare", "-rm", "sh", "-c", script, "sh", run, disk, sys.executable]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1, result.stderr
    assert "The disk is full" in result.stderr
    assert "Traceback" not in result.stderr
    assert not (run / address).exists()
    assert_resumes(run, tiny_run)
