"""All that decides a step, checked before any rank starts."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn

from shardwise.packing import TokenStore
from shardwise.pipeline import stage_placement
from shardwise.state import Grid, Layout, Stage
from shardwise.train._errors import blame
from shardwise.train._lora import Part
from shardwise.train._schedules import check_schedule, schedule_of
from shardwise.train._settings import Settings
from shardwise.train._spec.batches import Batch, Batches, Data, Rule, Sources
from shardwise.train._spec.model import Build, Choice, Config
from shardwise.train._spec.spec import TrainSpec
from shardwise.train._spec.transformers import TransformersModel
from shardwise.train._step.learning_rate import Pace
from shardwise.train._step.micro_batches import MicroBatching, tensors_of


@dataclass(frozen=True)
class Recipe:
    """Complete settings, and the model that they come to."""

    settings: Settings
    spec: TrainSpec
    config: Config
    layout: Layout
    batching: MicroBatching
    pretrained: Choice | None = None
    pace: Pace = ()
    first_batch: int = 0  # Earlier runs have trained on so many, under `--carry data`.

    @classmethod
    def of(cls, settings: Settings, spec: TrainSpec, config: Config) -> Self:
        """The recipe, or `RunError` unless the model suits the schedule and the layout."""
        layout = parse_layout(settings.layout)
        batching = MicroBatching.of(settings, layout)
        if settings.lora_rank:  # A router's bias is frozen with the rest.
            settings = replace(settings, bias_rate=0.0)
        recipe = cls(settings, spec := spec.for_config(config), config, layout, batching)
        check_schedule(settings.schedule, layout.pp, config.get("num_layers", sys.maxsize))
        build = recipe.build(Grid.preview(layout))
        with blame(f"cannot build the model at {layout}", ValueError, TypeError):
            count = layout.pp * build.chunks
            with torch.device("meta"):
                spec.model.stage(build, Stage(0, count))
                if count > 1 and (ties := _ties(recipe.full_model("meta"))):
                    _check_ties(
                        ties, (spec.model.stage(build, Stage(x, count)) for x in range(count))
                    )
        if settings.lora_rank:
            with blame("--lora-targets" if settings.lora_targets else "--lora-rank", ValueError):
                build.adapt([recipe.full_model("meta")], Grid.alone())
        return recipe

    @property
    def by_transformers(self) -> bool:
        """Whether the model is transformers' own class."""
        return isinstance(self.spec.model, TransformersModel)

    def build(self, grid: Grid, keep_gathered: bool = False) -> Build:
        settings = self.settings
        return Build(
            self.config,
            grid,
            self.spec.objective,
            self.pretrained,
            *stage_placement(schedule_of(settings.schedule, grid.layout.pp).name),
            length=settings.length,
            dtype=settings.dtype,
            seed=settings.seed,
            context=settings.context,
            recompute=settings.recompute,
            compile=bool(settings.compile),
            keep_gathered=keep_gathered,
            lora_rank=settings.lora_rank,
            lora_alpha=settings.lora_alpha,
            lora_targets=settings.lora_targets,
        )

    def stored(self, stages: list[nn.Module]) -> Sequence[nn.Module]:
        """What a checkpoint holds of the model."""
        return [Part.trained(stage) for stage in stages] if self.settings.lora_rank else stages

    def flops(self, stage: nn.Module, lengths: Sequence[int]) -> int:
        """The model's, less the third of each weight's that LoRA spares: its gradient."""
        model = self.spec.model
        spared = sum(lengths) * model.flops(stage, [1]) // 3 if self.settings.lora_rank else 0
        return model.flops(stage, lengths) - spared

    def batches(
        self,
        documents: TokenStore | Sources,
        grid: Grid,
        rule: Rule | None = None,
        *,
        shuffle: bool = True,
    ) -> Batches:
        """This rank's rows of each step. An exact run reads all, and later takes its `share`."""
        settings = self.settings
        place = (0, 1) if settings.exact else (grid.data_rank, grid.data_size)
        sizes = (settings.length, settings.batch_rows, *place)
        return self.spec.batches(Data(documents, *sizes, settings.seed, shuffle, rule))

    def share(self, batch: Batch, grid: Grid) -> Mapping[str, Tensor]:
        """The rows that this rank runs of one of its `batches`."""
        return self.batching.share(batch, grid) if self.settings.exact else tensors_of(batch)

    def full_model(self, device: str, layout: Layout | None = None) -> nn.Module:
        """All layers with any weights: on one process, or as rank 0 of `layout` before FSDP."""
        grid = Grid.preview(layout) if layout else Grid.alone()
        with torch.device(device):
            return self.spec.model.stage(self.build(grid), Stage(0, 1))

    def num_parameters(self, layout: Layout | None = None) -> int:
        return sum(parameter.numel() for parameter in self.full_model("meta", layout).parameters())


def _ties(model: nn.Module) -> list[set[str]]:
    """The names of each parameter that has several."""
    names: dict[nn.Parameter, set[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, set()).add(name)
    return [tie for tie in names.values() if len(tie) > 1]


def _check_ties(ties: list[set[str]], stages: Iterable[nn.Module]) -> None:
    for stage in stages:
        held = dict(stage.named_parameters(remove_duplicate=False)).keys()
        for tie in ties:
            if set() < tie & held < tie:
                raise ValueError(
                    f"{' and '.join(sorted(tie))} are one weight, but not on one stage. Give both "
                    "stages the embedding, under one name, and use LMHead(tied=embedding)"
                )


def parse_layout(text: str, running_ranks: int | None = None) -> Layout:
    """The layout, if it has as many ranks as are running.

    An axis of -1 takes those that are left. If none are running, it takes as many of this machine's
    GPUs as it can, and without enough GPUs it is as small as it can be.
    """
    with blame(f"--layout {text}", ValueError):
        layout = Layout.parse(text)
        if layout.open_axis:
            gpus, least = torch.cuda.device_count(), layout.ranks_multiple
            layout = layout.resolve(running_ranks or max(least, gpus - gpus % least))
        if running_ranks not in (None, layout.world_size):
            raise ValueError(f"it has {layout.world_size} ranks, but {running_ranks} are running")
    return layout
