"""The sandbox's limits, against real bubblewrap."""

import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from grpo_flow.grpo_stages.config import CodeLimits
from grpo_flow.grpo_stages.rewards.sandbox import bubblewrap
from grpo_flow.grpo_stages.rewards.sandbox.programs import require_working, run_program
from grpo_flow.storage import UserError

pytestmark = pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")


def run(code, stdin="", **limits):
    return run_program(CodeLimits(**limits), code, stdin)


@pytest.mark.parametrize("sandbox", [True, False])
def test_a_program_reads_prints_and_has_scratch_space(sandbox):
    code = "open('a', 'w').write(open('/dev/stdin').read()); print(open('a').read() * 2); exit()"
    assert run(code, "é", sandbox=sandbox) == ("éé\n", "", None)


def test_installed_libraries_and_a_pool_of_processes_work():
    code = "import multiprocessing as m, numpy\nwith m.Pool(2) as p: print(numpy.sum(p.map(abs, [-1, 2])))"
    assert run(code).output == "3\n"


def test_a_traceback_shows_only_the_program():
    outcome = run("x = 1\nx / 0")
    assert outcome.failure == "exited with code 1"
    assert 'File "program.py", line 2' in outcome.errors and outcome.errors.count("File") == 1


@pytest.mark.parametrize("sandbox", [True, False])
@pytest.mark.parametrize("code", ["while True: pass", "import time; time.sleep(60)"])
def test_an_endless_program_is_stopped(code, sandbox):
    assert run(code, cpu_seconds=1, sandbox=sandbox).failure == "took more than 1 s"


FORKS = """
import os, time
count = 0
try:
    while count < 40:
        if os.fork() == 0:
            os.setsid()
            os.execv("/bin/sleep", ["sleep", "{mark}"])
        count += 1
except BlockingIOError:
    pass
print(count)
"""


def test_processes_are_limited_and_none_outlives_the_program():
    mark = f"30.{os.getpid()}"
    assert 5 <= int(run(FORKS.format(mark=mark), max_processes=8).output) < 8
    assert int(run(FORKS.format(mark=mark), max_processes=64).output) == 40
    deadline = time.monotonic() + 10
    while any(each.info["cmdline"] == ["sleep", mark] for each in psutil.process_iter(["cmdline"])):
        assert time.monotonic() < deadline


def test_memory_is_limited_for_one_process_and_for_all_together():
    assert "MemoryError" in run("b'x' * 300 * 2**20", program_memory_mb=128).errors
    assert run("b'x' * 300 * 2**20", program_memory_mb=512).failure is None
    code = "import os, time; os.fork(); os.fork(); data = b'x' * 60 * 2**20; time.sleep(60)"
    assert run(code, program_memory_mb=128).failure == "used more than 128 MB of memory"


def test_output_and_files_are_limited():
    outcome = run("while True: print('x' * 999)", max_output_mb=0.5)
    assert (outcome.failure, len(outcome.output)) == ("printed more than 0.5 MB", 2**19)
    assert "too large" in run("open('a', 'wb').write(bytes(2**20))", max_output_mb=0.5).errors
    if "--size" in bubblewrap.command(1, changes_user=False):
        code = "for name in range(20): open(str(name), 'wb').write(bytes(2**18))"
        assert "No space" in run(code, max_output_mb=0.5).errors


def test_nothing_outside_can_be_read_or_written(tmp_path, monkeypatch):
    monkeypatch.setenv("OUR_SECRET", "1")
    (tmp_path / "run.json").write_text("{}")
    hidden = [str(tmp_path / "run.json"), __file__, "/etc/passwd"]
    code = f"import os; print(list(map(os.path.exists, {hidden})), 'OUR_SECRET' in os.environ)"
    assert run(code).output == "[False, False, False] False\n"
    assert run(code, sandbox=False).output == "[True, True, True] False\n"
    for folder in (tmp_path, "/", "/dev", Path(pytest.__file__).parent):
        assert run(f"open({f'{folder}/left-by-a-test'!r}, 'w')").failure
        assert not Path(folder, "left-by-a-test").exists()
    run("open('/tmp/left-by-a-test', 'w')")
    assert run("import os; print(os.path.exists('/tmp/left-by-a-test'))").output == "False\n"


def test_our_own_server_cannot_be_reached():
    with socket.create_server(("127.0.0.1", 0)) as server:
        code = f"import socket; socket.create_connection({server.getsockname()})"
        assert "ConnectionRefusedError" in run(code).errors
        assert run(code, sandbox=False).failure is None


def test_a_program_dies_with_the_run():
    mark = f"31.{os.getpid()}"
    code = f"import os; os.execv('/bin/sleep', ['sleep', '{mark}'])"
    script = (
        "from grpo_flow.grpo_stages.rewards.sandbox.programs import CodeLimits, run_program\n"
        f"run_program(CodeLimits(cpu_seconds=30), {code!r})"
    )
    with subprocess.Popen([sys.executable, "-c", script]) as parent:
        found = []
        while not found:
            assert parent.poll() is None
            time.sleep(0.05)
            children = psutil.Process(parent.pid).children(recursive=True)
            found = [each for each in children if each.name() == "sleep"]
        parent.kill()
    assert not psutil.wait_procs(found, timeout=10)[1]


@pytest.mark.parametrize("script", [None, "echo 'bwrap: No permissions to make a namespace' >&2; exit 1"])
def test_without_a_working_bubblewrap_it_refuses_unless_it_is_turned_off(tmp_path, monkeypatch, script):
    if script:
        (tmp_path / "bwrap").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(bubblewrap, "_options", bubblewrap._options.__wrapped__)
    with pytest.raises(UserError, match=r"apt install bubblewrap.*sandbox: false"):
        require_working.__wrapped__(CodeLimits())
    require_working.__wrapped__(CodeLimits(sandbox=False))
