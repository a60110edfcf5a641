"""A LoRA run's adapters, as PEFT's files."""

import json
from pathlib import Path

import torch

from shardwise import lora
from shardwise.gpt import GPTConfig
from shardwise.gpt.families import stored_layout
from shardwise.train._job.source import is_run, run_configs
from shardwise.train._saved.load import SavedRun
from shardwise.train._settings import dotted
from shardwise.train._terminal import say


def save_adapter(
    run: SavedRun,
    dtype: torch.dtype | None,
    folder: Path,
    family: str | None = None,
    **unused: object,
) -> None:
    """They are small, so one rank reads and writes them all."""
    if run.grid.rank("world"):
        return
    weights, layout = run.weights, None
    for name, _ in run.recipe.full_model("meta").named_parameters():
        if weights.step and name in weights.step.tensors:
            raise ValueError(f"the run has also trained {name}: export it without --adapter")
    if not run.recipe.by_transformers:
        if family is None:
            raise ValueError("no family of transformers can express this model")
        layout = stored_layout(GPTConfig.from_dict(run.record.config), family)
    adapter = {}
    for name in (name for name in weights.adapted if not name.startswith("mtp.")):
        factors = weights.factors(name)
        a, b = (x.to(dtype or x.dtype) for x in (factors.A, factors.B))
        adapter[name] = factors._replace(A=a, B=b)
    base = _published_base(run, family or run.record.config["model_type"])
    lora.save_peft(adapter, folder, layout=layout, base=base)
    if base is None:
        say("The adapter belongs on the run's own frozen model, which `export --base` writes.")


def _published_base(run: SavedRun, family: str) -> str | None:
    """The run's `--model`, if transformers would load from there the model that was frozen."""
    name, settings = run.record.pretrained, run.record.settings
    # A run that is gone looks like a hub id, but its configs came from a folder within it.
    if name != settings["model"] or settings["ignore_fields"]:
        return None
    if not name or name.endswith(".json") or is_run(Path(name)):
        return None
    config = json.loads(run_configs(run.folder, run.record).get("config.json", "{}"))
    changed = any("dropout" not in field for field in dotted(settings["overrides"]))
    return None if changed or config.get("model_type") != family else name
