"""What `--model` names: a preset, or a pretrained model in a folder or on the hub."""

from pathlib import Path

from shardwise.gpt import GPTConfig
from shardwise.train._errors import RunError, blame
from shardwise.train._extras import require
from shardwise.train._run_folder import RunFolder, RunRecord

_CONFIGS = ["config.json", "generation_config.json"]


def pretrained_folder(model: str, folder: RunFolder, saved: RunRecord | None) -> Path | None:
    """A folder with the model's config.json, or None for a preset. A resume needs no hub."""
    try:
        GPTConfig.preset(model)
    except ValueError as error:
        unknown = str(error).rstrip(".")
    else:
        return None
    if Path(model).is_dir():
        return Path(model)
    if saved and saved.pretrained == model and folder.pretrained.is_dir():
        return folder.pretrained
    if model.count("/") != 1 or model.startswith((".", "/")):
        raise RunError(f"--model {model} is no folder or hub id (owner/name): {unknown}")
    hub = require("huggingface_hub", "hf", f"--model {model}")
    with blame(f"--model {model} is no folder, and the hub did not give it", Exception):
        return Path(hub.snapshot_download(model, allow_patterns=_CONFIGS))


def read_configs(source: Path) -> dict[str, str]:
    """The text of the files that an export needs besides the weights, by name."""
    with blame(f"cannot read {source}", OSError, UnicodeError):
        paths = (source / name for name in _CONFIGS)
        return {path.name: path.read_text("utf-8") for path in paths if path.exists()}
