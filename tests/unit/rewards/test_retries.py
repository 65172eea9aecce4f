"""How calls of a user's function are repeated, split and limited."""

import json

import pytest
from reward_calls import call, output

from grpo_flow.grpo_stages.rewards import retries
from grpo_flow.storage import UserError

BATCH = [output(f"{group}.{member}") for group in range(4) for member in range(3)]
NOTING = """
import asyncio, json, pathlib, time
LOG = pathlib.Path(__file__).with_name("log")
def note(entry):
    with LOG.open("a") as file:
        file.write(json.dumps(entry) + "\\n")
    return len(LOG.read_text().splitlines())
def ranks(completions):
    return [sum(other[0] == own[0] and other < own for other in completions) for own in completions]
"""


@pytest.fixture
def pauses(monkeypatch):
    taken = []
    monkeypatch.setattr(retries, "sleep", lambda seconds: seconds >= 0.5 and taken.append(seconds))
    return taken


def noted(tmp_path):
    return list(map(json.loads, (tmp_path / "log").read_text().splitlines()))


def failing(condition):
    body = f" n = note(completions)\n if {condition}: raise OSError(503)\n return ranks(completions)"
    return f"{NOTING}def f(completions):\n{body}"


@pytest.mark.parametrize("on_error", ["stop", "skip"])
def test_one_failure_costs_one_more_call_of_the_whole_batch(tmp_path, pauses, on_error):
    assert call(tmp_path, failing("n == 1"), BATCH, on_error=on_error) == [0, 1, 2] * 4
    assert (list(map(len, noted(tmp_path))), pauses) == ([12, 12], [0.5])


@pytest.mark.parametrize("on_error", ["stop", "skip"])
def test_a_bad_minute_is_waited_out_and_ranks_come_from_whole_groups(tmp_path, pauses, on_error):
    assert call(tmp_path, failing("n <= 20"), BATCH, on_error=on_error) == [0, 1, 2] * 4
    assert pauses[:3] == [0.5, 1, 2]


def test_it_gives_up_after_retry_seconds(tmp_path, pauses):
    with pytest.raises(UserError, match="raised OSError: 503"):
        call(tmp_path, failing("True"), BATCH, retry_seconds=10)
    assert pauses == [0.5, 1, 2, 4, 2.5]


def test_one_bad_rollout_leaves_the_others_ranked(tmp_path, pauses):
    source = failing("'1.0' in completions")
    assert call(tmp_path, source, BATCH, on_error="skip") == [0, 1, 2, None, 0, 1, 0, 1, 2, 0, 1, 2]
    assert call(tmp_path, source, BATCH, on_error="skip", ranks=True) == [
        0,
        1,
        2,
        *[None] * 3,
        0,
        1,
        2,
        0,
        1,
        2,
    ]
    assert sum(pauses) < 10


def test_a_function_of_one_rollout_repeats_only_the_call_that_failed(tmp_path, pauses):
    source = f"{NOTING}def f(solution_str):\n"
    source += " if note(solution_str) == 5: raise OSError(503)\n return float(solution_str)"
    assert call(tmp_path, source, BATCH) == [float(each.text) for each in BATCH]
    assert noted(tmp_path) == [*(each.text for each in BATCH), BATCH[4].text]


@pytest.mark.parametrize("signature", ["def f(completions)", "def f(solution_str)"])
def test_a_hang_costs_a_few_time_outs_and_not_one_for_each_rollout(tmp_path, signature):
    source = f"{NOTING}{signature}:\n note(1)\n time.sleep(99)"
    assert call(tmp_path, source, BATCH, on_error="skip", timeout_seconds=0.2) == [None] * 12
    assert len(noted(tmp_path)) == 3


def test_a_slow_batch_is_sent_twice_only_once(tmp_path):
    source = f"{NOTING}def f(completions):\n note(completions)\n"
    source += " time.sleep(99 * (len(completions) > 3))\n return ranks(completions)"
    assert call(tmp_path, source, BATCH, times=3, timeout_seconds=1) == [0, 1, 2] * 4
    assert list(map(len, noted(tmp_path))) == [12, *[3] * 12]


def test_concurrency_is_capped_and_one_async_hang_spares_the_rest(tmp_path):
    source = f"""{NOTING}
under_way = 0
async def f(solution_str):
    global under_way
    under_way += 1
    note(under_way)
    await asyncio.sleep(99 if solution_str == "0.1" else 0.01)
    under_way -= 1
    return 1
"""
    assert call(tmp_path, source, BATCH, max_concurrency=4, on_error="skip", timeout_seconds=1) == [
        1,
        None,
        *[1] * 10,
    ]
    assert max(noted(tmp_path)) == 4
    (tmp_path / "log").unlink()
    assert call(tmp_path, failing("False"), BATCH, max_concurrency=7) == [0, 1, 2] * 4
    assert list(map(len, noted(tmp_path))) == [6, 6]


def test_memory_is_checked_after_a_quick_call(tmp_path):
    source = "kept = []\ndef f(completions):\n kept.append(b'x' * 2**22)\n return [1]"
    with pytest.raises(UserError, match="used more than 128 MB"):
        call(tmp_path, source, BATCH[:1], times=40, memory_mb=128)
