"""The decoder's pass with a backward pass of its own. It needs no autograd, so it runs in inference mode."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from tiltlm_engine.models.decoder import Attend, Decoder
from tiltlm_engine.models.steering import Steering
from tiltlm_kernels.layers import Norm, NormBack, Pullback, Rotation
from tiltlm_kernels.layers.torch_blocks import shifted


class TracedAttend(Attend, Protocol):
    def traced(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None
    ) -> tuple[Tensor, Pullback]:
        """The way back gives the gradients of q, k and v side by side: [T, heads + 2 * kv heads, D]."""


def traced_states(
    decoder: Decoder,
    inputs: Tensor,
    attention: TracedAttend,
    steering: Steering | None = None,
    watch: Callable[[int, Tensor, Tensor], object] | None = None,
) -> tuple[Tensor, Pullback]:
    """The final states of embedded tokens [T, H], and the function that carries their gradient back to those.

    On the way, `watch` is shown each block's number, its output once steered, and the gradient of that.
    """
    x, added = decoder.positioned(inputs, attention.positions), None
    form, rotation = decoder.form, decoder.rotation(attention.positions)

    def leave(block: int, x: Tensor, added: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor, NormBack]:
        """A block's output, and the norm that comes next."""
        shift = steering.shift(block, attention.positions) if steering and block >= 0 else None
        x, normed, norm_back = form.traced_add_norm(x, added, norm, shift)

        def back(grad: Tensor, carried: Tensor | None) -> tuple[Tensor, Tensor]:
            carried, grad = norm_back(grad, carried)
            if watch and block >= 0:
                watch(block, x, carried)
            if shift and steering and steering.ablates:
                carried = shifted(carried, shift, adds=False)
                grad = carried.to(grad.dtype)
            return carried, grad

        return x, normed, back

    residuals: list[tuple[Pullback, NormBack]] = []
    for number, layer in enumerate(decoder.layers):
        x, normed, norm_back = leave(number - 1, x, added, layer.attention_norm)
        added, branch_back = _traced_attention(decoder, number, attention, rotation, normed)
        residuals.append((branch_back, norm_back))
        x, normed, norm_back = form.traced_add_norm(x, added, layer.mlp_norm)
        added, branch_back = layer.mlp.traced(normed, form)
        residuals.append((branch_back, norm_back))
    _, states, final_back = leave(len(decoder.layers) - 1, x, added, decoder.final_norm)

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
