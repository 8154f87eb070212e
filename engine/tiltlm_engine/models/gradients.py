"""The decoder's pass with a backward pass of its own. It needs no autograd, so it runs in inference mode."""

from collections.abc import Callable
from functools import partial
from typing import Protocol

from torch import Tensor

from tiltlm_engine.models.decoder import Attend, Decoder
from tiltlm_kernels.layers import NormBack, Pullback, Rotation


class TracedAttend(Attend, Protocol):
    def traced(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None
    ) -> tuple[Tensor, Pullback]:
        """The way back gives the gradients of q, k and v side by side: [T, heads + 2 * kv heads, D]."""


def traced_states(decoder: Decoder, inputs: Tensor, attention: TracedAttend) -> tuple[Tensor, Pullback]:
    """The final states of embedded tokens [T, H], and the function that carries their gradient back to those."""
    x, added = decoder.positioned(inputs, attention.positions), None
    form, rotation = decoder.form, decoder.rotation(attention.positions)
    residuals: list[tuple[Pullback, NormBack]] = []
    for number, layer in enumerate(decoder.layers):
        branches: list[Callable[[Tensor], tuple[Tensor, Pullback]]] = [
            partial(_traced_attention, decoder, number, attention, rotation),
            partial(layer.mlp.traced, form=form),
        ]
        for norm, branch in zip((layer.attention_norm, layer.mlp_norm), branches, strict=True):
            x, normed, norm_back = form.traced_add_norm(x, added, norm)
            added, branch_back = branch(normed)
            residuals.append((branch_back, norm_back))
    _, states, final_back = form.traced_add_norm(x, added, decoder.final_norm)

    def back(grad: Tensor) -> Tensor:
        carried, grad = final_back(grad, None)
        for branch_back, norm_back in reversed(residuals):
            carried, grad = norm_back(branch_back(grad), carried)
        return carried

    return states, back


def _traced_attention(
    decoder: Decoder, number: int, attention: TracedAttend, rotation: Rotation | None, x: Tensor
) -> tuple[Tensor, Pullback]:
    layer, dtype = decoder.layers[number], decoder.form.gradient_dtype(x.dtype)
    (q, k, v), turn_back = decoder.form.traced_turned(layer.qkv(x), decoder.heads_of(layer, rotation))
    attended, attention_back = attention.traced(number, q, k, v, layer.scale, layer.window)

    def back(grad: Tensor) -> Tensor:
        return layer.qkv.back(turn_back(attention_back(layer.attention_out.back(grad, dtype))), dtype)

    return layer.attention_out(attended), back
