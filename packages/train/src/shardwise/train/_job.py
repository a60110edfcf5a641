"""From settings to a job that can run: every check that needs no ranks."""

import json
from dataclasses import dataclass

from shardwise.gpt import GPTConfig
from shardwise.state import Layout
from shardwise.train._corpus import Corpus
from shardwise.train._errors import RunError, blame
from shardwise.train._run_folder import RunFolder, RunRecord
from shardwise.train._settings import Settings
from shardwise.train._tokenizer import ByteTokenizer


@dataclass(frozen=True)
class Job:
    """Settings, resolved and checked. `saved` is the record of the run to resume, if any."""

    settings: Settings
    config: GPTConfig
    layout: Layout
    corpus: Corpus
    folder: RunFolder
    record: RunRecord
    saved: RunRecord | None


def prepare(settings: Settings, running_ranks: int | None) -> Job:
    """Resolve `settings`, or raise `RunError`. `running_ranks` counts any that already started."""
    tokenizer = ByteTokenizer()
    config = _config(settings, tokenizer)
    layout = _layout(settings, config, running_ranks)
    corpus = Corpus.read(settings.data, tokenizer)

    # Through JSON, so that it compares equal to a record read from disk.
    fields = json.loads(json.dumps(config.to_dict()))
    record = RunRecord(settings.to_dict(), fields, tokenizer.name, corpus.fingerprint())
    folder = RunFolder(settings.out)
    saved = folder.saved_run()
    if saved and (conflicts := record.conflicts(saved)):
        raise RunError(
            f"cannot resume {folder.path}: {'; '.join(conflicts)}. "
            "Undo the change, or choose another --out"
        )
    folder.create()
    return Job(settings, config, layout, corpus, folder, record, saved)


def _config(settings: Settings, tokenizer: ByteTokenizer) -> GPTConfig:
    with blame(f"--model {settings.model}", ValueError):
        preset = GPTConfig.preset(settings.model)
    with blame("--set", ValueError):
        config = GPTConfig.from_dict({**preset.to_dict(), **settings.overrides})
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
