"""The public names and signatures are frozen: see docs/compatibility.md."""

import dataclasses
import inspect
from functools import cached_property
from pathlib import Path

import public_api


def test_the_public_names_signatures_and_flags_are_the_frozen_ones():
    frozen = Path(__file__).with_name("public_api.txt").read_text().splitlines()
    found = list(public_api.lines())
    assert [line for line in frozen if line not in found] == [], "These may break a user's program."
    assert found == frozen, "Record what is new: python tests/public_api.py > tests/public_api.txt"


def test_every_public_name_has_a_docstring():
    def documented(value):
        if inspect.isclass(value):
            # Dataclasses and named tuples make one up from their fields.
            made_up = dataclasses.is_dataclass(value) or issubclass(value, tuple)
            return value.__doc__ and not (
                made_up and value.__doc__.startswith(f"{value.__name__}(")
            )
        is_code = inspect.isroutine(value) or isinstance(value, property | cached_property)
        if getattr(value, "__name__", "") == "forward":  # torch's own says nothing of shapes
            return "`[" in (value.__doc__ or "")
        return not is_code or inspect.getdoc(value)

    named = [pair for pair in public_api.public_objects() if not pair[0].endswith("__")]
    assert [name for name, value in named if not documented(value)] == []
