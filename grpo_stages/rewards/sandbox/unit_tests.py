"""Grading a rollout's code by its row's tests."""

import json
import os
import re
import socket
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from typing import Any

from ...config import UnitTests
from ...core.cancelling import raise_if_cancelled
from ...data.suites import Suite, read_suite
from ..caller import Call, Reply
from ..math.thinking import tagged_answers, visible_part
from ..outputs import RewardInput, RewardValue
from .programs import require_working, run_program, started

# A fenced block with its indentation and its language. The token limit may have cut off its end.
_BLOCK = re.compile(r"^([ \t]*)```[ \t]*(\w*)[^\n`]*\n(.*?)(```[ \t]*$|\Z)", re.DOTALL | re.MULTILINE)
_DEFINES = re.compile(r"^(?:async def|def|class) (\w+)", re.MULTILINE)
LOOK_SECONDS = 0.1  # The time between two checks of whether the stage was cancelled.
_FUTURE = re.compile(r"^from __future__ import .*\n", re.MULTILINE)
Failures = list[str | None]  # For each test, why it failed.


def code_of(text: str, opens_think: bool = False, *, tests: str = "") -> str:
    """Return the last block of Python after any thinking, or the whole text if it has none.

    Given the source of `tests`, a block that only uses or tests the code is passed over.
    """
    text = visible_part(text, opens_think)
    text = next(reversed(tagged_answers(text)), text)
    text = re.sub(r"(?<=\S)[ \t]*```(?=py)", "\n```", text)
    found = [
        (language.lower(), re.sub(f"(?m)^{indent}", "", code))
        for indent, language, code, fence in _BLOCK.findall(text)
        if code.strip() and (language or fence)  # A lone, bare fence closes a block that the prompt opened.
    ]
    blocks = [code for language, code in found if language.startswith("py")]
    blocks = blocks or [code for language, code in found if not language]
    tested = set(re.findall(r"\w+", tests)) - set(_DEFINES.findall(tests))
    blocks = [code for code in blocks if tested.intersection(_DEFINES.findall(code))] or blocks
    return blocks[-1] if blocks else text.partition("\n```")[0]


def _lines(text: str) -> list[str]:
    return [line.rstrip() for line in text.rstrip().splitlines()]


def _by_output(settings: UnitTests, suite: Suite, code: str) -> Failures:
    failures: Failures = []
    for given, expected in suite.pairs:
        outcome = run_program(settings, code, given)
        is_right = _lines(outcome.output) == _lines(expected)
        failures.append(outcome.failure or (None if is_right else "the output differs"))
        if failures[-1] and not settings.partial_credit:
            break
    return failures


def _by_calls(settings: UnitTests, suite: Suite, code: str) -> Failures:
    """Run the tests and the code in two sandboxes, so that the code cannot reach the tests or the verdict."""
    ours, theirs = socket.socketpair()
    future = "".join(_FUTURE.findall(code))  # These imports must come first.
    solution = {"code": future + suite.starter + _FUTURE.sub("", code), "channel": theirs.fileno()}
    tests: dict[str, Any] = {"helpers": suite.starter, "setup": suite.setup, "cases": suite.cases}
    tests |= {"entry_point": suite.entry_point, "channel": ours.fileno()}
    with (
        ours,
        theirs,
        started(settings, "solution", solution, descriptors=[theirs.fileno()]) as solving,
        started(settings, "tests", tests, descriptors=[ours.fileno()]) as testing,
    ):
        ours.close()
        theirs.close()
        outcome = testing.wait(solving)
        if outcome.failure is None and outcome.output:
            return json.loads(outcome.output)
        if outcome.errors.rstrip().endswith("Lost"):
            return [solving.wait(seconds=1).failure or "ended before the tests did"]
        return [outcome.failure or "ended the tests early"]


def grade(settings: UnitTests, output: RewardInput) -> Reply:
    """Test one rollout. The reason names the first test that failed. A row without tests gives None."""
    suite = read_suite(output.columns, settings.column)
    if suite is None:
        return Reply([RewardValue(None)])
    code = code_of(output.reply, output.opens_think, tests="\n".join([suite.setup, *suite.cases]))
    failures = (_by_output if suite.pairs else _by_calls)(settings, suite, code)
    share = failures.count(None) / len(suite.pairs or suite.cases)
    reason = next((f"Test {number}: {text}" for number, text in enumerate(failures, 1) if text), None)
    return Reply([RewardValue(share if settings.partial_credit else float(share == 1))], reason)


def grade_all(
    settings: UnitTests, outputs: Sequence[RewardInput], keep: Callable[[Call, Reply], None]
) -> list[RewardValue]:
    """Test the rollouts in parallel, and pass each reply to `keep` as it arrives."""
    if outputs:
        require_working(settings)
    pool = ThreadPoolExecutor(settings.max_concurrency or len(os.sched_getaffinity(0)))
    values: dict[str, RewardValue] = {}
    try:
        futures = {pool.submit(grade, settings, output): output for output in outputs}
        while futures:
            for future in wait(futures, LOOK_SECONDS, FIRST_COMPLETED).done:
                reply, output = future.result(), futures.pop(future)
                keep([output], reply)
                assert isinstance(reply.values, list)
                values[output.rollout_id] = reply.values[0]
            raise_if_cancelled()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    return [values[output.rollout_id] for output in outputs]
