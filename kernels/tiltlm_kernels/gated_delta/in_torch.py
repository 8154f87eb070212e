"""The gated delta rule without Triton: in C where that is supported, and otherwise in torch operations."""

import torch
from torch import Tensor

from tiltlm_kernels import native
from tiltlm_kernels.gated_delta import L2_EPS, GatedDeltaParams, RecurrentCache, RecurrentMetadata, torch_ops
from tiltlm_kernels.layers import Backward
from tiltlm_kernels.matmul.in_c import BEST_ISA

MAX_C_DIM = 256  # the C kernel keeps a head's state on the stack


def gated_delta(
    x: Tensor, params: GatedDeltaParams, cache: RecurrentCache | None, metadata: RecurrentMetadata, isa: int = BEST_ISA
) -> Tensor:
    """See the package. `isa` is the C kernel's instruction set, as for the float32 matmul."""
    if not native.supports(x) or max(params.k_dim, params.v_dim) > MAX_C_DIM:
        return torch_ops.gated_delta(x, params, cache, metadata)
    x = x if x.stride(1) == 1 else x.contiguous()
    out = x.new_empty(len(x), params.num_v_heads * params.v_dim)
    tensors = [x, out, *params[:4], *(cache or (None, None)), metadata.rows, metadata.positions]
    sizes = [x.stride(0), *((cache.states.stride(0), cache.indices.stride(0)) if cache else (0, 0))]
    sizes += [params.num_k_heads, params.num_v_heads, params.k_dim, params.v_dim, len(params.conv_weight)]
    sizes += [metadata.updates_state, isa]
    for segments, count in [(None, metadata.num_decodes), *((y.contiguous(), len(y)) for y in metadata.segments)]:
        if count:
            native.call("gated_delta", [*tensors, segments], [count, *sizes], params.eps, L2_EPS)
    return out


def gated_delta_vjp(x: Tensor, params: GatedDeltaParams, metadata: RecurrentMetadata) -> tuple[Tensor, Backward]:
    """Runs whole texts without a cache. The backward pass runs them again under autograd, and gives float32."""

    def backward(grad: Tensor) -> Tensor:
        with torch.inference_mode(False), torch.enable_grad():
            # Autograd cannot save an inference tensor, but it can save a copy.
            copies = GatedDeltaParams._make(y.clone() if isinstance(y, Tensor) else y for y in params)
            leaf = x.detach().to(torch.float32, copy=True).requires_grad_()
            return torch.autograd.grad(torch_ops.gated_delta(leaf, copies, None, metadata), leaf, grad.float())[0]

    return gated_delta(x, params, None, metadata), backward
