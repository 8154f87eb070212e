"""A norm that follows another module, as at the end of Gemma's and OLMo's residual branches."""

from dataclasses import dataclass

from torch import Tensor

from tiltlm_engine.models.layers import Module
from tiltlm_kernels.layers import Backward, LayerOps, Norm


@dataclass(frozen=True)
class PostNorm:
    module: Module
    norm: Norm
    ops: LayerOps

    def __call__(self, x: Tensor) -> Tensor:
        return self.ops.add_norm(self.module(x), None, self.norm)[1]  # norm(module(x)), with no residual to add

    def vjp(self, x: Tensor) -> tuple[Tensor, Backward]:
        out, backward = self.module.vjp(x)
        _, normed, norm_backward = self.ops.add_norm_vjp(out, None, self.norm)
        return normed, lambda grad: backward(norm_backward(grad.contiguous(), None)[1])
