"""Where the documents start in a record of ids that is already packed."""

from itertools import accumulate, pairwise

_LENGTHS = ("seq_lengths", "seq_lens")
_OFFSETS = ("cu_seqlens", "cu_seq_lens")
_OWNERS = ("document_ids", "segment_ids")
BOUNDARIES = ("position_ids", *_LENGTHS, *_OFFSETS, *_OWNERS)


def split(kept: list[int], total: int, columns: dict[str, list[int]]) -> list[list[int]]:
    """Group `kept`, the indices that are not padding among `total` ids, by document."""
    found = {_starts(name, values, kept, total) for name, values in columns.items()}
    if len(found) > 1:
        names = " and ".join(f'"{name}"' for name in columns)
        raise ValueError(f"{names} disagree on where documents start; keep one")
    starts = found.pop() if found else ()
    return [kept[start:end] for start, end in pairwise([0, *starts, len(kept)])]


def _starts(name: str, values: list[int], kept: list[int], total: int) -> tuple[int, ...]:
    """The places in `kept` where the second and later documents start."""
    places = range(1, len(kept))
    unfit = ValueError(
        f'"{name}" does not divide the {total} "input_ids" into documents; '
        "correct it, or give each document its own record"
    )
    if name in (*_LENGTHS, *_OFFSETS):
        offsets = values if name in _OFFSETS else [0, *accumulate(values)]
        if offsets[:1] != [0] or offsets != sorted(offsets):
            raise unfit
        if offsets[-1] not in (total, len(kept)):
            raise unfit
        indices, ends = kept if offsets[-1] == total else range(len(kept)), set(offsets)
        return tuple(
            i for i in places if not ends.isdisjoint(range(indices[i - 1] + 1, indices[i] + 1))
        )
    if len(values) != total:
        raise unfit
    real = [values[index] for index in kept]
    if name in _OWNERS:
        return tuple(i for i in places if real[i] != real[i - 1])
    starts = tuple(i for i in places if real[i] != real[i - 1] + 1)
    if any(real[i] not in (0, real[0]) for i in starts):
        raise unfit
    return starts
