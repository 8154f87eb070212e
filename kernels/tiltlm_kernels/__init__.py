"""The public API of the fused sampling kernels. docs/kernels.md states the contract."""

from tiltlm_kernels.sampling import sample, sample_pair
from tiltlm_kernels.sampling.bias import BiasRows

__all__ = ["BiasRows", "sample", "sample_pair"]
