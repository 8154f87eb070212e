"""Fused sampling: tensors in, tensors out. docs/kernels.md states the contract."""

from tiltlm_kernels.bias import BiasRows
from tiltlm_kernels.sampling import sample, sample_pair

__all__ = ["BiasRows", "sample", "sample_pair"]
