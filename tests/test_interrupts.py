"""A Ctrl-C that lands where it would be swallowed, turned into an error, or do harm."""

import signal
import weakref

import pytest

from grpo_flow.flows.interrupts import ctrl_c, noting_ctrl_c
from grpo_flow.storage import read_status
from grpo_flow.storage.run_folder import RunFolder


@pytest.fixture(autouse=True)
def as_in_a_terminal():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler


def press():
    signal.raise_signal(signal.SIGINT)


def press_in_a_finalizer():
    weakref.finalize(set(), press)


def press_in_a_library_that_wraps_it():
    try:
        press()
    except KeyboardInterrupt:
        raise RuntimeError("release unlocked lock") from None


@pytest.mark.parametrize("landing", [press, press_in_a_finalizer, press_in_a_library_that_wraps_it])
def test_the_run_stops_as_interrupted(landing, small, cli, tmp_path, monkeypatch, recwarn):
    commit = RunFolder.commit

    def commit_and_press(self, draft, manifest):
        artifact = commit(self, draft, manifest)
        if manifest.stage == "prompts":
            landing()
        return artifact

    monkeypatch.setattr(RunFolder, "commit", commit_and_press)
    code, _, error = cli("train", "tiny", "--run", tmp_path / "run", "--direct", "--set", *small)
    assert (code, read_status(tmp_path / "run").state) == (130, "interrupted")
    assert "run the same command again" in error
    assert [each.address.stage for each in RunFolder(tmp_path / "run").artifacts()] == ["model", "prompts"]


@pytest.mark.parametrize(("presses", "finishes"), [(1, True), (2, False)])
def test_bookkeeping_finishes_unless_ctrl_c_is_pressed_again(presses, finishes):
    finished = []

    def keep_books():
        with noting_ctrl_c(), ctrl_c(held=True):
            for _ in range(presses):
                press()
            finished.append(True)

    with pytest.raises(KeyboardInterrupt):
        keep_books()
    assert bool(finished) == finishes
    with noting_ctrl_c():  # The next run knows nothing of it.
        pass


def test_a_users_own_handler_is_kept():
    heard = []
    previous = signal.signal(signal.SIGINT, lambda *_: heard.append(True))
    with noting_ctrl_c():
        press()
    signal.signal(signal.SIGINT, previous)
    assert heard
