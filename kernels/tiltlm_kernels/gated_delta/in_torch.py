"""The gated delta rule without Triton: in C where that is supported, and otherwise in torch operations."""

import torch
from torch import Tensor

from tiltlm_kernels.gated_delta import GatedDeltaParams, RecurrentCache, RecurrentMetadata, torch_ops
from tiltlm_kernels.layers import Backward


def gated_delta(
    x: Tensor, params: GatedDeltaParams, cache: RecurrentCache | None, metadata: RecurrentMetadata
) -> Tensor:
    return torch_ops.gated_delta(x, params, cache, metadata)


def gated_delta_vjp(x: Tensor, params: GatedDeltaParams, metadata: RecurrentMetadata) -> tuple[Tensor, Backward]:
    """Runs whole texts without a cache. The backward pass runs them again under autograd, and gives float32."""

    def backward(grad: Tensor) -> Tensor:
        with torch.inference_mode(False), torch.enable_grad():
            # Autograd cannot save an inference tensor, but it can save a copy.
            copies = GatedDeltaParams._make(y.clone() if isinstance(y, Tensor) else y for y in params)
            leaf = x.detach().to(torch.float32, copy=True).requires_grad_()
            return torch.autograd.grad(torch_ops.gated_delta(leaf, copies, None, metadata), leaf, grad.float())[0]

    return gated_delta(x, params, None, metadata), backward
