"""Tries grpo-flow on a GPU, with random weights of Qwen2.5-0.5B's shape, and writes one report.

Each check is a process of its own, so the rest go on after a failure. The exit code is 1 if any failed.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import NamedTuple

import psutil

ROOT = Path(__file__).parents[1]
PACKAGES = ("grpo-flow", "torch", "transformers", "vllm", "trl", "prefect", "peft")
LOG_LINES = 60  # Of a check that failed.
OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "DO_NOT_TRACK": "1",
}


class Result(NamedTuple):
    title: str
    outcome: str  # `passed`, or what went wrong.
    seconds: float
    findings: str  # Markdown.
    log: str


class Checks:
    def __init__(self, folder: Path, arguments: argparse.Namespace) -> None:
        self._folder = folder
        self._size = "small" if arguments.small else "full"
        self.began = time.monotonic()
        self._deadline = self.began + 60 * arguments.minutes
        ours = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_")}
        ours["GRPO_FLOW_SHARE_GPU"] = "1"  # Some checks run side by side.
        self._environment = ours | OFFLINE | ({"CUDA_VISIBLE_DEVICES": ""} if arguments.small else {})

    def run(self, title: str, probe: str, share: float = 1.0) -> Result:
        """Run a function of gpu_probes.py, for at most this share of the time that is left."""
        began, log, findings = time.monotonic(), self._folder / f"{probe}.log", self._folder / f"{probe}.md"
        findings.touch()
        command = [sys.executable, ROOT / "benchmarks/gpu_probes.py", probe, self._folder, self._size]
        environment = self._environment | {"PREFECT_HOME": str(self._folder / f"prefect-{probe}")}
        with log.open("w") as output:
            process = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT, env=environment)
            try:
                outcome = "failed" if process.wait(max(0.0, share * (self._deadline - began))) else "passed"
            except psutil.TimeoutExpired:
                outcome = "ran out of time"
                for each in [*process.children(recursive=True), process]:
                    with suppress(psutil.NoSuchProcess):
                        each.kill()
        result = Result(
            title, outcome, time.monotonic() - began, findings.read_text(), log.read_text(errors="replace")
        )
        print(f"{title}: {outcome} ({result.seconds:.0f} s)", flush=True)
        return result


def versions() -> str:
    found = []
    for package in PACKAGES:
        with suppress(PackageNotFoundError):
            found.append(f"{package} {version(package)}")
    return ", ".join(found)


def report(machine: Result, results: list[Result], seconds: float) -> str:
    lines = ["# GPU check", "", machine.findings.strip(), "", f"{versions()}. It took {seconds:.0f} s.", ""]
    lines += ["| check | result | seconds |", "| --- | --- | --- |"]
    lines += [f"| {each.title} | {each.outcome} | {each.seconds:.0f} |" for each in results]
    for each in results[machine.outcome == "passed" :]:
        lines += ["", f"## {each.title}", "", each.findings.strip() or f"It {each.outcome}."]
        if each.outcome != "passed":
            lines += [
                "",
                "The end of its log:",
                "",
                *(f"    {line}" for line in each.log.splitlines()[-LOG_LINES:]),
            ]
    return "\n".join([*lines, ""])


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    parser.add_argument(
        "--out", type=Path, default=Path("gpu-check.md"), help="the report (default: %(default)s)"
    )
    parser.add_argument("--small", action="store_true", help="rehearse on the CPU, with a tiny model")
    parser.add_argument(
        "--minutes", type=float, default=7.8, help="stop after this long (default: %(default)s)"
    )
    arguments = parser.parse_args()
    try:
        arguments.out.parent.mkdir(parents=True, exist_ok=True)
        arguments.out.write_text("")
    except OSError as error:
        parser.error(f"cannot write {arguments.out}: {error.strerror}. Choose another --out.")

    with tempfile.TemporaryDirectory(prefix="gpu-check-") as folder:
        checks = Checks(Path(folder), arguments)
        machine = checks.run("Finding the GPU and making the model", "prepare")
        results = [machine]
        if machine.outcome == "passed":
            untimed = {  # They leave the GPU nearly idle, so they share it.
                "A kill, a SIGTERM and two resumes": "stops",
                "`tiny` under Prefect": "tiny_under_prefect",
                "The GPU tests": "gpu_tests",
                "`tiny` without Prefect": "tiny_direct",
                "`tiny` with a curriculum, fewer trained rollouts and a lag": "tiny_with_savings",
                "Log-probs and gradients against transformers": "numerics",
            }
            with ThreadPoolExecutor(min(len(untimed), os.cpu_count() or 1)) as pool:
                results += pool.map(lambda check: checks.run(*check, share=0.45), untimed.items())
            results.append(checks.run("A profile", "profile", 0.25))
            if Path(folder, "uses-vllm").exists():
                results.append(checks.run("vLLM's sleep and sync", "vllm_tests", 0.3))
            results.append(checks.run("A step beside TRL's", "step"))
        else:
            print(machine.log.strip().rpartition("\n")[2])
        arguments.out.write_text(report(machine, results, time.monotonic() - checks.began), encoding="utf-8")
    print(f"Wrote {arguments.out}")
    return int(any(each.outcome != "passed" for each in results))


if __name__ == "__main__":
    sys.exit(main())
