"""The draw in C, for rows that are greedy or have a top-k of at most 256."""

import torch
from torch import Tensor

from tiltlm_kernels import native
from tiltlm_kernels.sampling.bias import BiasRows
from tiltlm_kernels.sampling.settings import Sampling

NOT_DRAWN = -2


def takes(logits: Tensor, bias: BiasRows) -> bool:
    return native.takes(logits) and bias.table.dtype == torch.float32


def sample(logits: Tensor, uniform: Tensor, bias: BiasRows, sampling: Sampling) -> Tensor:
    """Other rows get NOT_DRAWN. The arguments are as `sampling.sample` leaves them: checked, typed and contiguous."""
    ids = torch.empty(len(logits), dtype=torch.int64, device=logits.device)
    tensors = [logits, uniform, bias.table, bias.rows, bias.scale, bias.once, bias.used, bias.allowed, *sampling, ids]
    native.call("draw", tensors, [*logits.shape, logits.stride(0), bias.table.stride(0), bias.rows.shape[1]])
    return ids
