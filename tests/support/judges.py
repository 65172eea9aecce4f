"""A judge that writes down what it is asked, and can be made to fail."""

import json

SOURCE = """
import json, os, signal
from pathlib import Path

HERE = Path(__file__).parent


def _note(name, entry):
    with (HERE / name).open("a") as file:
        file.write(json.dumps(entry) + "\\n")
    return len((HERE / name).read_text().splitlines())


def grade(text):
    return float(text.count("\\n") == 3 and text[-1:] in "02468")


def judge(prompts, completions, **_):
    attempt, orders = _note("attempts", 1), json.loads((HERE / "orders").read_text())
    if attempt % orders.get("fails_every", 10**9) == 0 or attempt >= orders.get("down_from", 10**9):
        raise ConnectionError("503 Service Unavailable")
    if attempt >= orders.get("none_from", 10**9):
        return [None] * len(completions)
    calls = _note("answers", list(zip(prompts, completions)))
    if calls in orders.get("kills_at", ()):
        os.kill(os.getppid(), signal.SIGKILL)
    return list(map(grade, completions))
"""


class CountingJudge:
    def __init__(self, folder, **orders):
        self.folder = folder
        folder.mkdir(exist_ok=True)
        (folder / "counting.py").write_text(SOURCE)
        (folder / "answers").write_text("")
        self.path = f"{folder}/counting.py:judge"
        self.order(**orders)

    def order(self, **orders):
        (self.folder / "orders").write_text(json.dumps(orders))

    @property
    def calls(self):
        """The (prompt, text) pairs of each call that it answered."""
        return [
            list(map(tuple, json.loads(line))) for line in (self.folder / "answers").read_text().splitlines()
        ]

    @property
    def asked(self):
        return [question for call in self.calls for question in call]


def grade(text):
    return float(text.count("\n") == 3 and text[-1:] in "02468")
