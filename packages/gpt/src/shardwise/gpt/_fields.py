"""Building frozen dataclasses from JSON values, refusing what does not fit."""

import dataclasses
import difflib
import typing
from collections.abc import Iterable, Mapping
from types import UnionType
from typing import Any


def check_names(names: Iterable[str], known: Iterable[str], what: str) -> None:
    known = list(known)
    for name in names:
        if name not in known:
            nearest = difflib.get_close_matches(name, known, n=1, cutoff=0)[0]
            raise ValueError(f"There is no {what} {name!r}; the nearest is {nearest!r}.")


def build(cls: type[Any], values: Mapping[str, Any]) -> Any:
    check_names(values, (field.name for field in dataclasses.fields(cls)), f"{cls.__name__} field")
    return cls(**values)


def check_types(instance: Any) -> None:
    for name, hint in typing.get_type_hints(type(instance)).items():
        if not _fits(value := getattr(instance, name), hint):
            raise ValueError(f"{name}={value!r} must be {getattr(hint, '__name__', hint)}.")


def _fits(value: object, hint: Any) -> bool:
    if isinstance(hint, UnionType):
        return any(_fits(value, option) for option in typing.get_args(hint))
    return type(value) is hint or (hint is float and type(value) is int)
