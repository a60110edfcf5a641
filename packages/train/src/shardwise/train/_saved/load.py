"""The model that a run saved, on the ranks of any layout."""

import os
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Literal, TypeVar

import torch

from shardwise.gpt import GPT
from shardwise.state import Grid, gather_results, together
from shardwise.train._errors import RunError
from shardwise.train._job.device import best_device, choose_device, local_ranks
from shardwise.train._job.source import configure, require_parts
from shardwise.train._ranks.launch import on_ranks, running_ranks
from shardwise.train._run.folder import RunFolder
from shardwise.train._run.resume import from_anywhere
from shardwise.train._saved.room import check_processes, check_room, check_room_alone
from shardwise.train._saved.weights import Weights, choose_step, has_unsaved_tensors
from shardwise.train._settings import Settings, StrPath, check_setting, parameter_dtype
from shardwise.train._spec.model import Choice
from shardwise.train._spec.spec import TrainSpec, load_spec
from shardwise.train._spec.transformers import plain_model
from shardwise.train._step.recipe import Recipe, parse_layout
from shardwise.train._terminal import say

T = TypeVar("T")


class SavedRun:
    """A checkpoint of a run, and the ranks that are to use it. Code that it names is never run.

    Args:
        needs: the parts of the spec that matter, besides the model.
        layout: None for this process alone, even if it is a rank of a job.
        autocast: keep `--dtype bfloat16`, and not just the parameters' dtype.
        adapters: what becomes of a LoRA run's. Kept apart, they lose nothing to bfloat16.

    Attributes:
        starts_ranks: whether `call` works in other processes than this one.
        grid, weights: this rank's, within `call`.
    """

    grid: Grid
    weights: Weights

    def __init__(
        self,
        out: StrPath,
        spec: TrainSpec | str | None,
        needs: Collection[str] = (),
        *,
        layout: str | None = None,
        device: str = "cpu",
        step: int | None = None,
        checkpoints: StrPath | None = None,
        timeout: float = Settings.timeout,
        micro_rows: int = 1,
        autocast: bool = False,
        adapters: Literal["keep", "merge", "drop"] = "keep",
    ) -> None:
        given = {"layout": layout, "device": device, "step": step, "timeout": timeout}
        for name, value in (given | {"checkpoints": checkpoints}).items():
            if value is not None:
                check_setting(name, value)
        self._alone, self._timeout = layout is None, timeout
        ranks = None if self._alone else running_ranks()
        resolved = parse_layout("dp=1" if layout is None else layout, ranks)
        self.starts_ranks = ranks is None and resolved.world_size > 1
        self._local_ranks = local_ranks() if ranks else resolved.world_size
        check_processes(self._local_ranks)
        # A rank that lacks its GPU joins all the same, so that the others hear of it.
        self._device = (best_device if ranks else choose_device)(device, self._local_ranks)
        self._asked_device, self._asked_step = device, step

        self._reference = spec if isinstance(spec, str) else None
        spec = load_spec(spec) if isinstance(spec, str) else spec or TrainSpec()
        self.folder = RunFolder(out)
        place = from_anywhere(os.fspath(checkpoints)) if checkpoints else None
        if (record := self.folder.saved_run(place)) is None:
            raise RunError(f"there is no saved run in {place or self.folder.path}")
        require_parts(spec, record, ["model", *needs])
        self._step = choose_step(self.folder, record, step)
        dtype = record.settings["dtype"]
        settings: dict[str, Any] = record.settings | {
            "layout": str(resolved),
            "dtype": dtype if autocast else parameter_dtype(dtype),
            "micro_rows": micro_rows,
            "schedule": "gpipe",
            "context": "gather",
            "recompute": None,
            "compile": False,
            "exact": None,
        }
        if adapters != "keep":
            settings |= {"lora_rank": None, "lora_alpha": None, "lora_targets": ()}
        self._merges = adapters == "merge"
        config = configure(spec.model, Choice(settings["model"], {}, saved=record.config))
        self.record = replace(record, config=config)
        self.recipe = Recipe.of(Settings(**settings), spec, config)

    def require_built_in(self, command: str) -> None:
        """Raise `RunError` unless `command` knows the model, and can run it on this layout."""
        if self.recipe.by_transformers:
            if self.recipe.layout.world_size > 1:
                raise RunError(f"{command} runs transformers' model in one process: drop --layout")
        elif not isinstance(model := self.recipe.full_model("meta"), GPT):
            raise RunError(f"{command} needs a GPT, not a {type(model).__name__}: see load_model")

    def call(self, work: Callable[["SavedRun"], T]) -> T:
        """The result of `work(self)` on the layout's ranks, which are started if need be."""
        if self._alone:
            grid = Grid.alone()
            grid.device = torch.device(self._device.type)
            return self._on_rank(work, grid)
        task, layout = partial(self._on_rank, work), self.recipe.layout
        return on_ranks(task, layout, self._device, timeout=self._timeout, spec=self._reference)

    def _on_rank(self, work: Callable[["SavedRun"], T], grid: Grid) -> T:
        # A job that is still training may have saved between two ranks' looks at the folder.
        self.grid, step = grid, gather_results(lambda: self._step, grid)[0]
        with together(grid):
            choose_device(self._asked_device, self._local_ranks)
            self.weights = Weights(self.folder, self.record, step, self._merges)
            self.weights.check(full := self.recipe.full_model("meta"))
            self._self_contained = not (self.recipe.by_transformers or has_unsaved_tensors(full))
        if grid.rank("world") == 0 and self._asked_step is None:
            self._say_if_behind(step)
        return work(self)

    def _say_if_behind(self, step: int) -> None:
        folder = self.folder
        with suppress(RunError):  # The weights need no metrics.
            if (reached := max((line["step"] for line in folder.read_metrics()), default=0)) > step:
                say(f"Using step {step}, the last saved in {folder.path}, which reached {reached}.")

    def outline(self) -> Any:
        """This rank's stage on the meta device, or None if it needs more than the weights."""
        if not self._self_contained:
            return None
        [place] = self.grid.stages()
        with torch.device("meta"):
            return self.recipe.spec.model.stage(self.recipe.build(self.grid), place).eval()

    def model(self) -> Any:
        """This rank's stage, sharded, with the saved weights and in eval mode."""
        build = self.recipe.build(self.grid)
        if (stage := self.outline()) is None:
            [stage] = self.recipe.spec.model.stages(
                build
            )  # the other tensors, as training had them
        else:
            build.shard([stage], self.grid, stage.units() if hasattr(stage, "units") else ())
            check_room(stage, self.grid, self._local_ranks == self.grid.size("world"))
        with together(self.grid):
            self.weights.fill(stage, self.grid.device)
        return stage.eval()

    def plain(self, dtype: torch.dtype | None = None) -> Any:
        """`model`, but transformers' own as that library builds it: it can generate and save."""
        if not self.recipe.by_transformers:
            return self.model()
        from transformers.initialization import no_init_weights

        dtype = dtype or self.recipe.build(self.grid).parameter_dtype
        check_room_alone(self.recipe.num_parameters() * dtype.itemsize, self.grid)
        with no_init_weights(), self.grid.device:
            model = plain_model(self.recipe.config, dtype)
        model.tie_weights()
        self.weights.fill(model, self.grid.device)
        return model.eval()


def load_model(out: StrPath, spec: TrainSpec | None = None, *, step: int | None = None) -> Any:
    """The run's model at `step`, by default the last saved: full, on the CPU and in eval mode.

    It is a `GPT` or transformers' own class, unless the run had a model of its own, which takes its
    `spec`. Only the weights are read, whatever layout saved them, and a LoRA run's adapters are
    merged into them. This uses no process group.
    """
    return SavedRun(out, spec, step=step, adapters="merge").call(SavedRun.plain)
