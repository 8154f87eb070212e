"""Shares the matrices of a transformers model that is on the GPU already, so that the card holds each of them once.

A fused matrix, such as QKV, needs its parts to be adjacent. Their parameters therefore become views of it.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import Parameter


def is_shareable(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether an engine on that device, in that dtype, can multiply by this weight as it is. A CPU packs a copy."""
    is_in_place = (tensor.device, tensor.dtype) == (torch.empty(0, device=device).device, dtype)  # "cuda" gets an index
    return device.type != "cpu" and type(tensor) is Parameter and is_in_place


def share_matrix(parameters: Sequence[Tensor], transform: Callable[[Tensor], Tensor]) -> Tensor:
    """Returns `transform` of the parameters' concatenated rows, in the same memory unless `transform` copies them."""
    if (fused := _as_one_view(parameters)) is not None:
        matrix = transform(fused)
    else:
        with torch.inference_mode(parameters[0].is_inference()):  # a model that can be trained must stay so
            fused = torch.cat([x.detach() for x in parameters])
            rows = fused.split([len(x) for x in parameters])
        # A parameter that is a view of something larger stays one, since its owner may write through that.
        if (matrix := transform(fused)) is fused and all(map(_owns_its_memory, parameters)):
            for parameter, part in zip(parameters, rows, strict=True):
                parameter.data = part
    return matrix if matrix.T.is_contiguous() else matrix.contiguous()  # cuBLAS takes either layout


def _as_one_view(parameters: Sequence[Tensor]) -> Tensor | None:
    """Returns the concatenation without a copy, if there is only one part or an earlier engine made them adjacent."""
    first, end = parameters[0].detach(), parameters[0].storage_offset()
    if len(parameters) == 1:
        return first
    for x in parameters:
        if x.untyped_storage() is not first.untyped_storage() or x.storage_offset() != end or not x.is_contiguous():
            return None
        end += x.numel()
    return first.as_strided((sum(map(len, parameters)), first.shape[1]), (first.shape[1], 1))


def _owns_its_memory(parameter: Tensor) -> bool:
    return parameter.is_contiguous() and parameter.untyped_storage().nbytes() == parameter.nbytes
