"""The folder of a run: what it was asked to do, how each step went, and its checkpoint."""

import json
import math
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from dataclasses import asdict, dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import Any

from shardwise.train._data import ByteTokenizer, Tokenizer, load_tokenizer
from shardwise.train._errors import RunError, blame
from shardwise.train._settings import StrPath, dotted, flag, parameter_dtype
from shardwise.train._upgrade import upgraded

FORMAT = 1

# These decide which rows a step holds, so a checkpoint's place in the data depends on them.
_FIXED_SETTINGS = ("length", "batch_rows", "seed")
_CURVE_SETTINGS = (
    "steps",
    "lr",
    "dtype",
    "warmup",
    "decay",
    "weight_decay",
    "clip_norm",
    "bias_rate",
)


@dataclass(frozen=True)
class RunRecord:
    """The content of `run.json`: the settings, and the model and data that they came to.

    `predates` names the fields that were added after the run began: see `_upgrade`.
    """

    settings: dict[str, Any]
    config: dict[str, Any]
    tokenizer: str
    corpus: str
    pretrained: str | None = None
    predates: list[str] = field(default_factory=list)

    def conflicts(self, saved: "RunRecord") -> list[str]:
        """The differences that forbid resuming `saved` as this run."""
        return _differences(saved._identity(), self._identity())

    def adjustments(self, saved: "RunRecord") -> list[str]:
        """The differences that allow it, but change the rest of the curve."""
        return _differences(saved._flags(_CURVE_SETTINGS), self._flags(_CURVE_SETTINGS))

    def _identity(self) -> dict[str, Any]:
        data = {"the data": self.corpus, "the tokenizer": self.tokenizer}
        dtype = {"the parameters' dtype": parameter_dtype(self.settings["dtype"])}
        model = {"the pretrained model": self.pretrained} | dotted(self.config)
        return data | self._flags(_FIXED_SETTINGS) | model | dtype

    def _flags(self, names: tuple[str, ...]) -> dict[str, Any]:
        return {flag(name): self.settings[name] for name in names}


def _differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    return [
        f"{name} was {old.get(name)} and is now {new.get(name)}"
        for name in {**old, **new}
        if old.get(name) != new.get(name)
    ]


class RunFolder:
    """The files under `--out`. Any rank may read them; one writes, except to the checkpoint."""

    def __init__(self, path: StrPath) -> None:
        self.path = Path(path)
        self.record = self.path / "run.json"
        self.metrics = self.path / "metrics.jsonl"
        self.checkpoint = self.path / "checkpoint"
        self.pretrained = self.path / "pretrained"
        # It tells the remains of an interrupted first save from a checkpoint that lost a file.
        self._unsaved = self.path / ".nothing-saved-yet"

    def saved_run(self) -> RunRecord | None:
        """The record of the run whose checkpoint is here, or None if nothing was saved yet."""
        with blame(f"cannot read {self.path}", OSError):
            for path in (self.metrics, self.checkpoint):
                if path.exists() and not self.record.exists():
                    raise RunError(f"{path} is not a Shardwise run's: {self.record} is missing")
            if any(self.checkpoint.rglob("manifest.json")):
                return self._read_record()
            if any(self.checkpoint.glob("*/*")) and not self._unsaved.exists():
                raise RunError(
                    f"{self.checkpoint} has files but no manifest.json: restore that file, or "
                    "remove the folder to start over"
                )
            return None

    def trace(self, step: int, rank: int) -> Path:
        """Where a rank's profile of a step goes."""
        return self.path / "profile" / f"step-{step:08d}-rank-{rank:05d}.json.gz"

    def load_tokenizer(self, record: RunRecord) -> Tokenizer:
        """The tokenizer that the run of `record` saved here."""
        if record.tokenizer == ByteTokenizer.name:
            return ByteTokenizer()
        path = self.path / record.tokenizer
        if not path.is_dir():
            raise RunError(f"{path} is missing: repeat the run's train command to restore it")
        return load_tokenizer(str(path))

    def begin(
        self, record: RunRecord, done: int, pretrained: Mapping[str, str] | None = None
    ) -> None:
        """Write `record`, and drop the metrics after step `done`, whose steps will run again.

        `pretrained` has the text of a pretrained model's configs, by file name.
        """
        with blame(f"cannot write {self.pretrained}", OSError):
            for name, text in (pretrained or {}).items():
                self.pretrained.mkdir(exist_ok=True)
                _replace(self.pretrained / name, text)
        _replace(self.record, json.dumps({"format": FORMAT, **asdict(record)}, indent=2) + "\n")
        with blame(f"cannot write {self.path}", OSError):
            if done:
                self._unsaved.unlink(missing_ok=True)
            else:
                self._unsaved.touch()
        kept = takewhile(lambda line: line["step"] <= done, self.read_metrics()) if done else []
        _replace(self.metrics, "".join(json.dumps(line) + "\n" for line in kept))

    def note_save(self, save: Future[None]) -> None:
        """Call this when a save has ended."""
        if save.exception() is None:
            self._unsaved.unlink(missing_ok=True)

    def log(self, metrics: Mapping[str, Any]) -> None:
        """Add a step's line to the metrics. JSON has no NaN or infinity, so those are null."""
        metrics = {
            name: None if isinstance(value, float) and not math.isfinite(value) else value
            for name, value in metrics.items()
        }
        with blame(f"cannot write {self.metrics}", OSError), self.metrics.open("a") as file:
            file.write(json.dumps(metrics) + "\n")

    def read_metrics(self) -> Iterator[dict[str, Any]]:
        """Yield the metrics of each step."""
        if not self.metrics.exists():
            return
        with blame(f"cannot read {self.metrics}", OSError, ValueError), self.metrics.open() as file:
            # A kill can leave the last line unfinished.
            yield from (json.loads(line) for line in file if line.endswith("\n"))

    def _read_record(self) -> RunRecord:
        with blame(f"cannot read {self.record}", OSError, ValueError, TypeError):
            fields = dict(json.loads(self.record.read_text()))
            version = fields.pop("format", None)
            if version != FORMAT:
                raise ValueError(f"it has format {version}, and this version reads {FORMAT}")
            return upgraded(RunRecord(**fields))


def read_metrics(out: StrPath) -> list[dict[str, Any]]:
    """The lines of the run's `metrics.jsonl`, one for each step so far."""
    return list(RunFolder(out).read_metrics())


def _replace(path: Path, text: str) -> None:
    """Write a file so that a kill leaves either the old or the new content."""
    draft = path.with_name(f"{path.name}.tmp")
    with blame(f"cannot write {path}", OSError):
        draft.write_text(text, "utf-8")
        draft.replace(path)
