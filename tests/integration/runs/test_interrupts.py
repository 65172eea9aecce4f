"""An interrupt that lands where it would be swallowed, turned into an error, or do harm."""

import signal
import time
import weakref

import pytest
from prefect.exceptions import TerminationSignal
from prefect.utilities.engine import capture_sigterm

from grpo_flow.flows.api import train
from grpo_flow.flows.interrupts import interrupts, noting_interrupts
from grpo_flow.storage import read_status
from grpo_flow.storage.run_folder import RunFolder

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")


@pytest.fixture(autouse=True)
def as_in_a_terminal():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler


def press():
    signal.raise_signal(signal.SIGINT)


def terminate():
    signal.raise_signal(signal.SIGTERM)


def in_our_code(interrupt):
    interrupt()


def in_a_finalizer(interrupt):
    weakref.finalize(set(), interrupt)


def in_a_library_that_wraps_it(interrupt):
    try:
        interrupt()
    except (KeyboardInterrupt, TerminationSignal):
        raise RuntimeError("release unlocked lock") from None


@pytest.fixture(params=[in_our_code, in_a_finalizer, in_a_library_that_wraps_it])
def after_prompts(request, monkeypatch):
    commit = RunFolder.commit

    def arrange(interrupt):
        def commit_and_interrupt(self, draft, manifest):
            artifact = commit(self, draft, manifest)
            if manifest.stage == "prompts":
                request.param(interrupt)
            return artifact

        monkeypatch.setattr(RunFolder, "commit", commit_and_interrupt)

    return arrange


def assert_stopped_after_prompts(run):
    assert read_status(run).state == "interrupted"
    assert [each.address.stage for each in RunFolder(run).artifacts()] == ["model", "prompts"]


@pytest.mark.parametrize("interrupt", [press, terminate])
def test_the_command_stops_as_interrupted(interrupt, after_prompts, small, cli, tmp_path):
    after_prompts(interrupt)
    code, _, error = cli("train", "tiny", "--run", tmp_path / "run", "--direct", "--set", *small)
    assert code == 130
    assert "run the same command again" in error
    assert_stopped_after_prompts(tmp_path / "run")


def test_a_cancel_stays_a_cancel(after_prompts, small, tmp_path):
    after_prompts(terminate)
    with capture_sigterm(), pytest.raises(TerminationSignal):
        train("tiny", tmp_path / "run", small, direct=True)
    assert_stopped_after_prompts(tmp_path / "run")


@pytest.mark.parametrize(("presses", "finishes"), [(1, True), (2, False)])
def test_bookkeeping_finishes_unless_ctrl_c_is_pressed_again(presses, finishes):
    finished = []

    def keep_books():
        with noting_interrupts(), interrupts(held=True):
            for _ in range(presses):
                press()
            finished.append(True)

    with pytest.raises(KeyboardInterrupt):
        keep_books()
    assert bool(finished) == finishes
    with noting_interrupts():  # The next run knows nothing of it.
        pass


def test_a_users_own_handler_is_kept():
    heard = []
    previous = signal.signal(signal.SIGINT, lambda *_: heard.append(True))
    with noting_interrupts():
        press()
    signal.signal(signal.SIGINT, previous)
    assert heard


def test_serve_repeats_an_interrupt_that_a_library_swallowed():
    from grpo_flow.flows.interrupts import repeating_lost_interrupts

    class Swallowing:
        def __del__(self):
            raise KeyboardInterrupt

    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt), repeating_lost_interrupts():
            Swallowing()
            time.sleep(20)
    finally:
        signal.signal(signal.SIGTERM, previous)
