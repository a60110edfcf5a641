"""Where each rank sits."""

import math
from datetime import timedelta
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from shardwise.state import collectives
from shardwise.state._job import choose_device, group_of, join
from shardwise.state._layout import Layout

# Two views of the same ranks, slowest axis first.
_DENSE = ("pp", "dp", "fsdp", "cp", "tp")
_EXPERT = ("pp", "edp", "eshard", "ep", "etp")

# Every axis by name, as a run of axes of one view.
_SPANS = {
    **{axis: (axis,) for axis in (*_DENSE, *_EXPERT)},
    "data": ("dp", "fsdp"),
    "shard": ("fsdp", "cp"),
    "row": ("cp", "tp"),
    "replica": ("dp", "fsdp", "cp"),
    "stage": ("dp", "fsdp", "cp", "tp"),
    "world": _DENSE,
    "experts": ("ep", "etp"),
    "expert_replica": ("edp", "eshard"),
}


class Grid:
    """A layout laid over the ranks of a job. Every rank builds it at the same point.

    Besides the layout's own axes, `size`, `rank` and `group` take these:

    - `"data"`: dp and fsdp, which split a batch's rows.
    - `"row"`: cp and tp, which share a row.
    - `"replica"`: dp, fsdp and cp, which hold the same dense weights and see other tokens.
    - `"experts"`: ep and etp, which together hold every expert once.
    - `"expert_replica"`: the ranks that hold the same expert weights.
    - `"stage"`: all ranks of one pipeline stage. `"world"`: all ranks.

    Args:
        layout: the sizes of the axes. Unless a default process group exists, a layout of several
            ranks joins the job that torchrun started.
        device: this rank's device. By default its GPU, with NCCL, or else the CPU, with gloo.
        timeout: how long, in seconds, a collective of any of the grid's groups waits for a rank.
    """

    def __init__(
        self,
        layout: Layout,
        *,
        device: torch.device | str | None = None,
        timeout: float | timedelta | None = None,
    ) -> None:
        device = choose_device(device)
        join(layout, device, _as_timedelta(timeout))
        me = dist.get_rank() if dist.is_initialized() else 0
        self._place(layout, device, torch.arange(layout.world_size, device="cpu"), me)
        if dist.is_initialized():
            self._connect(timeout)

    @classmethod
    def alone(cls) -> Self:
        """The grid that `grid=None` stands for: one process, which ignores any job around it."""
        grid = cls.preview(Layout())
        grid.device = torch.device("cpu")
        return grid

    @classmethod
    def preview(cls, layout: Layout) -> Self:
        """Rank 0's place in `layout`, on the meta device and with no job.

        A model built on it can't run, but refuses the sizes that it would refuse on real ranks.
        """
        grid = cls.__new__(cls)
        grid._place(layout, torch.device("meta"), torch.arange(layout.world_size, device="cpu"), 0)
        return grid

    def _place(self, layout: Layout, device: torch.device, ranks: Tensor, me: int) -> None:
        self.layout = layout
        self.device = device
        replicas = layout.stage_size // (layout.ep * layout.etp)
        edp = math.gcd(layout.dp, replicas)
        self._dense = ranks.reshape(layout.pp, layout.dp, layout.fsdp, layout.cp, layout.tp)
        # A process group orders its ranks by number, so the expert view must too.
        stages = ranks.reshape(layout.pp, -1).sort().values
        self._expert = stages.reshape(layout.pp, edp, replicas // edp, layout.ep, layout.etp)
        partitions = {axis: self._partition(axis) for axis in _SPANS}
        self._sizes = {axis: groups.shape[1] for axis, groups in partitions.items()}
        self._ranks = {
            axis: int((groups == me).nonzero()[0, 1]) for axis, groups in partitions.items()
        }
        self._groups: dict[str, ProcessGroup] = {}
        self._meshes: dict[str, DeviceMesh] = {}

    def _partition(self, axis: str) -> Tensor:
        """All groups along `axis`, as `[groups, ranks]`."""
        span = _SPANS[axis]
        names, ranks = (_DENSE, self._dense) if span[0] in _DENSE else (_EXPERT, self._expert)
        dims = [names.index(name) for name in span]
        ranks = ranks.movedim(dims, list(range(-len(dims), 0)))
        return ranks.flatten(-len(dims)).reshape(-1, math.prod(ranks.shape[-len(dims) :]))

    def _connect(self, timeout: float | timedelta | None) -> None:
        for axis in _SPANS:
            self._groups[axis] = group_of(self._partition(axis), _as_timedelta(timeout))
        views = {("pp", "dp", "shard", "tp"): self._dense.flatten(2, 3), _EXPERT: self._expert}
        for names, ranks in views.items():
            groups = [self._groups[name] for name in names]
            mesh = DeviceMesh.from_group(groups, self.device.type, ranks, mesh_dim_names=names)
            self._meshes |= dict.fromkeys(names, mesh)

    def size(self, axis: str) -> int:
        """The number of ranks along `axis`."""
        return self._sizes[_known(axis)]

    def rank(self, axis: str) -> int:
        """This rank's position along `axis`."""
        return self._ranks[_known(axis)]

    def group(self, axis: str) -> ProcessGroup | None:
        """This rank's process group along `axis`, or None if there is no job."""
        if self.size(axis) > 1 and not self._groups:
            raise ValueError(f"A preview of {self.layout} has no ranks to communicate with.")
        return self._groups.get(axis)

    def mesh(self, *axes: str) -> DeviceMesh:
        """A slice of the dense mesh `(pp, dp, shard, tp)`, where `shard` is fsdp and cp, or of
        the experts' mesh `(edp, eshard, ep, etp)`, where the first two hold the replicas."""
        if not axes or any(axis not in self._meshes for axis in axes):
            raise ValueError(f"No mesh has the axes {axes}; this grid's have {list(self._meshes)}.")
        return self._meshes[axes[-1]][axes]

    @property
    def data_rank(self) -> int:
        """Which share of a batch's rows is this rank's."""
        return self.rank("data")

    @property
    def data_size(self) -> int:
        """How many ways a batch's rows are split."""
        return self.size("data")

    def token_indices(self, length: int, *, sp: bool = True) -> Tensor:
        """The positions `[local_seq]`, on the CPU, that this rank holds of a row of `length`.

        The row is cut into `2 * cp` chunks, and rank r takes chunk r from each end, which evens
        out the cost of causal attention. Under sp the tensor ranks then cut that in turn;
        `sp=False` gives the positions before this cut, as seen inside a layer.
        """
        self._check_length(length)
        indices = self._zigzag(length)[self.rank("cp")]
        if sp and self.layout.sp:
            indices = indices.tensor_split(self.size("tp"))[self.rank("tp")]
        return indices

    def split_tokens(self, x: Tensor, *, sp: bool = True) -> Tensor:
        """`[batch, seq, ...]` to this rank's `[batch, local_seq, ...]`, with no communication.

        The gradient of `x` covers this rank's tokens only.
        """
        if self.size("cp") == 1 and not (sp and self.layout.sp):
            return x
        return x.index_select(1, self.token_indices(x.shape[1], sp=sp).to(x.device))

    def gather_tokens(self, x: Tensor, *, sp: bool = True, partial: bool = False) -> Tensor:
        """`[batch, local_seq, ...]` to the whole `[batch, seq, ...]`, in natural order.

        If the ranks go on to compute the same from the result, each keeps the gradient of its
        own tokens. With `partial`, each computes something else, and their gradients are summed.
        """
        gather = collectives.all_gather if partial else collectives.gather
        if sp and self.layout.sp:
            x = gather(x, self.group("tp"), dim=1)
        if self.size("cp") > 1:
            x = gather(x, self.group("cp"), dim=1)
            self._check_length(x.shape[1])
            x = x.index_select(1, self._zigzag(x.shape[1]).flatten().argsort().to(x.device))
        return x

    def _zigzag(self, length: int) -> Tensor:
        """Every context rank's positions, `[cp, length / cp]`."""
        cp = self.size("cp")
        positions = torch.arange(length, device="cpu")
        if cp == 1:
            return positions[None]
        chunks = positions.view(2 * cp, length // (2 * cp))
        return torch.cat([chunks[:cp], chunks[cp:].flip(0)], dim=1)

    def _check_length(self, length: int) -> None:
        if length % (multiple := self.layout.length_multiple):
            raise ValueError(
                f"A row of {length} tokens can't be split under {self.layout}: its length must be "
                f"a multiple of {multiple}. Pad it to {length + -length % multiple}."
            )

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        # Process groups can't be copied, and the copy of a model sits on the same ranks.
        return self

    def __repr__(self) -> str:
        return f"Grid({self.layout}, rank {self.rank('world')} on {self.device})"

    def __str__(self) -> str:
        """A table of which rank sits where, with a star at this one."""
        axes = [axis for axis in (*_DENSE, "ep", "etp") if self.size(axis) > 1]
        places = [
            {
                rank: place
                for group in self._partition(axis).tolist()
                for place, rank in enumerate(group)
            }
            for axis in axes
        ]
        me = int(self._dense.flatten()[self.rank("world")])
        lines = [repr(self), "".join(f"{word:>6}" for word in ("rank", *axes))]
        for rank in range(self.layout.world_size):
            cells = (rank, *(place[rank] for place in places))
            lines.append("".join(f"{cell:>6}" for cell in cells) + (" *" if rank == me else ""))
        return "\n".join(lines)


def _known(axis: str) -> str:
    if axis not in _SPANS:
        raise ValueError(f"There is no axis {axis!r}; the axes are {', '.join(_SPANS)}.")
    return axis


def _as_timedelta(timeout: float | timedelta | None) -> timedelta | None:
    return timedelta(seconds=timeout) if isinstance(timeout, int | float) else timeout
