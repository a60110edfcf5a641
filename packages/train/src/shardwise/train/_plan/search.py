"""Every layout that would run, with its estimate, the fastest first."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import product

from shardwise.gpt import GPT
from shardwise.state import Layout
from shardwise.train._plan.memory import Memory, keeps_gathered, memory_of
from shardwise.train._plan.stages import accepts, bubble, shares
from shardwise.train._plan.traffic import traffic_of
from shardwise.train._plan.weights import Weights
from shardwise.train._plan.workload import Cluster, Workload

# Forward is a third of a step's arithmetic, and attention about a third of forward.
_RECOMPUTED = {None: 1, "attention": 10 / 9, "block": 4 / 3}


@dataclass(frozen=True)
class Estimate:
    """A layout's step: the fullest rank's `memory`, and the bytes `sent` by the slowest."""

    layout: Layout
    micro_batches: int
    memory: Memory
    sent: dict[str, float]
    bubble: float
    seconds: float


class Planner:
    """Estimates one workload's layouts on one cluster."""

    def __init__(self, work: Workload, cluster: Cluster) -> None:
        self.work, self.cluster = work, cluster
        self._weights = Weights(work.config)
        self._shares = cache(partial(shares, work.config, work.schedule))
        flops = GPT(work.config, device="meta").flops_per_token(work.length)
        self._flops = flops * work.length * work.batch_rows * _RECOMPUTED[work.recompute]

    def ranked(self) -> list[Estimate]:
        """All valid layouts, by time and then by memory."""
        found = filter(None, map(self.estimate, self._layouts()))
        return sorted(found, key=lambda estimate: (estimate.seconds, estimate.memory.total))

    def estimate(self, layout: Layout) -> Estimate | None:
        """None if the batch, the schedule or the model refuses `layout`."""
        work, layers = self.work, self.work.config.num_layers
        micro_batches = work.micro_batches(layout)
        if (
            work.batch_rows % (layout.data_size * work.micro_rows)
            or work.length % layout.length_multiple
            or not accepts(work.schedule, layout.pp, micro_batches, layers)
            or (sizes := self._weights.sizes(layout)) is None
        ):
            return None
        held = self._shares(layout.pp)
        kept = keeps_gathered(work, layout, sizes, held[0], self.cluster.memory)
        memories = (memory_of(work, layout, sizes, share, kept) for share in held)
        traffic = (traffic_of(work, layout, sizes, share, kept) for share in held)
        sent = max(traffic, key=partial(self._sending, layout))
        busiest = max(share.layers for share in held) / layers
        computing = self._flops * busiest / (layout.stage_size * self.cluster.flops)
        idle = bubble(work.schedule, layout.pp, micro_batches)
        seconds = (computing + self._sending(layout, sent)) / (1 - idle)
        fullest = max(memories, key=lambda memory: memory.total)
        return Estimate(layout, micro_batches, fullest, sent, idle, seconds)

    def _sending(self, layout: Layout, sent: dict[str, float]) -> float:
        # How many consecutive ranks an axis's group is spread over.
        spans = {
            "tp": layout.tp,
            "cp": layout.tp * layout.cp,
            "ep": layout.ep * layout.etp,
            "fsdp": layout.tp * layout.cp * layout.fsdp,
            "dp": layout.stage_size,
            "pp": layout.world_size,
        }
        cluster, seconds = self.cluster, 0.0
        for axis, amount in sent.items():
            near = (
                cluster.node_devices % spans[axis] == 0 or cluster.devices <= cluster.node_devices
            )
            seconds += amount / (cluster.node_bandwidth if near else cluster.network_bandwidth)
        return seconds

    def _layouts(self) -> Iterator[Layout]:
        devices, node = self.cluster.devices, self.cluster.node_devices
        experts = self.work.config.num_experts
        for pp, tp in product(_divisors(devices), repeat=2):
            if devices % (pp * tp) or tp > node:
                continue
            stage = devices // pp
            folds = [
                (ep, etp)
                for ep, etp in product(_divisors(stage if experts else 1), repeat=2)
                if stage % (ep * etp) == 0 and ep <= max(experts, 1) and etp <= node
            ]
            for cp in _divisors(stage // tp):
                data = stage // (tp * cp)
                for fsdp, (ep, etp), sp in product(_divisors(data), folds, {False, tp > 1}):
                    yield Layout(pp, data // fsdp, fsdp, cp, tp, ep, etp, sp)


@cache
def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]
