"""The address of an artifact inside a run, such as `round-001/step-0003/score` or `round-001/evaluate`."""

import math
import re
from typing import NamedTuple

from .catalog import STAGES, StoredStage
from .errors import UserError

ADDRESS = re.compile(r"round-(\d{3,})(?:/step-(\d{4,}))?/([a-z_]+)")
_PLACES = {name: place for place, name in enumerate(STAGES)}


class Address(NamedTuple):
    """The round, step and stage of an artifact. As text, it is the artifact's path in the run folder."""

    round: int
    step: int | None  # Counts from 1 in each round, whose start is 0. None for a stage at the round's end.
    stage: str

    @classmethod
    def parse(cls, text: str) -> "Address":
        """Read an address from text. Raise `UserError` if it is malformed or names no known stage."""
        match = ADDRESS.fullmatch(text.strip().strip("/"))
        if match is None:
            raise UserError(
                f"{text!r} is not an address. Write it as round-001/step-0003/update or round-001/checkpoint."
                " For a policy, round-001, best and last also work."
            )
        if match[3] not in STAGES:
            raise UserError(f"{text!r} names no stage. The stages are: {', '.join(STAGES)}.")
        return cls(int(match[1]), int(match[2]) if match[2] else None, match[3])

    @classmethod
    def is_valid(cls, text: str) -> bool:
        """Whether the text is the address of a known stage, with no spaces or slashes around it."""
        return (match := ADDRESS.fullmatch(text)) is not None and match[3] in STAGES

    @property
    def facts(self) -> StoredStage:
        """What the catalog says about the stage at this address."""
        return STAGES[self.stage]

    @property
    def is_step_checkpoint(self) -> bool:
        """Whether this is a checkpoint in the middle of a round.

        No artifact is made from such a checkpoint, so it can be added or deleted freely.
        """
        return self.facts.is_checkpoint and self.step is not None

    @property
    def position(self) -> tuple[int, float]:
        """The round and the step, as a sort key. A round's own stages come after its steps."""
        return self.round, math.inf if self.step is None else self.step

    @property
    def order(self) -> tuple[int, float, int]:
        """A key that sorts addresses in the order in which the plan runs them."""
        return *self.position, _PLACES[self.stage]

    def __str__(self) -> str:
        step = "" if self.step is None else f"step-{self.step:04d}/"
        return f"round-{self.round:03d}/{step}{self.stage}"


PINNED_MODELS, PINNED_PROMPTS = Address(0, None, "model"), Address(0, None, "prompts")
