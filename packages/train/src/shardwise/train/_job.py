"""From settings to a job that can run: every check that needs no ranks."""

import json
import os
from dataclasses import dataclass, replace
from pathlib import Path

from shardwise.gpt import GPTConfig
from shardwise.packing import TokenStore
from shardwise.state import Layout
from shardwise.train._corpus import Corpus, describe, open_store
from shardwise.train._data import Tokenizer, load_tokenizer
from shardwise.train._errors import RunError, blame
from shardwise.train._run_folder import RunFolder, RunRecord
from shardwise.train._settings import Settings
from shardwise.train._staging import publish, staging


@dataclass(frozen=True)
class Job:
    """Settings, resolved and checked. `saved` is the record of the run to resume, if any."""

    settings: Settings
    config: GPTConfig
    layout: Layout
    documents: TokenStore
    source: str
    folder: RunFolder
    record: RunRecord
    saved: RunRecord | None


def prepare(settings: Settings, running_ranks: int | None) -> Job:
    """Resolve `settings`, or raise `RunError`. `running_ranks` counts any that already started."""
    folder = RunFolder(settings.out)
    saved = folder.saved_run()
    tokenizer = _tokenizer(settings, folder, saved)
    config = _config(settings, tokenizer)
    layout = _layout(settings, config, running_ranks)

    # Through JSON, so that it compares equal to a record read from disk.
    fields = json.loads(json.dumps(config.to_dict()))
    # Tokenizing is slow, so all else is compared first, as if the data had not changed.
    record = RunRecord(settings.to_dict(), fields, tokenizer.name, saved.corpus if saved else "")
    _check_resume(record, saved, folder)

    corpus = Corpus(settings.data, tokenizer, config.vocab_size)
    with staging(folder.path) as draft:
        store = folder.path / corpus.name
        if not store.exists():
            with blame(f"cannot write {folder.path}", OSError):
                draft.mkdir()
            corpus.write(store := draft / corpus.name)
        record = replace(record, corpus=describe(open_store(store)[0]))
        _check_resume(record, saved, folder)
        if not (folder.path / tokenizer.name).exists():
            with blame(f"cannot save the tokenizer in {folder.path}", OSError):
                tokenizer.save(draft / tokenizer.name)
        publish(draft, folder.path, keep=(corpus.name, tokenizer.name))
    documents, kinds = open_store(folder.path / corpus.name)
    source = f"{corpus.source} (records: {kinds})"
    return Job(settings, config, layout, documents, source, folder, record, saved)


def _check_resume(record: RunRecord, saved: RunRecord | None, folder: RunFolder) -> None:
    if saved and (conflicts := record.conflicts(saved)):
        raise RunError(
            f"cannot resume {folder.path}: {'; '.join(conflicts)}. "
            "Undo the change, or choose another --out"
        )


def _tokenizer(settings: Settings, folder: RunFolder, saved: RunRecord | None) -> Tokenizer:
    """The run's own copy on a resume, unless `--tokenizer` is new or a folder to compare with."""
    source = os.fspath(settings.tokenizer)
    unchanged = saved and saved.settings.get("tokenizer") == source and not Path(source).is_dir()
    if saved and unchanged and (folder.path / saved.tokenizer).is_dir():
        return folder.load_tokenizer(saved)
    return load_tokenizer(source)


def _config(settings: Settings, tokenizer: Tokenizer) -> GPTConfig:
    with blame(f"--model {settings.model}", ValueError):
        preset = GPTConfig.preset(settings.model)
    with blame("--set", ValueError):
        config = preset.replace(**{"vocab_size": tokenizer.vocab_size, **settings.overrides})
        # Sizes that fail on one process too are not the layout's fault.
        config.check_layout(Layout())
    if config.vocab_size < tokenizer.vocab_size:
        raise RunError(
            f"vocab_size={config.vocab_size} is below the tokenizer's {tokenizer.vocab_size} ids"
        )
    return config


def _layout(settings: Settings, config: GPTConfig, running_ranks: int | None) -> Layout:
    with blame(f"--layout {settings.layout}", ValueError):
        layout = Layout.parse(settings.layout)
        for axis in ("fsdp", "cp", "pp"):
            if getattr(layout, axis) > 1:
                raise ValueError(f"the trainer cannot split over {axis}; use dp, tp, sp and ep")
        config.check_layout(layout)
        if running_ranks not in (None, layout.world_size):
            raise ValueError(f"it has {layout.world_size} ranks, but {running_ranks} are running")
    return layout
