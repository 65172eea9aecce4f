import itertools
import shutil

import pytest
from s3 import s3_server

from grpo_flow.flows.api import train


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    if not shutil.which("weed"):
        pytest.importorskip("moto.server")
    with s3_server(tmp_path_factory.mktemp("s3")) as running:
        yield running


@pytest.fixture
def new_machine(tmp_path, monkeypatch):
    """Call it to get an empty cache. It returns that folder."""
    numbers = itertools.count()

    def switch():
        monkeypatch.setenv("GRPO_FLOW_CACHE", str(cache := tmp_path / f"cache-{next(numbers)}"))
        return cache

    return switch


@pytest.fixture
def s3(server, new_machine, monkeypatch):
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    new_machine()
    server.relay.is_down = False
    return server


@pytest.fixture(scope="session")
def unbroken(small, tmp_path_factory):
    train("tiny", run := tmp_path_factory.mktemp("unbroken") / "run", small, direct=True)
    return run
