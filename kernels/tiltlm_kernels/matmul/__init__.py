"""Linear layers in our C, in oneDNN or in torch. Only this module uses `torch.ops.mkldnn`, which is not public."""

import os
import platform

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from tiltlm_kernels.backends import load_backend
from tiltlm_kernels.huge_pages import HugePages
from tiltlm_kernels.matmul import in_c
from tiltlm_kernels.quantised import QuantisedWeight, quantiser
from tiltlm_kernels.quantised import in_torch as quantised_in_torch

Weight = Tensor | QuantisedWeight
PACKED_ROWS = 32  # the batch that a weight's layout is chosen for; it serves any other too
HAS_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine().lower() in ("x86_64", "amd64")

# oneDNN builds a kernel of about 0.6 MB for each shape, in torch's own operations too. It and torch each cache 1,024,
# and have no API for the limit: they read these variables at the process's first oneDNN operation.
for _variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_variable, "256")


def linear(x: Tensor, weight: Weight, bias: Tensor | None = None, gelu: bool = False, out_f32: bool = False) -> Tensor:
    """Returns x @ weight.T + bias for a plain, packed or quantised weight. `gelu` fuses the tanh GELU after it."""
    if has_torch_function((x,)):  # so that `tiltlm bench` sees each matmul
        return handle_torch_function(linear, (x,), x, weight, bias, gelu, out_f32)
    if isinstance(weight, QuantisedWeight):
        if x.shape[1] != weight.inputs:
            raise ValueError(f"x must have width {weight.inputs}, not {x.shape[1]}")
        ops = quantised_in_torch if weight.backend == "torch" else load_backend(weight.backend, x.device, "quantised")
        return ops.linear(x, weight, bias, gelu, out_f32)
    if weight.ndim > 2:  # packed for the C kernels
        return in_c.linear(x, weight, bias, gelu, out_f32)
    if weight.is_mkldnn:
        # oneDNN builds a kernel for each batch size, so sizes are rounded up: four per doubling, at most 16 apart.
        padding = -len(x) % min(1 << max(len(x).bit_length() - 3, 0), 16)
        padded, op = F.pad(x, (0, 0, 0, padding)) if padding else x, torch.ops.mkldnn._linear_pointwise
        out = op(padded, weight, bias, *(("gelu", [], "tanh") if gelu else ("none", [], "")))[: len(x)]
    else:
        out = F.gelu(F.linear(x, weight, bias), approximate="tanh") if gelu else F.linear(x, weight, bias)
    return out.float() if out_f32 else out


def pack_weight(weight: Tensor, huge_pages: HugePages | None = None) -> Tensor:
    """Returns the weight in the fastest layout for this device: our C's, oneDNN's, or plain."""
    large = weight.numel() > in_c.SMALL_WEIGHT  # a small weight is worth neither huge pages nor a oneDNN kernel
    if in_c.supports(weight):
        return huge_pages.copy(in_c.pack(weight)) if huge_pages and large else in_c.pack(weight).contiguous()
    has_dtype = weight.dtype == torch.float32 or (weight.dtype == torch.bfloat16 and cpu_has_bfloat16())
    if large and weight.is_cpu and HAS_ONEDNN and has_dtype:
        return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), PACKED_ROWS)
    return weight.contiguous()


def sliceable_weight(weight: Weight, backend: str, huge_pages: HugePages) -> Weight:
    """Returns a packed weight in a layout that this backend can read by ranges of outputs, as experts need."""
    if isinstance(weight, QuantisedWeight):
        return weight
    if weight.is_mkldnn:  # its layout is opaque, so on a CPU with AMX too the C kernel takes over
        weight = weight.to_dense()
        return huge_pages.copy(in_c.pack(weight)) if backend == "torch" and in_c.can_multiply(weight) else weight
    return in_c.unpack(weight).contiguous() if backend == "triton" and weight.ndim > 2 else weight


def transpose_weight(weight: Weight) -> Weight:
    """Returns the weight for the backward pass. A packed layout serves one direction, so that is a second copy."""
    if isinstance(weight, QuantisedWeight):
        return quantiser.transpose(weight)
    if weight.ndim > 2:  # packed for the C kernels
        return pack_weight(in_c.unpack(weight).T)
    return pack_weight(weight.to_dense().T) if weight.is_mkldnn else weight.T


def cpu_has_bfloat16() -> bool:
    """Whether this CPU multiplies bfloat16 natively, rather than by emulation."""
    return HAS_ONEDNN and (torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())
