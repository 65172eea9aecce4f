"""Another trainer's settings, with a record of which were carried over."""

import re
from collections.abc import Mapping
from typing import Any

from ....storage import UserError

Settings = dict[str, Any]  # By dotted key.


class Foreign:
    """The settings that a job gives, and the defaults of its trainer."""

    def __init__(self, given: Settings, defaults: Settings) -> None:
        self._given, self._defaults = given, defaults
        self._taken: set[str] = set()
        self.lost: list[str] = []  # What could not be carried over, each with its reason.

    def __getitem__(self, key: str) -> Any:
        """Return a setting's value, or its default, and count it as carried over."""
        self._taken.add(key)
        value = self._given.get(key)
        return self._defaults.get(key) if value is None else value

    def count(self, key: str) -> int | None:
        """Return a whole number, or None if it is absent or not positive, which means "off"."""
        if (value := self[key]) is not None and not re.fullmatch(r"-?\d+(?:\.0*)?", str(value)):
            raise UserError(f"{key} is {value!r}. Give it a whole number, and convert again.")
        return max(0, int(float(value or 0))) or None

    def is_null(self, key: str) -> bool:
        """Say whether the job gives a setting the value null, which may mean "no limit"."""
        return key in self._given and self._given[key] is None

    def under(self, prefix: str) -> Settings:
        """Return the settings in a section, by the rest of their keys."""
        keys = [key for key in self._given if key.startswith(f"{prefix}.")]
        return (self[prefix] or {}) | {key.removeprefix(f"{prefix}."): self[key] for key in keys}

    def lose(self, key: str, reason: str) -> None:
        """Record that a setting, or its default, could not be carried over."""
        self.lost.append(f"{key}={self[key]}: {reason}")

    def choose(self, key: str, ours: Mapping[Any, Any], otherwise: Any) -> Any:
        """Return our counterpart of a setting's value. If it has none, record that and return `otherwise`."""
        if (value := str(self[key]).lower()) not in ours:
            self.lose(key, f"it has no counterpart, so this uses {otherwise}")
        return ours.get(value, otherwise)

    def left_over(self, harmless: re.Pattern[str]) -> tuple[list[str], list[str]]:
        """Return all that was lost, and apart from it the keys that match `harmless`."""
        left = {
            key: value
            for key, value in self._given.items()
            if key not in self._taken
            and value != self._defaults.get(key)
            and (value or key in self._defaults)
        }
        lost = [
            f"{key}={value}: it has no counterpart" for key, value in left.items() if not harmless.search(key)
        ]
        return [*self.lost, *lost], [key for key in left if harmless.search(key)]
