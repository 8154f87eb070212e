"""The layers that only Gemma 4 has."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from tiltlm_engine.models.decoder import PairBackward
from tiltlm_engine.models.forward_batch import ForwardBatch
from tiltlm_engine.models.layers import Context, Module
from tiltlm_engine.models.layers.linear import Linear
from tiltlm_engine.models.layers.moe import Experts
from tiltlm_kernels.layers import Backward, LayerOps, Norm


@dataclass(frozen=True)
class ValueNorm:
    """A QKV projection whose value heads get an RMSNorm. If it has no v, the values are its keys."""

    qkv_proj: Module
    qk_width: int
    v_width: int
    norm: Norm
    ops: LayerOps

    def __call__(self, x: Tensor) -> Tensor:
        qkv = self.qkv_proj(x)
        v = self.ops.add_norm(self._value_heads(qkv), None, self.norm)[1]
        return torch.cat([qkv[:, : self.qk_width], v.view(len(x), -1)], 1)

    def vjp(self, x: Tensor) -> tuple[Tensor, Backward]:
        qkv, qkv_backward = self.qkv_proj.vjp(x)
        _, v, norm_backward = self.ops.add_norm_vjp(self._value_heads(qkv), None, self.norm)

        def backward(grad: Tensor) -> Tensor:
            qkv_grad = F.pad(grad[:, : self.qk_width], (0, qkv.shape[1] - self.qk_width))
            qkv_grad[:, -self.v_width :] += norm_backward(self._value_heads(grad), None)[1].view(len(x), -1)
            return qkv_backward(qkv_grad)

        return torch.cat([qkv[:, : self.qk_width], v.view(len(x), -1)], 1), backward

    def _value_heads(self, qkv: Tensor) -> Tensor:
        return qkv[:, -self.v_width :].contiguous().view(-1, len(self.norm.weight))


@dataclass(frozen=True, eq=False)
class SharedKV:
    """The `qkv_hook`s by which later layers get one layer's k and v, before its K norm and RoPE.

    Those layers read its cache too. They need k and v only for tokens that are not in that, such as drafts.
    """

    q_width: int

    def keep(self, qkv: Tensor, context: Context) -> tuple[Tensor, Backward]:
        context[self] = qkv[:, self.q_width :], (later_grads := list[Tensor]())

        def backward(grad: Tensor) -> Tensor:
            for later_grad in later_grads:
                grad[:, self.q_width :] += later_grad
            return grad

        return qkv, backward

    def reuse(self, q: Tensor, context: Context) -> tuple[Tensor, Backward]:
        kv, later_grads = context[self]

        def backward(grad: Tensor) -> Tensor:
            later_grads.append(grad[:, self.q_width :])
            return grad[:, : self.q_width].contiguous()

        return torch.cat([q, kv], 1), backward


@dataclass(frozen=True)
class ScaledExperts:
    """Experts whose input is multiplied by a norm's weight, unlike their router's."""

    router: Module
    experts: Experts
    weight: Tensor  # [H]

    def __call__(self, x: Tensor) -> Tensor:
        return self.experts(x * self.weight, self.router(x))

    def vjp(self, x: Tensor) -> tuple[Tensor, Backward]:
        logits, router_backward = self.router.vjp(x)
        out, experts_backward = self.experts.vjp(x * self.weight, logits)

        def backward(grad: Tensor) -> Tensor:
            x_grad, logits_grad = experts_backward(grad)
            return x_grad * self.weight + router_backward(logits_grad)

        return out, backward


@dataclass(frozen=True)
class DenseAndExperts:
    """The sum of a dense MLP and of experts. Its input is normed, but has not been multiplied by a norm's weight."""

    dense: Module
    experts: Module
    dense_weight: Tensor  # [H]

    def __call__(self, x: Tensor) -> Tensor:
        return self.dense(x * self.dense_weight).add_(self.experts(x))

    def vjp(self, x: Tensor) -> tuple[Tensor, Backward]:
        (dense, dense_backward), (sparse, experts_backward) = self.dense.vjp(x * self.dense_weight), self.experts.vjp(x)
        return dense + sparse, lambda grad: dense_backward(grad) * self.dense_weight + experts_backward(grad)


@dataclass(frozen=True)
class ResidualScale:
    """An `Epilogue` that scales a layer's output. The branch's share of the scale is in its last norm's weight."""

    scale: Tensor  # [1] float32

    def __call__(
        self, residual: Tensor, branch: Tensor, context: Context, keep: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        return residual.mul_(self.scale), branch

    def vjp(self, residual: Tensor, branch: Tensor, context: Context) -> tuple[Tensor, Tensor, PairBackward]:
        return residual.clone().mul_(self.scale), branch, lambda residual_grad, grad: (residual_grad * self.scale, grad)


@dataclass(frozen=True, eq=False)
class PerLayerEmbedding:
    """Makes each layer's own input for each token, [T, layers, width], from a table and from its embedding."""

    table: Tensor  # [V, layers * width]
    projection: Module
    norm: Norm
    width: int
    ops: LayerOps

    def __call__(self, batch: ForwardBatch, embeds: Tensor) -> Tensor:
        projected = self.ops.add_norm(self.projection(embeds).view(-1, self.width), None, self.norm)[1]
        rows = self.table.index_select(0, batch.input_ids).view(-1, self.width)
        return projected.add_(rows, alpha=self.width**0.5).mul_(0.5**0.5).view(len(embeds), -1, self.width)


@dataclass(frozen=True)
class PerLayerInput:
    """An `Epilogue` with a third residual branch, which gates the layer's own input; and then a `ResidualScale`."""

    embedding: PerLayerEmbedding
    layer: int
    gate_proj: Linear
    out_proj: Module
    scale: Tensor

    def __call__(
        self, residual: Tensor, branch: Tensor, context: Context, keep: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        inputs = context[self.embedding][:, self.layer]
        gated = self.gate_proj(residual.add_(branch), gelu=True).mul_(inputs if keep is None else inputs[keep])
        return residual.mul_(self.scale), self.out_proj(gated)

    def vjp(self, residual: Tensor, branch: Tensor, context: Context) -> tuple[Tensor, Tensor, PairBackward]:
        """The layer's own input counts as a constant, since no steering vector changes it."""
        residual, inputs = residual + branch, context[self.embedding][:, self.layer]
        gate, gelu_backward = self.embedding.ops.gelu_vjp(self.gate_proj(residual))
        branch, out_backward = self.out_proj.vjp(gate * inputs)

        def backward(residual_grad: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
            total = residual_grad * self.scale + self.gate_proj.backward(gelu_backward(out_backward(grad) * inputs))
            return total, total.to(grad.dtype)

        return residual.mul_(self.scale), branch, backward
