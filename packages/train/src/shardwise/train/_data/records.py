"""What a record holds, under the names and shapes that people give it.

A bad record raises `ValueError`, and the caller adds its place.
"""

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from shardwise.train._data.boundaries import BOUNDARIES, split

# Characters of JSON, or bytes of Parquet, in one record.
MAX_RECORD = 2**24

_CHATS = ("messages", "conversations", "conversation")
_COMPLETIONS = ("completion", "response")
_MASKS = ("loss_mask", "completion_mask", "assistant_masks")
RECORD_FIELDS = {"text", "prompt", "input_ids", *_CHATS, *_COMPLETIONS}
FIELDS = {*RECORD_FIELDS, *_MASKS, *BOUNDARIES, "labels", "attention_mask", "system", "tools"}

_SPELLINGS = {"inputids": "input_ids", "system_prompt": "system"}
_IGNORED_LABEL = -100
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
_ROLES |= {"chatgpt": "assistant", "ai": "assistant"}
_ROLES |= {role: role for role in ("system", "developer", "user", "assistant", "tool")}
_TEXT_PARTS = ("text", "input_text", "output_text")


@dataclass(frozen=True)
class Text:
    """Text that is trained on from character `start`, where any prompt ends."""

    text: str
    start: int = 0


@dataclass(frozen=True)
class Chat:
    """Messages as a chat template takes them, and the indices of those to train on."""

    messages: list[dict[str, Any]]
    replies: list[int]
    tools: Any = None


@dataclass(frozen=True)
class Tokens:
    """Ready token ids, and whether each is trained on."""

    ids: list[int]
    trained: list[bool]


def canonical(key: str) -> str:
    """A key without its letter case, or the spaces around it."""
    key = key.strip().lower().replace("-", "_").replace(" ", "_")
    return _SPELLINGS.get(key, key)


def is_chat(value: Any) -> bool:
    """Whether `value` is a list of messages, rather than of records."""
    if not (isinstance(value, list) and value and isinstance(value[0], dict)):
        return False
    keys = set(map(canonical, value[0]))
    if keys & {*_CHATS, "input_ids", "prompt"}:
        return False
    if "text" in keys:
        return _has_speaker(value[0])
    return bool(keys & {"role", "from"} and keys & {"content", "value"})


def _has_speaker(value: dict[str, Any]) -> bool:
    roles = (role for key, role in value.items() if canonical(key) in ("role", "from"))
    return any(isinstance(role, str) and canonical(role) in _ROLES for role in roles)


def parse_record(value: Any) -> Sequence[Text | Chat | Tokens]:
    """The documents of a record, read as the most processed of the kinds that it fills in."""
    if isinstance(value, str):
        return [Text(_string("text", value))]
    if is_chat(value):
        return [_chat({}, [], value)]
    if not isinstance(value, dict):
        raise ValueError('a record must be an object, such as {"text": "..."}')
    fields = _fields(value)
    # Tables fill the columns of other kinds with empty values as well as with nulls.
    empty = {name for name in RECORD_FIELDS & fields.keys() if _is_empty(fields[name])}
    if filled := (RECORD_FIELDS & fields.keys()) - empty:
        # Half of a pair may be empty, unless a text stands in for the completion.
        halves = {"prompt"} if filled != {"prompt"} else set(_COMPLETIONS)
        fields = {name: fields[name] for name in fields if name not in empty - halves}
    if "input_ids" in fields:
        return _tokens(fields)
    if (messages := _first(fields, _CHATS)) is not None:
        return [_chat(fields, [], _list("messages", messages))]
    completion = _first(fields, _COMPLETIONS)
    if "prompt" in fields and completion is not None:
        return [_pair(fields, fields["prompt"], completion)]
    if "text" in fields:
        if _has_speaker(fields):
            raise ValueError(
                'the record is one message of a chat; gather each chat in {"messages": [...]}, '
                "or remove the role to train on the text alone"
            )
        return [_plain(fields, _string("text", fields["text"]))]
    if nulls := [key for key in value if canonical(key) in RECORD_FIELDS - fields.keys()]:
        raise ValueError(f"{_show(nulls)} cannot be null or empty; fill in or remove the record")
    raise ValueError(
        'the record has no "text", "prompt" and "completion", "messages" or "input_ids", '
        f"only {json.dumps(list(value)):.200}; rename the field to train on"
    )


def _fields(value: dict[str, Any]) -> dict[str, Any]:
    """The members by canonical name, without the nulls and NaNs that tables fill gaps with."""
    fields: dict[str, Any] = {}
    for key, member in value.items():
        if member is None or (isinstance(member, float) and math.isnan(member)):
            continue
        name = canonical(key)
        if name in fields and name in FIELDS | {"role", "content"} and fields[name] != member:
            raise ValueError(f'"{name}" appears in two spellings, with different values; keep one')
        fields[name] = member
    return fields


def _first(fields: dict[str, Any], names: tuple[str, ...]) -> Any:
    """The first of the named members that is filled in, or else the first that is there."""
    return min((fields[name] for name in names if name in fields), key=_is_empty, default=None)


def _is_empty(value: Any) -> bool:
    if isinstance(value, str | bytes):
        return not value.strip() or value in ("[]", b"[]")
    return value in (None, [], {})


def _show(value: Any) -> str:
    return f"{json.dumps(value, default=repr):.60}"


def _string(name: str, value: Any) -> str:
    if isinstance(value, bytes):
        value = value.decode()
    if not isinstance(value, str):
        hint = '; from pandas, save with orient="records"' if isinstance(value, dict) else ""
        raise ValueError(f'"{name}" must be a string, not {_show(value)}{hint}')
    try:
        value.encode()
    except UnicodeEncodeError:
        raise ValueError(f'"{name}" holds half of a surrogate pair; remove it') from None
    return value


def _list(name: str, value: Any) -> list[Any]:
    if isinstance(value, str):
        # Tables often hold a nested value as JSON in a string.
        with suppress(ValueError):
            value = json.loads(value)
    if not isinstance(value, list):
        raise ValueError(f'"{name}" must be a list, not {_show(value)}')
    return value


def _pair(fields: dict[str, Any], prompt: Any, completion: Any) -> Text | Chat:
    if isinstance(prompt, list) or isinstance(completion, list):
        return _chat(fields, _turns(prompt, "user"), _turns(completion, "assistant"))
    prompt = _string("prompt", prompt)
    return _plain(fields, prompt + _string("completion", completion), start=len(prompt))


def _plain(fields: dict[str, Any], text: str, start: int = 0) -> Text:
    """Text without a template, which has no place for what only a chat can hold."""
    for name in ("system", "tools"):
        member = fields.get(name)
        if not _is_empty(member) and not (isinstance(member, str) and member.strip() in text):
            raise ValueError(
                f'"{name}" has no place outside a chat; write the record as "messages", '
                f'or move "{name}" into the prompt or text'
            )
    return Text(text, start)


def _turns(value: Any, role: str) -> list[Any]:
    return value if isinstance(value, list) else [{"role": role, "content": value}]


def _chat(fields: dict[str, Any], context: list[Any], rest: list[Any]) -> Chat:
    messages = [_message(value) for value in (*context, *rest)]
    first = len(context)
    if fields.get("system") and messages:
        system = _content(fields["system"])
        if messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
            first += 1
        elif system.strip() not in messages[0]["content"]:
            raise ValueError('"system" differs from the system message of the chat; keep one')
    replies = [
        index
        for index, message in enumerate(messages)
        if index >= first and message["role"] == "assistant" and message.get("weight") != 0
    ]
    if messages and not replies:
        raise ValueError("the chat has no assistant reply to train on; add one, or remove the chat")
    return Chat(messages, replies, _list("tools", fields.get("tools") or []) or None)


def _message(value: Any) -> dict[str, Any]:
    fields = _fields(value) if isinstance(value, dict) else {}
    role, content = _first(fields, ("role", "from")), _first(fields, ("content", "value", "text"))
    if role is None or (content is None and not fields.get("tool_calls")):
        raise ValueError(f'a message needs a "role" and a "content", unlike {_show(value)}')
    name = canonical(_string("role", role))
    if name not in _ROLES:
        raise ValueError(f"the role {_show(role)} is unknown; use system, user, assistant or tool")
    if fields.get("tool_calls") == []:
        del fields["tool_calls"]
    return fields | {"role": _ROLES[name], "content": "" if content is None else _content(content)}


def _content(value: Any) -> str:
    if not isinstance(value, list):
        return _string("content", value)
    texts = []
    for part in value:
        fields = _fields(part) if isinstance(part, dict) else {"text": part}
        if fields.get("type", "text") not in _TEXT_PARTS or "text" not in fields:
            raise ValueError(f"only text can be trained on; remove the part {_show(part)}")
        texts.append(_string("text", fields["text"]))
    return "".join(texts)


def _tokens(fields: dict[str, Any]) -> list[Tokens]:
    ids = _integers("input_ids", fields["input_ids"])

    def per_token(name: str) -> list[int]:
        values = _integers(name, fields[name])
        if len(values) != len(ids):
            raise ValueError(f'"{name}" has {len(values)} values for {len(ids)} "input_ids"')
        if name != "labels" and not set(values) <= {0, 1}:
            raise ValueError(f'"{name}" must hold only 0 and 1; give each document its own record')
        return values

    masks = [per_token(name) for name in _MASKS if name in fields]
    # A single label is a class, and no business of a language model.
    if isinstance(fields.get("labels"), list | str):
        labels = per_token("labels")
        if any(label not in (id_, _IGNORED_LABEL) for id_, label in zip(ids, labels, strict=True)):
            raise ValueError('each of "labels" must be -100 or equal its id; do not shift them')
        masks.append([label != _IGNORED_LABEL for label in labels])
    real = per_token("attention_mask") if "attention_mask" in fields else [1] * len(ids)
    kept = [index for index, flag in enumerate(real) if flag]
    columns = {n: _integers(n, fields[n]) for n in BOUNDARIES if not _is_empty(fields.get(n))}
    return [
        Tokens([ids[i] for i in part], [all(mask[i] for mask in masks) for i in part])
        for part in split(kept, len(ids), columns)
    ]


def _integers(name: str, value: Any) -> list[int]:
    values = _list(name, value)
    for item in values:
        if isinstance(item, str) and item.removeprefix("-").isdecimal():
            continue
        whole = isinstance(item, int) or (isinstance(item, float) and item.is_integer())
        if not whole or (isinstance(item, bool) and name == "input_ids"):
            raise ValueError(f'"{name}" must hold whole numbers, not {_show(item)}')
    return [int(item) for item in values]
