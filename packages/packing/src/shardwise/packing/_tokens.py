"""Read one document, in any of the forms that users hold it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shardwise.packing._checks import Ints, whole_numbers

IGNORE_INDEX = -100
# The last two are TRL's and transformers' names. To ignore them would train on prompts.
LOSS_MASKS = ("loss_mask", "completion_mask", "assistant_masks")
# Fields that show the boundaries in a row that is packed already, and their step within a document.
BOUNDARIES = {"position_ids": 1, "segment_ids": 0, "seq_idx": 0}

Document = ArrayLike | Mapping[str, Any]


class Tokens(NamedTuple):
    """Token ids, and whether each may be a target. `None` means that all may."""

    ids: Ints
    trained: NDArray[np.bool_] | None = None

    def cut(self, start: int, stop: int) -> "Tokens":
        trained = None if self.trained is None else self.trained[start:stop]
        return Tokens(self.ids[start:stop], trained)


def token_ids(index: int, document: Any) -> Any:
    """Return the tokens of document `index` as they are held, unchecked."""
    if not isinstance(document, Mapping):
        return document
    if document.get("input_ids") is None:
        raise ValueError(
            f"Document {index} has no input_ids among its fields {list(document)}; "
            "tokenize it first."
        )
    return document["input_ids"]


def count_tokens(index: int, document: Any) -> int:
    """Return the length of document `index` without converting its tokens."""
    ids = token_ids(index, document)
    try:
        return len(ids)
    except TypeError:
        raise ValueError(
            f"Document {index} must be a sequence of tokens or a mapping with input_ids, "
            f"got {type(ids).__name__}."
        ) from None


def read_tokens(index: int, document: Any, part: slice | None = None) -> Tokens:
    """Check and convert document `index`, or only `part` of it, at the cost of that part."""
    held = token_ids(index, document)
    ids = whole_numbers(f"The tokens of document {index}", held if part is None else held[part])
    if not isinstance(document, Mapping):
        return Tokens(ids)

    def column(name: str) -> NDArray[Any] | None:
        if (values := document.get(name)) is None:
            return None
        if hasattr(values, "__len__") and len(values) == len(held):
            values = memoryview(values) if isinstance(values, bytes) else values
            array = np.asarray(values if part is None else values[part])
            if array.ndim == 1:
                return array
        raise ValueError(
            f"The {name} of document {index} must hold one value for each of its "
            f"{len(held)} tokens, got shape {list(np.shape(values))}."
        )

    if (attended := column("attention_mask")) is not None and (attended != 1).any():
        raise ValueError(
            f"The attention_mask of document {index} is not all ones; tokenize without padding, "
            "or use PackedBatch.from_attention_mask for rows that are padded or packed already."
        )
    packed = [
        name
        for name, step in BOUNDARIES.items()
        if (values := column(name)) is not None and (np.diff(values) != step).any()
    ]
    if np.size(document.get("seq_lengths", 0)) > 1:
        packed.append("seq_lengths")
    if packed:
        raise ValueError(
            f"The {packed[0]} of document {index} show that it is several documents, which would "
            "see each other. Split it, or use PackedBatch.from_position_ids or from_segment_ids."
        )
    masks = []
    for name in LOSS_MASKS:
        if (mask := column(name)) is not None:
            if not ((mask == 0) | (mask == 1)).all():
                raise ValueError(f"The {name} of document {index} must hold only 0 and 1.")
            masks.append(mask == 1)
    if (labels := column("labels")) is not None:
        if not ((labels == ids) | (labels == IGNORE_INDEX)).all():
            raise ValueError(
                f"Each of the labels of document {index} must equal its token or be -100; "
                "pass them unshifted, as Hugging Face models take them."
            )
        masks.append(labels != IGNORE_INDEX)
    return Tokens(ids, np.logical_and.reduce(masks) if masks else None)
