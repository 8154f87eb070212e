"""The mixture-of-experts feed-forward layer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from tiltlm_engine.models.layers import Module
from tiltlm_kernels.backends import load_backend
from tiltlm_kernels.huge_pages import HugePages
from tiltlm_kernels.layers import Backward, LayerOps
from tiltlm_kernels.matmul import sliceable_weight
from tiltlm_kernels.moe import ALIGNMENT, Activation, MoEOps, Routing
from tiltlm_kernels.moe.torch_ops import route_backward


class Loader(Protocol):
    """What `Experts` needs of a `WeightLoader`."""

    @property
    def device(self) -> torch.device: ...
    @property
    def dtype(self) -> torch.dtype: ...
    @property
    def backend(self) -> str: ...
    @property
    def huge_pages(self) -> HugePages: ...
    @property
    def ops(self) -> LayerOps: ...
    def matrix(self, name: str, read: Callable[[], Tensor]) -> Any: ...


@dataclass
class GroupedLinear:
    """One linear layer for each expert."""

    weight: Any  # [E * outputs, inputs]; or, until the first call, a function that quantises it given that call's input
    bias: Tensor | None  # [E, outputs]
    dtype: torch.dtype
    ops: MoEOps

    def __call__(self, x: Tensor, starts: Tensor, tokens: Tensor | None = None) -> Tensor:
        if callable(self.weight):
            self.weight = self.weight(x)
        return self.ops.grouped_linear(x, self.weight, self.bias, starts, tokens)

    def backward(self, grad: Tensor, starts: Tensor, tokens: Tensor | None = None) -> Tensor:
        """grad @ each row's expert's weight, in the gradient's dtype. It reads the weights where they lie."""
        if self.dtype != torch.float16:
            return self.ops.grouped_linear(grad, self.weight, None, starts, tokens, transposed=True)
        scale = grad.abs().amax(1, keepdim=True).clamp_(min=1e-30)  # gradients underflow in float16
        out = self.ops.grouped_linear((grad / scale).half(), self.weight, None, starts, tokens, transposed=True)
        return out * (scale if tokens is None else scale.index_select(0, tokens))


@dataclass(frozen=True)
class Experts:
    """E gated MLPs. A token's output is the weighted sum of the `top_k` that its router logits favour."""

    gate_up_proj: GroupedLinear
    down_proj: GroupedLinear
    num_experts: int
    top_k: int
    activation: Activation
    renormalise: bool  # a token's routing weights sum to 1
    expert_scales: Tensor | None  # [E] float32, which multiply them after that
    ops: MoEOps
    grad_dtype: torch.dtype

    @classmethod
    def load(
        cls,
        loader: Loader,
        name: str,
        read_gate_up: Callable[[], Tensor],
        read_down: Callable[[], Tensor],
        num_experts: int,
        top_k: int,
        *,
        activation: Activation,
        renormalise: bool = True,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        expert_scales: Tensor | None = None,
    ) -> "Experts":
        """The readers return [E, 2 I, H], with the gate's rows first, and [E, H, I]. The biases lack the last size."""
        ops: Any = load_backend(loader.backend, loader.device, "moe")

        def load_linear(part: str, read: Callable[[], Tensor], bias: Tensor | None) -> GroupedLinear:
            weight = loader.matrix(f"{name}.{part}", lambda: read().flatten(0, 1))
            weight = weight if callable(weight) else sliceable_weight(weight, loader.backend, loader.huge_pages)
            bias = None if bias is None else bias.to(loader.device, loader.dtype).contiguous()
            return GroupedLinear(weight, bias, loader.dtype, ops)

        # H is padded to ALIGNMENT and I to half of it. The added channels of I are 0 after any activation.
        def pad_gate_up(x: Tensor) -> Tensor:
            return _pad(x.unflatten(1, (2, -1)), 2, ALIGNMENT // 2).flatten(1, 2)

        gate_up_bias = None if gate_up_bias is None else pad_gate_up(gate_up_bias)
        down_bias = None if down_bias is None else _pad(down_bias, 1, ALIGNMENT)
        gate_up = load_linear("gate_up_proj", lambda: pad_gate_up(read_gate_up()), gate_up_bias)
        down = load_linear("down_proj", lambda: _pad(_pad(read_down(), 1, ALIGNMENT), 2, ALIGNMENT // 2), down_bias)
        scales = None if expert_scales is None else expert_scales.to(loader.device, torch.float32).contiguous()
        grad_dtype = loader.ops.gradient_dtype(loader.dtype)
        return cls(gate_up, down, num_experts, top_k, activation, renormalise, scales, ops, grad_dtype)

    def __call__(self, x: Tensor, router_logits: Tensor, shared: Tensor | None = None) -> Tensor:
        """`router_logits` is [T, >= E]. `shared` [T, H] is added to the output, times the sigmoid of column E."""
        return self._forward(x, router_logits, shared)[0]

    def vjp(
        self, x: Tensor, router_logits: Tensor, shared: Tensor | None = None
    ) -> tuple[Tensor, Callable[[Tensor], tuple[Tensor, Tensor]]]:
        """Returns the output, and a map from its gradient to those of x and of `router_logits`."""
        out, routing, gate_up, y = self._forward(x, router_logits, shared)
        width, starts = x.shape[1], routing.starts

        def backward(grad: Tensor) -> tuple[Tensor, Tensor]:
            grad = grad.to(self.grad_dtype)
            weights_grad = (y[:, :width][routing.rows] * grad[:, None].float()).sum(2)
            logits_grad = route_backward(router_logits, routing, self.renormalise, weights_grad)
            if shared is not None:
                gate = router_logits[:, self.num_experts].float().sigmoid()
                logits_grad[:, self.num_experts] = (shared * grad.float()).sum(1) * gate * (1 - gate)
            # An expert's backward pass is linear in the gradient, so the routing weights can be applied last.
            grad = self.ops.activate(gate_up, self.activation, self.down_proj.backward(grad, starts, routing.tokens))
            x_grad = self.ops.weighted_sum(self.gate_up_proj.backward(grad, starts), routing, width)
            return x_grad, logits_grad.to(self.grad_dtype)

        return out, backward

    def _forward(self, x: Tensor, logits: Tensor, shared: Tensor | None) -> tuple[Tensor, Routing, Tensor, Tensor]:
        """Returns the output, and what the backward pass needs: the routing and the two products."""
        routing = self.ops.route(logits, self.num_experts, self.top_k, self.renormalise, self.expert_scales)
        gate_up = self.gate_up_proj(x, routing.starts, routing.tokens)
        y = self.down_proj(self.ops.activate(gate_up, self.activation), routing.starts)
        gates = None if shared is None else logits[:, self.num_experts]
        return self.ops.weighted_sum(y, routing, x.shape[1], shared, gates), routing, gate_up, y


@dataclass(frozen=True)
class MoE:
    router: Module  # gives the experts' logits, and in column E that of the shared expert's sigmoid gate
    experts: Experts
    shared_expert: Module | None = None  # every token goes through it

    def __call__(self, x: Tensor) -> Tensor:
        return self.experts(x, self.router(x), self.shared_expert(x) if self.shared_expert else None)

    def vjp(self, x: Tensor) -> tuple[Tensor, Backward]:
        logits, router_backward = self.router.vjp(x)
        shared, shared_backward = self.shared_expert.vjp(x) if self.shared_expert else (None, None)
        out, experts_backward = self.experts.vjp(x, logits, shared)

        def backward(grad: Tensor) -> Tensor:
            x_grad, logits_grad = experts_backward(grad)
            x_grad += router_backward(logits_grad)
            if shared_backward:
                x_grad += shared_backward(grad * logits[:, self.experts.num_experts, None].to(grad.dtype).sigmoid())
            return x_grad

        return out, backward


def _pad(x: Tensor, dim: int, multiple: int) -> Tensor:
    """Appends zeros along `dim` up to a multiple. If there are none to append, it makes no copy."""
    padding = -x.shape[dim] % multiple
    return F.pad(x, (0, 0) * (x.ndim - 1 - dim) + (0, padding)) if padding else x
