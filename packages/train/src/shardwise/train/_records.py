"""A user's files, read as the texts of their documents."""

import json
from collections.abc import Iterator
from pathlib import Path

from shardwise.train._errors import RunError, blame

_JSON_LINES = {".jsonl", ".ndjson", ".json"}


def read_texts(path: Path) -> Iterator[str]:
    """Yield the `text` of each record of a JSON Lines file, or any other file as one document."""
    if path.suffix.lower() in _JSON_LINES:
        yield from (_text_of(line, place) for place, line in _lines(path) if line.strip())
    else:
        yield "".join(line for _, line in _lines(path))


def _lines(path: Path) -> Iterator[tuple[str, str]]:
    """Yield each line after its place, "file:number"."""
    # Escaping bad bytes, rather than raising, lets the error name their line.
    with (
        blame(f"cannot read {path}", OSError),
        path.open(encoding="utf-8-sig", errors="surrogateescape") as file,
    ):
        for number, line in enumerate(file, start=1):
            place = f"{path}:{number}"
            if "\0" in line or not _is_unicode(line):
                raise RunError(f"{place}: not UTF-8 text")
            yield place, line


def _text_of(line: str, place: str) -> str:
    try:
        record = json.loads(line.rstrip())
    except json.JSONDecodeError as error:
        raise RunError(f"{place}: not a JSON record: {error.msg}: column {error.colno}") from error
    if not isinstance(record, dict):
        raise RunError(f'{place}: a record must be an object, such as {{"text": "..."}}')
    if "text" not in record:
        raise RunError(f'{place}: the record has no "text", only {json.dumps(list(record))}')
    text = record["text"]
    if not isinstance(text, str):
        raise RunError(f'{place}: "text" must be a string, not {json.dumps(text):.40}')
    if not _is_unicode(text):
        raise RunError(f'{place}: "text" holds half of a surrogate pair')
    return text


def _is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
