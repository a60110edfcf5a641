"""flash-linear-attention's kernels, on a GPU that has them. They have not been run."""

from importlib import import_module
from importlib.util import find_spec

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwise.layers._recurrent.chunked import Recurrence

# Looked up here, as the compiler can't trace the search.
_INSTALLED = find_spec("fla") is not None


def has_kernels(v: Tensor) -> bool:
    return v.is_cuda and v.itemsize == 2 and _INSTALLED


@torch.compiler.disable  # type: ignore[untyped-decorator]
def recur_by_kernels(inputs: Recurrence, begins: Tensor) -> Tensor:
    """The outputs of `recur` on full rows without a cache. The host waits for the boundaries."""
    q, k, v, log_decay, rate = inputs
    q, k = (x.to(v.dtype).repeat_interleave(v.shape[2] // k.shape[2], dim=2) for x in (q, k))
    tensors = {"q": q, "k": k, "v": v, "g": log_decay.float()}
    if rate is None:
        kernel = import_module("fla.ops.simple_gla").chunk_simple_gla
    else:
        kernel = import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule
        tensors["beta"] = rate.to(v.dtype)
    bounds = F.pad(begins.flatten(), (0, 1), value=True).nonzero()[:, 0]
    in_one_row = {name: x.flatten(0, 1)[None].contiguous() for name, x in tensors.items()}
    y: Tensor = kernel(**in_one_row, scale=1.0, cu_seqlens=bounds)[0]
    return y.view(v.shape)
