"""The attention kernel's tile sizes, by head size, dtype and GPU. They spill no register, and have not been timed."""

from typing import NamedTuple

import torch

from tiltlm_kernels.backends import GpuLimits, next_power_of_2

MIN_DOT_SIZE = 16  # the least size of a `tl.dot` operand


class KernelConfig(NamedTuple):
    block_m: int  # (token, query head) rows of one program
    block_n: int  # keys of one iteration
    num_warps: int
    num_stages: int  # Triton divides them between two dependent loads: of the block table, and of K and V


def tile_rows(group_size: int, dim: int, dtype: torch.dtype) -> int:
    """Returns the rows of a query tile. They do not depend on the GPU: where `block_m` is less, programs share it."""
    rows = MIN_DOT_SIZE if dim > 256 else 32 if dtype == torch.float32 else 128
    return max(next_power_of_2(group_size), rows)


def decode_config(group_size: int, dim: int, dtype: torch.dtype) -> KernelConfig:
    block_m = max(next_power_of_2(group_size), MIN_DOT_SIZE)
    if dtype == torch.float32 or dim > 128:
        return KernelConfig(block_m, MIN_DOT_SIZE if dim > 256 else 32, 8, 2)
    return KernelConfig(block_m, 64, 4, 5)


def prefill_config(group_size: int, dim: int, dtype: torch.dtype, gpu: GpuLimits, drafts: bool) -> KernelConfig:
    if dtype == torch.float32 or dim > 256:
        return KernelConfig(tile_rows(group_size, dim, dtype), MIN_DOT_SIZE, 8, 2)
    # From sm_90 on, tensor cores read K and V from shared memory, which leaves the registers for larger tiles.
    is_large = gpu.capability >= 90 and gpu.shared_memory >= 227 << 10
    if dim > 128:  # drafts also hold their own K and V in registers
        return KernelConfig(128 if is_large and not drafts else 64, 32, 8, 3)
    if is_large:
        return KernelConfig(128, 128 if dim <= 64 else 64, 8, 5)
    # Five stages prefetch twice as far as three, and are taken where two such programs fit a multiprocessor.
    if dim <= 64:
        return KernelConfig(64, 64, 4, 5)
    return KernelConfig(64, 32, 4, 5 if gpu.shared_memory >= 128 << 10 else 3)
