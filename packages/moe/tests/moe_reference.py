"""A mixture of experts as plain loops over tokens and experts, on whole weights."""

import math
from dataclasses import dataclass
from fractions import Fraction
from itertools import groupby

import torch
import torch.nn.functional as F


@dataclass(frozen=True)
class Case:
    num_experts: int
    top_k: int
    score: str = "softmax"
    renormalize: bool = False
    scale: float = 1.0
    groups: tuple | None = None  # groups, keep, ranked_by
    router_bias: bool = False
    capacity: tuple | None = None  # factor, minimum, drop
    scope: str = "document"
    experts: str = "swiglu"  # or "tanh with bias", or "module"
    shared: str | None = None  # "size", "gated size" or "module"
    residual: bool = False


def linear(w, name, x):
    return w[f"{name}.weight"] @ x + w.get(f"{name}.bias", 0)


def module(w, name, x):
    return linear(w, f"{name}.2", linear(w, f"{name}.0", x).tanh())


def expert(case, w, e, x):
    if case.experts == "module":
        return module(w, f"experts.{e}", x)
    up, down = w["experts.up"][e], w["experts.down"][e]
    if case.experts == "swiglu":
        return down @ (F.silu(w["experts.gate"][e] @ x) * (up @ x))
    return down @ (up @ x + w["experts.up_bias"][e]).tanh() + w["experts.down_bias"][e]


def shared(case, w, x):
    if case.shared == "module":
        return module(w, "shared", x)
    hidden = linear(w, "shared.up", x)
    hidden = (
        F.silu(linear(w, "shared.gate", x)) * hidden if "shared.gate.weight" in w else hidden.tanh()
    )
    y = linear(w, "shared.down", hidden)
    return y * linear(w, "shared_gate", x).sigmoid() if case.shared == "gated size" else y


def choose(case, w, scores):
    merit = (scores + w.get("router.bias", 0)).tolist()
    allowed = range(case.num_experts)
    if case.groups:
        count, keep, ranked_by = case.groups
        size = case.num_experts // count
        groups = [range(start, start + size) for start in range(0, case.num_experts, size)]
        groups.sort(key=lambda group: -sum(sorted(merit[e] for e in group)[-ranked_by:]))
        allowed = [e for group in groups[:keep] for e in group]
    return sorted(allowed, key=lambda e: -merit[e])[: case.top_k]


def over_capacity(case, choices, probabilities):
    """The (token, slot) pairs of one row that are dropped."""
    if not case.capacity:
        return set()
    factor, minimum, drop = case.capacity
    limit = max(
        minimum, math.ceil(Fraction(str(factor)) * case.top_k * len(choices) / case.num_experts)
    )
    queue = [(token, slot) for slot in range(case.top_k) for token in choices]
    if drop == "score":
        queue.sort(
            key=lambda pair: -probabilities[pair[0]][choices[pair[0]][pair[1]]].float().item()
        )
    return {
        pair
        for e in range(case.num_experts)
        for pair in [(token, slot) for token, slot in queue if choices[token][slot] == e][limit:]
    }


def moe(case, w, x, segments):
    """The output, and for each row the two loss sums, the counts and what is dropped."""
    y, sums = torch.zeros_like(x), x.new_zeros(len(x), 2)
    counts = torch.zeros(len(x), case.num_experts, dtype=torch.long)
    dropped = torch.zeros(*segments.shape, case.top_k, dtype=torch.bool)
    for row, ids in enumerate(segments.tolist()):
        logits = {t: w["router.weight"] @ x[row, t] for t, id_ in enumerate(ids) if id_}
        scores = {
            t: z.softmax(0) if case.score == "softmax" else z.sigmoid() for t, z in logits.items()
        }
        probabilities = {t: s / s.sum() for t, s in scores.items()}
        choices = {t: choose(case, w, s) for t, s in scores.items()}
        late = over_capacity(case, choices, probabilities)

        for t, chosen in choices.items():
            token, total = x[row, t], 0
            weights = (
                scores[t][chosen]
                * case.scale
                / (scores[t][chosen].sum() if case.renormalize else 1)
            )
            for slot, e in enumerate(chosen):
                counts[row, e] += 1
                dropped[row, t, slot] = (t, slot) in late
                if (t, slot) not in late:
                    total = total + weights[slot] * expert(case, w, e, token)
            if case.shared:
                total = total + shared(case, w, token)
            if case.residual:
                routed, direct = linear(w, "mixer", token).softmax(0)
                total = routed * total + direct * module(w, "residual", token)
            y[row, t] = total
            sums[row, 1] += logits[t].exp().sum().log() ** 2

        runs = [list(run) for id_, run in groupby(range(len(ids)), ids.__getitem__) if id_]
        for tokens in filter(None, runs if case.scope == "document" else [list(choices)]):
            mean = sum(probabilities[t] for t in tokens) / len(tokens)
            for e in range(case.num_experts):
                f = sum(e in choices[t] for t in tokens) / len(tokens)
                sums[row, 0] += len(tokens) * case.num_experts * f * mean[e] / case.top_k
    return y, sums, counts, dropped
