import os
import re
import shutil
import site
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

import pytest
from places import ROOT

FOLDERS = ["configs", "flows", "grpo_stages", "storage"]


@pytest.mark.parametrize(
    ("file", "line", "broken"),
    [
        ("storage/files.py", "import json", None),
        ("grpo_stages/core/log.py", "import prefect", "Only flows imports Prefect"),
        ("storage/files.py", "from ..grpo_stages.core import seeds", "flows, then grpo_stages, then storage"),
        ("storage/files.py", "import torch", "storage imports no torch"),
        ("grpo_stages/data/order.py", "from ..rewards import rules", "The layers of grpo_stages"),
        ("grpo_stages/engines/options.py", "from ..config import Config", "Engines know no config"),
        ("storage/files.py", "from .manifest import Link", "No circle"),
    ],
)
def test_imports_run_one_way_even_for_types(file, line, broken, tmp_path):
    for folder in FOLDERS:
        shutil.copytree(
            ROOT / folder, tmp_path / "grpo_flow" / folder, ignore=shutil.ignore_patterns("__pycache__")
        )
    with (tmp_path / "grpo_flow" / file).open("a") as source:
        source.write(f"if TYPE_CHECKING:\n    {line}\n")
    command = [
        Path(sys.executable).with_name("lint-imports"),
        "--no-cache",
        "--config",
        ROOT / "pyproject.toml",
    ]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == bool(broken), result.stdout
    assert not broken or re.search(f"{broken}.* BROKEN", result.stdout)


def test_the_source_imports_itself_relatively_so_that_editors_can_follow():
    files = [file for folder in FOLDERS for file in (ROOT / folder).rglob("*.py")]
    assert [file for file in files if re.search(r"(?m)^ *(from|import) grpo_flow", file.read_text())] == []


def test_light_commands_load_neither_torch_nor_prefect(tiny_copy):
    for arguments in (
        ["--help"],
        ["status", tiny_copy],
        ["audit", tiny_copy],
        ["train", "tiny", "--run", tiny_copy],
    ):
        command = [sys.executable, "-X", "importtime", "-m", "grpo_flow.flows.cli", *arguments]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        loaded = {line.rpartition("|")[2].strip() for line in report.splitlines()}
        assert "grpo_flow.storage" in loaded
        assert not loaded & {"torch", "prefect", "transformers", "vllm", "datasets", "ray"}


def test_every_package_is_listed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {file.parent.relative_to(ROOT) for folder in FOLDERS for file in (ROOT / folder).rglob("*.py")}
    assert set(listed) == {".".join(("grpo_flow", *path.parts)) for path in found}


def test_telemetry_is_off_unless_the_user_says_otherwise():
    code = "import os, grpo_flow.flows.api; print(*(os.environ[name] for name in os.sys.argv[1:]))"
    names = [
        "PREFECT_SERVER_ANALYTICS_ENABLED",
        "VLLM_NO_USAGE_STATS",
        "HF_HUB_DISABLE_TELEMETRY",
        "RAY_USAGE_STATS_ENABLED",
        "DO_NOT_TRACK",
    ]
    output = subprocess.check_output(
        [sys.executable, "-c", code, *names], env={"DO_NOT_TRACK": "mine"}, text=True
    )
    assert output.split() == ["false", "1", "1", "0", "mine"]


@pytest.mark.parametrize("how", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_installed_it_trains_beside_a_users_flows_and_storage(how, tmp_path):
    def run(*command, **options):
        return subprocess.check_output(list(map(str, command)), text=True, **options)

    source, project, environment = tmp_path / "source", tmp_path / "project", tmp_path / "environment"
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, source)
    if how == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", tmp_path, source)
        (target,) = tmp_path.glob("*.whl")
    else:
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "source"]):
            run("git", *command, cwd=source)
        target = f"git+{source.as_uri()}"
    venv.create(environment)
    python = environment / "bin/python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", target)
    # The dependencies are borrowed as a plain path, which leaves out our editable install's hook.
    (packages,) = environment.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    assert str(packages) in run(
        python, "-c", "import grpo_flow.storage as s; print(s.__file__)", cwd=tmp_path
    )

    (project / "flows").mkdir(parents=True)
    for file in ("flows/__init__.py", "storage.py"):
        (project / file).write_text("raise RuntimeError('the user has one of these')")
    output = run(
        environment / "bin/grpo-flow",
        *("train", "tiny", "--set", "sft.steps=20", "rounds=1"),
        cwd=project,
        env=os.environ | {"PYTHONPATH": "."},
    )
    assert "finished, 1 of 1 rounds" in output
