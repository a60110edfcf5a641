"""Stored runs that are older than a field of `Settings` or of `GPTConfig`.

Such a run behaves as it did before the field existed, for as long as it is resumed.
"""

import json
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from shardwise.train._settings import Settings, dotted

if TYPE_CHECKING:
    from shardwise.gpt import GPTConfig
    from shardwise.train._run_folder import RunRecord

# What runs did before a field existed, for each field whose default does something else.
# Default such a setting to None, since one left at its default counts as not asked for.
FORMER_SETTINGS: dict[str, Any] = {}
FORMER_CONFIG: dict[str, Any] = {}  # by the names of `--set`


def upgraded(record: "RunRecord") -> "RunRecord":
    """`record` with every field of today, and in `predates` the names of those that it lacked."""
    from shardwise.gpt import GPTConfig

    config = GPTConfig.from_dict(record.config)
    lacking = dotted(config.to_dict()).keys() - dotted(record.config).keys()
    config = config.replace(**{name: FORMER_CONFIG[name] for name in lacking & {*FORMER_CONFIG}})
    return replace(
        record,
        settings=Settings(out="").to_dict() | FORMER_SETTINGS | record.settings,
        config=as_stored(config),
        predates=sorted({*record.predates, *lacking, *(FORMER_SETTINGS.keys() - record.settings)}),
    )


def resumed_settings(settings: Settings, saved: "RunRecord") -> Settings:
    """`settings` with the run's own value for each that it predates, unless another is given."""
    names = FORMER_SETTINGS.keys() & saved.predates
    unasked = (name for name in names if getattr(settings, name) == getattr(Settings, name))
    return replace(settings, **{name: saved.settings[name] for name in unasked})


def resumed_config(config: "GPTConfig", settings: Settings, saved: "RunRecord") -> "GPTConfig":
    """`config` with the run's own value for each field that it predates, unless `--set` has one."""
    old, new = dotted(saved.config), dotted(config.to_dict())
    unasked = {*saved.predates}.intersection(old, new) - dotted(settings.overrides).keys()
    return config.replace(**{name: old[name] for name in unasked if old[name] != new[name]})


def as_stored(config: "GPTConfig") -> dict[str, Any]:
    """The fields after a trip through JSON, which compare equal to those read from disk."""
    return dict(json.loads(json.dumps(config.to_dict())))
