"""The int8 KV cache, which only the C kernels write.

One head of a token's K or V is D levels and then the two bytes of their bfloat16 scale, the low one first. So a token
is copied as in any other cache.
"""

import torch
from torch import Tensor

SCALE_BYTES = 2


def stored_dim(head_dim: int, dtype: torch.dtype) -> int:
    """Returns the elements that a cache of this dtype stores for one head of a token's K or V."""
    return head_dim + SCALE_BYTES if dtype == torch.int8 else head_dim


def to_float(stored: Tensor) -> Tensor:
    """Converts [..., stored dim] of any cache to float32 [..., D]."""
    if stored.dtype != torch.int8:
        return stored.float()
    scales = stored[..., -SCALE_BYTES:].clone(memory_format=torch.contiguous_format).view(torch.bfloat16)
    return stored[..., :-SCALE_BYTES] * scales.float()
