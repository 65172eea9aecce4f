import pytest
from served import Served, is_gone, until


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    server = Served(tmp_path_factory.mktemp("served"))
    server.start()
    yield server
    children = server.stop()
    until(lambda: all(map(is_gone, children)), 30)
