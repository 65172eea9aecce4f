"""At which of a run's steps the reward-hacking check could have found something."""

from collections import deque
from typing import NamedTuple

from ...storage import Artifact, RunFolder
from ..algorithms.hacking_signs import MIN_LABELLED_GROUPS, MIN_STEPS
from .hacking import graders_of, read_step


class Coverage(NamedTuple):
    """Counts of steps."""

    learned: int = 0  # The policy sampled them, and they had a learned reward.
    off: int = 0  # Those of them at which the check was turned off.
    checked: int = 0  # Those at which it was on, and had enough verdicts.


def _was_off(folder: RunFolder, scores: Artifact) -> bool:
    """The setting may change on a resume. Its first change after the step tells what it was then."""
    record, key = folder.owner_of(scores.address).record(), "reward_hacking.action"
    later = (each.details for each in record.events if each.at > scores.manifest.finished_at)
    changes = (details.get("changes", details) for details in later)
    now = record.phase_of(scores.address.round).config["reward_hacking"]["action"]
    return next((each[key][0] for each in changes if key in each), now) == "ignore"


def coverage(folder: RunFolder, steps: list[Artifact], window_steps: int) -> Coverage:
    """Count what the check covered. `steps` are the `score` artifacts of the policy's own rollouts."""
    learned = off = checked = 0
    window = deque[tuple[object, int]](maxlen=window_steps)
    for scores in steps:
        is_learned = scores.summary["learned_reward"] is not None
        window.append((graders_of(scores), len(read_step(folder, scores).true) if is_learned else 0))
        labelled = [groups for graders, groups in window if graders == graders_of(scores)]
        if is_learned:
            learned, is_off = learned + 1, _was_off(folder, scores)
            off += is_off
            checked += not is_off and len(labelled) >= MIN_STEPS and sum(labelled) >= MIN_LABELLED_GROUPS
    return Coverage(learned, off, checked)
