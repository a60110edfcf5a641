"""The package's one exception, and how its messages list things."""

from collections.abc import Iterable


class CheckpointError(RuntimeError):
    """A checkpoint could not be saved, loaded or verified. The message names the cause."""


def listing(items: Iterable[object], limit: int = 12) -> str:
    """Join the first `limit` items, and count the rest."""
    words = [str(item) for item in items]
    rest = f" and {len(words) - limit} more" if len(words) > limit else ""
    return ", ".join(words[:limit]) + rest
