"""A reward that waits, as one behind a network would."""

import time


def waiting(completions: list[str], seconds: float, **_: object) -> list[float]:
    time.sleep(seconds)
    return [0.0] * len(completions)
