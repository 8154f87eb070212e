"""A model of a decode step's time, by which the scheduler chooses how many speculative tokens to verify."""

from collections.abc import Iterator
from dataclasses import is_dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tiltlm_engine.kv_cache.cache import BLOCK_SIZE, KVCache
from tiltlm_engine.models.decoder import CausalLM
from tiltlm_engine.models.layers.linear import Linear
from tiltlm_engine.models.layers.moe import Experts, GroupedLinear
from tiltlm_engine.scheduler.speculation import StepCosts


class Machine(NamedTuple):
    """A nominal device. Its figures are in seconds, or for each second."""

    bandwidth: float  # bytes
    products: dict[str, float]  # multiply-adds, by the kind of weight
    attention: float  # multiply-adds
    step: float  # of the host, for each pass
    position: float  # of the host, for each further position that it samples
    verification: float  # on a GPU the host and the device no longer overlap
    max_rows: int
    max_tokens: int


# The products partly overlap the reading of the weights, so their rates are above a CPU's peak.
CPU = Machine(40e9, {"float32": 400e9, "16 bits": 500e9, "quantised": 1000e9}, 100e9, 1e-4, 1e-5, 1e-4, 4, 8)
GPU = Machine(2e12, {"float32": 20e12, "16 bits": 200e12, "quantised": 100e12}, 100e12, 0, 3e-4, 1e-3, 8, 32)


def estimate_costs(model: CausalLM, cache: KVCache) -> StepCosts:
    machine, shared_bytes, token = CPU if cache.memory.is_cpu else GPU, 0, 0.0
    slowdown = 2 if machine is CPU and torch.backends.cpu.get_cpu_capability() != "AVX512" else 1  # narrower vectors
    for linear, share in _linears([model.layers, model.lm_head]):
        if isinstance(weight := linear.weight, Tensor):
            kind, size = "float32" if weight.itemsize == 4 else "16 bits", weight.numel()
            nbytes = size * weight.itemsize
        else:
            kind, size, nbytes = "quantised", weight.inputs * weight.outputs, weight.nbytes
        # Each token reads experts of its own.
        token += share * (slowdown * size / machine.products[kind] + (share < 1) * nbytes / machine.bandwidth)
        shared_bytes += (share == 1) * nbytes
    layout = cache.layout
    full = [
        (spec, len(x)) for spec, x in zip(layout.group_specs, layout.groups, strict=True) if not spec.sliding_window
    ]
    return StepCosts(
        base=max(shared_bytes / machine.bandwidth + machine.step - machine.position, 0),
        token=token + machine.position,
        context_read=len(full) * cache.block_bytes / BLOCK_SIZE / machine.bandwidth,
        context_token=sum(2 * spec.num_heads * spec.head_dim * count for spec, count in full) / machine.attention,
        verification=machine.verification,
        max_rows=machine.max_rows,
        max_tokens=machine.max_tokens,
    )


def _linears(module: Any, share: float = 1) -> Iterator[tuple[Linear | GroupedLinear, float]]:
    """Each linear layer within a module, with the share of its weights that one token uses."""
    if isinstance(module, Linear | GroupedLinear):
        yield module, share
    elif isinstance(module, list) or is_dataclass(module):
        share = module.top_k / module.num_experts if isinstance(module, Experts) else share
        for part in module if isinstance(module, list) else vars(module).values():
            yield from _linears(part, share)
