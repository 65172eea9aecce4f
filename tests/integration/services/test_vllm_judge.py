"""A language-model judge against vLLM's own OpenAI-compatible server."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from importlib.util import find_spec

import httpx
import pytest
from runs import SMOL, tables
from served import until

from grpo_flow.flows.api import train
from grpo_flow.storage import UserError

pytestmark = [pytest.mark.slow, pytest.mark.skipif(find_spec("vllm") is None, reason="vLLM is not installed")]
KEY = "made-up-for-this-test"


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--model", SMOL, "--api-key", KEY]
    command += ["--host", "127.0.0.1", "--port", str(port), "--dtype", "float32", "--max-model-len", "1024"]
    command += ["--enforce-eager", "--distributed-executor-backend", "uni"]
    on_cpu = {
        "VLLM_CPU_KVCACHE_SPACE": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "TORCHDYNAMO_DISABLE": "1",
    }
    log = tmp_path_factory.mktemp("vllm") / "log"
    with log.open("w") as file:
        server = subprocess.Popen(
            command, env=os.environ | on_cpu, stdout=file, stderr=file, start_new_session=True
        )

    def is_up():
        assert server.poll() is None, log.read_text()[-4000:]
        with suppress(httpx.HTTPError):
            return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success

    try:
        until(is_up, 400)
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


@pytest.mark.parametrize("ranks", [False, True])
def test_a_real_server_grades_and_ranks(url, small, tmp_path, monkeypatch, ranks):
    judge = {
        "kind": "llm",
        "base_url": url,
        "model": SMOL,
        "rubric": "The sum must be right.",
        "ranks": ranks,
    }
    judge |= {"reasons": False, "options": {"max_tokens": 60}}
    settings = [
        *small,
        f"judge={json.dumps(judge)}",
        "labels.share=0.4",
        "rounds=1",
        "evaluation.max_prompts=2",
    ]
    monkeypatch.setenv("OPENAI_API_KEY", "wrong")
    with pytest.raises(UserError, match="answered 401"):
        train("tiny", tmp_path, settings, direct=True)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    status = train("tiny", tmp_path, settings, direct=True)
    labels = tables(tmp_path, "**/label/labels").label
    assert (status.state, status.warnings, len(labels) >= 12) == ("finished", [], True)
    assert labels.between(0, 1).all()
    assert status.usage.judge_input_tokens > status.usage.judge_output_tokens > status.usage.judge_calls >= 12
