"""Tokenizing in parallel, past bad records, and without losing or misusing finished work."""

import json
import os
import random
import shutil
import time
import tracemalloc
from pathlib import Path

import pytest
from filelock import FileLock

from shardwise.data import ByteTokenizer, Corpus, DataError, open_store, store_tokenizer
from shardwise.data._corpus import chunks, parts, progress

RANDOM = random.Random(0)
TEXTS = [f"{i} " + "".join(RANDOM.choices("abc é", k=RANDOM.randrange(90))) for i in range(400)]
RECORDS = [{"prompt": "p", "completion": x} if len(x) % 9 == 0 else {"text": x} for x in TEXTS]
BAD = {"text": 7}


class Counting(ByteTokenizer):
    """Notes each text in a file, so that workers are counted too."""

    def encode_many(self, texts):
        with Path("tokenized").open("a") as file:
            file.write("." * len(texts))
        return super().encode_many(texts)


class Shifted(Counting):
    fingerprint = "shifted"

    def encode_many(self, texts):
        return [[token // 2 for token in ids] for ids in super().encode_many(texts)]


def tokenized():
    """The share of the records that were tokenized since the last call."""
    count = len(Path("tokenized").read_text())
    Path("tokenized").write_text("")
    return count / sum("text" in record for record in RECORDS)


def corpus(records=RECORDS, tokenizer=None, **options):
    lines = (x if isinstance(x, str) else json.dumps(x) for x in records)
    Path("a.jsonl").write_text("\n".join(lines) + "\n")
    return Corpus(["a.jsonl"], tokenizer or Counting(), 257, **options)


def content(folder):
    found = (path for path in Path(folder).rglob("*") if path.name != "files.json")
    return {str(x.relative_to(folder)): x.is_file() and x.read_bytes() for x in found}


def fresh(records=RECORDS, tokenizer=None, **options):
    shutil.rmtree("fresh", ignore_errors=True)
    corpus(records, tokenizer, **options).share("fresh")
    return content("fresh")


def stop_at(index, workers=1):
    with pytest.raises(DataError, match=f"a.jsonl:{index + 1}: .*--on-error skip"):
        corpus([*RECORDS[:index], BAD, *RECORDS[index:], BAD]).share("store", workers=workers)
    tokenized()


@pytest.fixture(autouse=True)
def _small_chunks_in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(chunks, "_FIRST_BYTES", 2**8)
    monkeypatch.setattr(chunks, "_DOUBLING", 40)
    monkeypatch.setattr(parts, "_BATCH_BYTES", 300)


def test_any_number_of_workers_gives_the_same_bytes_and_the_records_in_order():
    records = [*RECORDS[:5], BAD, *RECORDS[5:300], '{"text": "a", "text": "b"}', *RECORDS[300:]]
    expected = fresh(records, on_error="skip")
    skipped = corpus(records, on_error="skip").share("store", workers=3)
    assert content("store") == expected
    store, kinds = open_store("store")
    joined = ["".join(record.values()).encode() for record in RECORDS]
    assert [document["input_ids"].tolist() for document in store] == [[*x, 256] for x in joined]
    assert [x["loss_mask"].all() for x in store] == ["text" in record for record in RECORDS]
    listed = [json.loads(line) for line in Path("store/skipped.jsonl").read_text().splitlines()]
    assert [entry["place"] for entry in listed] == ["a.jsonl:6", "a.jsonl:302"]
    assert skipped == (2, listed[0]["error"]) == corpus(records, on_error="skip").share("store")
    assert kinds.endswith("; 2 bad, skipped")


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("way", ["repair", "remove", "skip"])
def test_a_bad_record_stops_and_the_work_before_it_is_kept(way, workers):
    stop_at(360, workers)
    middle = {"repair": [{"text": "7"}], "remove": [], "skip": [BAD]}[way]
    records, rule = [*RECORDS[:360], *middle, *RECORDS[360:]], "skip" if way == "skip" else "stop"
    corpus(records, on_error=rule).share("store")
    assert tokenized() < 0.15
    assert content("store") == fresh(records, on_error=rule)


def test_an_edit_costs_only_the_chunks_around_it():
    stop_at(400)
    records = [{"text": "new"}, *RECORDS[:100], {"text": "changed"}, *RECORDS[103:]]
    corpus(records).share("store")
    assert tokenized() < 0.25
    assert content("store") == fresh(records)


@pytest.mark.parametrize("other", [{"tokenizer": Shifted()}, {"special_tokens": "text"}])
def test_work_of_other_settings_is_not_used(other):
    stop_at(400)
    corpus(**other).share("store")
    assert tokenized() == 1
    assert content("store") == fresh(**other)


def test_damaged_work_is_done_again():
    stop_at(400)
    empty, short, flipped, swapped, other = sorted(Path("store").glob(".tokenizing/??/*"))[:5]
    empty.write_bytes(b"")
    os.truncate(short, 60)
    flipped.write_bytes(flipped.read_bytes()[:-9] + b"123456789")
    swapped.write_bytes(other.read_bytes())
    corpus().share("store")
    assert content("store") == fresh()


def test_a_worker_that_dies_is_reported_and_the_work_is_kept():
    class Dying(Counting):
        def encode_many(self, texts):
            if any(text.startswith(("390 ", "391 ")) for text in texts):
                os._exit(9)
            return super().encode_many(texts)

    with pytest.raises(DataError, match="a worker died"):
        corpus(tokenizer=Dying()).write("store", workers=2, work="work")
    tokenized()
    Path("work/mine").touch()
    corpus().write("store", work="work")
    assert tokenized() < 0.4
    assert content("work") == {"mine": b""}


def test_what_records_would_lose_is_counted_over_the_whole_corpus():
    records = [{"prompt": "p", "completion": "c", "context": "lost"}] * 3 + RECORDS
    records += records[:2]
    message = '405 records, 5 would lose "context"; --drop-field context .* first is a.jsonl:1: '
    with pytest.raises(DataError, match=message):
        corpus(records).share("store")
    corpus(records, drop_fields=["context"]).share("store")
    assert len(open_store("store")[0]) == 405


def test_a_document_is_traced_to_its_record():
    packed = {"input_ids": [1, 2, 3, 4], "seq_lengths": [2, 2]}
    traced = corpus([{"text": " "}, BAD, packed, *RECORDS], on_error="skip")
    assert [traced.place(i) for i in (0, 1, 2, 401)] == [f"a.jsonl:{n}" for n in (3, 3, 4, 403)]


def test_skipping_everything_is_an_error_that_leaves_nothing():
    with pytest.raises(DataError, match="nothing to train on .* 2 skipped. The first is a.jsonl:1"):
        corpus([BAD, BAD], on_error="skip").share("store")
    assert not Path("store").exists()


def test_no_other_store_and_no_file_is_replaced():
    before = fresh()
    tokenized()
    corpus().share("fresh")
    assert tokenized() == 0
    for records, tokenizer in (RECORDS[1:], None), (RECORDS, Shifted()):
        with pytest.raises(DataError, match="a store of other files or settings"):
            corpus(records, tokenizer).share("fresh")
    assert content("fresh") == before
    for folder, cause in (".", "already holds a.jsonl"), ("a.jsonl", "Not a directory"):
        with pytest.raises(DataError, match=cause):
            corpus().share(folder)
    stop_at(400)
    with FileLock("store/.tokenizing/lock"), pytest.raises(DataError, match="another command"):
        corpus().share("store")
    Path("store/records.json").write_text("mine")
    with pytest.raises(DataError, match="already holds records.json"):
        corpus().share("store")
    assert Path("store/records.json").read_text() == "mine"


@pytest.mark.parametrize("name", ["records.json", "tokens.store"])
def test_a_kill_as_the_store_moves_into_place_loses_nothing(name, monkeypatch):
    def rename(path, target, real=Path.rename):
        if path.name == name:
            raise KeyboardInterrupt
        return real(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", rename)
        with pytest.raises(KeyboardInterrupt):
            corpus().share("store")
    tokenized()
    corpus().share("store")
    assert tokenized() < 0.1
    assert content("store") == fresh()


def test_only_a_shared_store_has_a_tokenizer():
    corpus().share("store")
    assert store_tokenizer("store").name == "bytes"
    corpus().write("store")
    assert store_tokenizer("store") is None


def test_a_log_gets_plain_lines_of_progress(monkeypatch, capsys):
    class Slow(Counting):
        def encode_many(self, texts):
            time.sleep(0.001)
            return super().encode_many(texts)

    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(progress, "_LINE_SECONDS", 0.001)
    corpus(tokenizer=Slow()).write("store", progress=True)
    log = capsys.readouterr().err
    assert all(word in log for word in ("Tokenizing: ", "%", " tokens"))
    assert log.replace("\n", "").isprintable()


@pytest.mark.soak
def test_memory_does_not_grow_with_the_corpus(monkeypatch):
    monkeypatch.setattr(chunks, "_FIRST_BYTES", 2**16)
    monkeypatch.setattr(chunks, "_MOST_BYTES", 2**16)

    def peak(count):
        large = corpus([{"text": f"{i} " * 999} for i in range(count)])
        tracemalloc.start()
        try:
            large.write("store", workers=2)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    # The smaller one already fills the writer's buffers.
    assert peak(8000) < peak(4000) + 3 * 10**6  # The corpus grew by 20 MB.
