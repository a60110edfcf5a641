"""Checks of what callers pass in: sizes, lengths and token ids."""

from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike, NDArray

Ints = NDArray[np.int64]


def whole_number(name: str, value: object, minimum: int = 1) -> int:
    """Return `value` as a plain int, or raise if it is no integer of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, got {value!r}.")
    return int(value)


def whole_numbers(name: str, values: ArrayLike) -> Ints:
    """Return `values` as a flat int64 array, or raise if any is negative or no integer."""
    array = np.frombuffer(values, np.uint8) if isinstance(values, bytes) else np.asarray(values)
    # NumPy reads an empty list as floats.
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise ValueError(
            f"{name} must be a flat sequence of integers, got {type(values).__name__} "
            f"of shape {list(array.shape)} and dtype {array.dtype}."
        )
    numbers = array.astype(np.int64, copy=False)
    if numbers.min(initial=0) < 0:
        index = numbers.argmin()
        raise ValueError(f"{name} must not be negative, got {numbers[index]} at index {index}.")
    return numbers
