"""Where an artifact lives inside a run: `round-001/step-0003/score` or `round-001/evaluate`."""

import math
import re
from typing import NamedTuple

from .catalog import STAGES, StoredStage
from .errors import UserError

ADDRESS = re.compile(r"round-(\d{3,})(?:/step-(\d{4,}))?/([a-z_]+)")
_PLACES = {name: place for place, name in enumerate(STAGES)}


class Address(NamedTuple):
    round: int
    step: int | None  # Counts from 1 in each round. None for a stage of the round itself.
    stage: str

    @classmethod
    def parse(cls, text: str) -> "Address":
        match = ADDRESS.fullmatch(text.strip().strip("/"))
        if match is None:
            raise UserError(
                f"{text!r} is not an address. Write it as round-001/step-0003/update or round-001/checkpoint."
            )
        if match[3] not in STAGES:
            raise UserError(f"{text!r} names no stage. The stages are: {', '.join(STAGES)}.")
        return cls(int(match[1]), int(match[2]) if match[2] else None, match[3])

    @classmethod
    def is_valid(cls, text: str) -> bool:
        return (match := ADDRESS.fullmatch(text)) is not None and match[3] in STAGES

    @property
    def facts(self) -> StoredStage:
        """What the catalog says about the stage at this address."""
        return STAGES[self.stage]

    @property
    def is_step_checkpoint(self) -> bool:
        """Whether it is a checkpoint in mid-round. No artifact is made from one, so it may come and go."""
        return self.facts.is_checkpoint and self.step is not None

    @property
    def position(self) -> tuple[int, float]:
        """Its round and step. A round's own stages come after its steps."""
        return self.round, math.inf if self.step is None else self.step

    @property
    def order(self) -> tuple[int, float, int]:
        """Sorts addresses as the plan runs them."""
        return *self.position, _PLACES[self.stage]

    def steps_before(self, steps_per_round: int) -> int:
        """How many steps of the whole run come before this one."""
        assert self.step is not None
        return (self.round - 1) * steps_per_round + self.step - 1

    def __str__(self) -> str:
        step = "" if self.step is None else f"step-{self.step:04d}/"
        return f"round-{self.round:03d}/{step}{self.stage}"


PINNED_MODELS, PINNED_PROMPTS = Address(0, None, "model"), Address(0, None, "prompts")
