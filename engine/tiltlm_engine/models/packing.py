"""Gives a transformers model the engine's matrix products, which some CPUs run several times as fast."""

from typing import Any

import torch
from torch import Tensor

from tiltlm_engine.models.linear import Linear, Placing


def pack_products(model: Any) -> Any:
    """Alters the model, so it is only for our own. Layers keep their weights, which some models read."""
    from transformers.pytorch_utils import Conv1D

    for module in model.modules():
        if type(module) in (torch.nn.Linear, Conv1D) and module.weight.is_cpu:
            weight = module.weight.T if type(module) is Conv1D else module.weight
            linear = Linear(weight.detach(), module.bias, Placing(weight.device, weight.dtype))

            def forward(x: Tensor, linear: Linear = linear) -> Tensor:
                return linear(x.reshape(-1, x.shape[-1])).unflatten(0, x.shape[:-1])

            module.forward = forward
    return model
