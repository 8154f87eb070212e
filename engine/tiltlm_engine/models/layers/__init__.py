"""The layers that families share. Each `vjp` also returns a backward pass to its input, but not to its weights."""

from typing import Protocol

from torch import Tensor

from tiltlm_kernels.layers import Backward


class Module(Protocol):
    def __call__(self, x: Tensor) -> Tensor: ...  # any layer's forward pass, on each token of x [T, features] alone

    def vjp(self, x: Tensor) -> tuple[Tensor, Backward]: ...  # the output, and a map from its gradient to x's
