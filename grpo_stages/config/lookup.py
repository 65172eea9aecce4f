"""Finding what a setting declares about itself, by its dotted key, such as `rewards.0.weight`."""

from collections.abc import Iterable, Iterator
from typing import Any, get_args, get_origin

from pydantic.fields import FieldInfo

from .fields import Section, T
from .root import Config


def _parts(annotation: Any) -> Iterator[Any]:
    yield annotation
    for argument in get_args(annotation):
        yield from _parts(argument)


def sections_of(field: FieldInfo) -> list[type[Section]]:
    """Return the sections that a setting, or an entry of it, may hold."""
    return [part for part in _parts(field.annotation) if isinstance(part, type) and issubclass(part, Section)]


def _fields_along(key: str) -> Iterator[list[FieldInfo]]:
    """Yield the fields that each part of the key may mean.

    A part that names an entry of a list or mapping yields the fields of that list or mapping.
    """
    fields, is_entry = [FieldInfo.from_annotation(Config)], False
    for part in key.split("."):
        if not (is_entry or part.isdigit()):
            sections = (section for field in fields for section in sections_of(field))
            fields = [section.model_fields[part] for section in sections if part in section.model_fields]
        is_entry = not is_entry and any(get_origin(field.annotation) in (dict, tuple) for field in fields)
        yield fields


def fields_at(key: str) -> list[FieldInfo]:
    """Return the fields that a key may mean. There is one for each kind of reward that has such a setting."""
    return list(_fields_along(key))[-1]


def marks(fields: Iterable[FieldInfo], kind: type[T]) -> list[T]:
    """Return the marks of this kind that the fields have."""
    parts = (part for field in fields for part in (*field.metadata, *_parts(field.annotation)))
    return [part for part in parts if isinstance(part, kind)]


def marks_along(key: str, kind: type[T]) -> list[T]:
    """Return the marks of this kind that a setting has, or that a section around it has."""
    return [mark for fields in _fields_along(key) for mark in marks(fields, kind)]
