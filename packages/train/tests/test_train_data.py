"""Files, records and chats, as people save them."""

import gzip
import json
import lzma
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from shardwise.train import RunError
from shardwise.train._data import ByteTokenizer, files, json_stream, read_values, tokenize
from shardwise.train._data.tokenizers import HubTokenizer

TEXTS = ["naïve\n\nlayouts", "two 🙂"]
RECORDS = [{"text": text} for text in TEXTS]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
TURNS = [("user", "Hi"), ("assistant", "<think>a</think>Hi"), ("user", "2?"), ("assistant", "4 é")]
CHAT = [{"role": role, "content": content} for role, content in TURNS]
CHATML = "{%% for m in messages %%}<|im_start|>{{ m.role }}\n{{ %s }}<|im_end|>\n{%% endfor %%}"


def documents(values, tokenizer=None):
    found = tokenize(values, tokenizer or ByteTokenizer(), 257, Counter())
    return [(d["input_ids"].tolist(), d["input_ids"][d["loss_mask"]].tolist()) for d in found]


def read(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return documents(read_values(path))


def whole(texts):
    return [([*text.encode(), 256],) * 2 for text in texts]


@pytest.fixture(scope="module")
def smol():
    return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.mark.parametrize("name", ["a.jsonl", "misnamed.txt"])
@pytest.mark.parametrize(
    "content",
    [
        LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        *(LINES.encode(f"utf-{form}") for form in ["16", "16-le", "16-be", "32", "32-le", "32-be"]),
        gzip.compress(LINES.encode("utf-16"), mtime=0),
        lzma.compress(LINES.encode()),
        LINES.replace("\n", "\n\ufeff"),
        LINES.replace("\n", ""),
        LINES.replace("}\n", ", }\n// a comment\n") + "```",
        LINES.replace('"text"', '"id": 1, "messages": null, " Text"'),
        json.dumps(RECORDS, indent=2),
        json.dumps({"version": 1, "data": RECORDS, "more": {}}, indent=2),
    ],
    ids=lambda content: "form",
)
def test_other_forms_give_the_clean_files_documents(tmp_path, name, content):
    assert read(tmp_path / name, content) == whole(TEXTS)


@given(st.lists(st.text()), st.integers(1, 40), st.sampled_from([None, 1]))
def test_json_reads_the_same_in_chunks_of_any_size(texts, size, indent):
    records = [{"n": -1.5e-7, "text": text} for text in texts]
    text = json.dumps(records, indent=indent) + "".join(map(json.dumps, records))
    chunks = (text[start : start + size] for start in range(0, len(text), size))
    assert [value for _, value in json_stream.read_json(chunks, Path("a"))] == records * 2


def test_the_limit_is_on_a_record_and_not_on_a_file(tmp_path, monkeypatch):
    monkeypatch.setattr(json_stream, "MAX_RECORD", 60)
    for value in (RECORDS * 9, {"data": RECORDS * 9}):
        assert read(tmp_path / "a.json", json.dumps(value)) == whole(TEXTS * 9)
    with pytest.raises(RunError, match="a.json:3: the record is over 60"):
        read(tmp_path / "a.json", LINES + json.dumps({"text": "x" * 60}))
    monkeypatch.setattr(files, "MAX_TEXT", 10)
    parts = ["abcde\n\n", "f\nghijk ", "lmnopqrstu", "v"]
    assert read(tmp_path / "a.txt", "".join(parts)) == whole(parts)


def test_parquet_mixes_kinds_through_nulls_and_names_a_bad_row(tmp_path, monkeypatch):
    path = tmp_path / "misnamed.jsonl"
    table = {"Text": ["a", None], "prompt": [None, "é"], "completion": [None, "c"]}
    pq.write_table(pa.table(table), path)
    assert documents(read_values(path)) == [*whole("a"), ([195, 169, 99, 256], [99, 256])]
    pq.write_table(pa.table({"text": ["a", None]}), path)
    with pytest.raises(RunError, match="row 2: .* cannot be null"):
        documents(read_values(path))
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(RunError, match="pip install pyarrow"):
        documents(read_values(path))


def test_ready_ids_lose_their_padding_and_keep_their_labels():
    record = {"input_ids": [0, 5, 6], "attention_mask": [0, 1, 1], "labels": [-100, -100, 6]}
    assert documents([("a", record)]) == [([5, 6], [6])]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text": "cut', "not a JSON record"),
        (b"7", "a record must be an object"),
        (b'{"body": "x"}', 'only ["body"]'),
        (b'{"text": null}', "cannot be null"),
        (b'{"text": "a", "text": "b"}', "appears twice"),
        (b'{"text": "\\ud83d"}', "half of a surrogate pair"),
        (b'{"text": "caf\xe9"}', "iconv -f cp1252"),
        (b"\0\0", "not UTF-8 text"),
        (b'[{"text": "a"},', "cut short"),
        (b'{"input_ids": [1, 257]}', "token id 257 is outside"),
        (b'{"input_ids": [1, 2], "labels": [2, 3]}', "do not shift"),
        (json.dumps(CHAT[:1]).encode(), "no assistant reply"),
        (json.dumps(CHAT).encode(), "no chat template"),
    ],
)
def test_a_broken_record_is_named_by_file_and_line(tmp_path, line, cause):
    with pytest.raises(RunError, match=f"a.jsonl:3: .*{re.escape(cause)}"):
        read(tmp_path / "a.jsonl", b'{"text": "fine"}\n\n' + line + b"\n")


def test_every_form_of_a_chat_is_its_rendering_with_only_the_replies_trained(smol):
    share = [{"from": {"user": "human"}.get(role, "gpt"), "value": text} for role, text in TURNS]
    parts = [{"Role": role, "content": [{"type": "text", "text": text}]} for role, text in TURNS]
    forms = [{"messages": CHAT}, {"conversations": share}, {"messages": json.dumps(parts)}]
    forms.append({"prompt": CHAT[:3], "completion": CHAT[3:]})
    found = documents([("a", form) for form in forms], HubTokenizer(smol))
    assert all(ids == smol.apply_chat_template(CHAT)["input_ids"] for ids, _ in found)
    both = "<think>a</think>Hi<|im_end|>4 é<|im_end|>"
    assert [smol.decode(trained) for _, trained in found] == [both] * 3 + ["4 é<|im_end|>"]


def test_a_template_may_rewrite_earlier_turns_but_not_drop_them(smol, monkeypatch):
    monkeypatch.setattr(smol, "chat_template", CHATML % "m.content.split('</think>')[-1]")
    [(ids, trained)] = documents([("a", CHAT)], HubTokenizer(smol))
    assert ids == smol.apply_chat_template(CHAT)["input_ids"]
    assert smol.decode(trained) == "Hi<|im_end|>4 é<|im_end|>"
    monkeypatch.setattr(smol, "chat_template", CHATML % "m.content if loop.last else ''")
    with pytest.raises(RunError, match="a: cannot locate message 2"):
        documents([("a", CHAT)], HubTokenizer(smol))


def test_reading_does_not_import_torch():
    code = "import sys, shardwise.train._data; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
