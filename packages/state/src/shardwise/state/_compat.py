"""What differs between the versions of torch that we support."""

import torch.distributed as dist

# 2.13 renames these two and warns about the old names; 2.11 has only the old ones.
all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
