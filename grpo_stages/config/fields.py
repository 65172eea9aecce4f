"""The base class of the config's sections, and the marks that a setting's type can carry.

A setting's description is the string below its field. `grpo-flow schema` and the docs' tables show it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, model_validator

T = TypeVar("T")


class Section(BaseModel):
    """A group of settings. It cannot be changed, and it refuses keys that it does not know."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    @classmethod
    def pick(cls, *sections: "Section | None", **given: Any) -> Self:
        """Make this section from the given values, and from other sections' settings of the same names."""
        found = {name: value for each in sections for name, value in each or () if name in cls.model_fields}
        return cls(**found | given)

    def to(self, kind: type[T]) -> T:
        """Copy these settings into a plain dataclass, whose fields have the same names."""
        return TypeAdapter(kind).validate_python(self.model_dump())


class Shorthand(Section):
    """A section that may be written as one string."""

    @classmethod
    def expand(cls, text: str) -> dict[str, str]:
        """Return the keys that the string stands for. By default it is the first setting."""
        return {next(iter(cls.model_fields)): text}

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, value: Any) -> Any:
        return cls.expand(value) if isinstance(value, str) else value


class FreeOnResume:
    """Marks a setting that may change when a run resumes."""


@dataclass(frozen=True)
class SettledAt:
    """Marks a setting that acts once, at this address. Only a fork from there can change it."""

    address: str


@dataclass(frozen=True)
class NotSteered:
    """Marks another setting that `advance` cannot change. `cure` says what to do instead."""

    cure: str


class AtRoundStart:
    """Marks a setting that a fork can change only at the start of a round."""


@dataclass(frozen=True)
class Location:
    """Marks a setting that may be a path. `resolve` makes it absolute, given the config's folder."""

    resolve: Callable[[str, Path], str]


def added(default: T) -> T:
    """Declare a setting that is newer than a release, and that stages record.

    It is not stored while it has its default, so it changes no fingerprint of a run that does not use it.
    """
    return Field(default=default, exclude_if=lambda value: value == default)


MayChange = Annotated[T, FreeOnResume()]
Count = Annotated[int, Field(ge=1)]
CountOrZero = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
Name = Annotated[str, Field(min_length=1)]
