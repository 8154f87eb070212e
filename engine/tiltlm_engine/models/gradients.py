"""The decoder's pass with a backward pass of its own. It needs no autograd, so it runs in inference mode."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from tiltlm_engine.models.decoder import Attend, Decoder
from tiltlm_engine.models.steering import Steering
from tiltlm_kernels.attention import Scoring
from tiltlm_kernels.layers import Norm, NormBack, Pullback, Rotation
from tiltlm_kernels.layers.torch_blocks import shifted


class TracedAttend(Attend, Protocol):
    def traced(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> tuple[Tensor, Pullback]:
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
    form, rotations = decoder.form, decoder.rotations(attention.positions)

    def enter(after: int, x: Tensor, added: Tensor | None, norm: Norm | None) -> tuple[Tensor, Tensor, NormBack]:
        """The stream and a branch's input. The stream is the output of block `after`, unless that is negative."""
        shift = steering.shift(after, attention.positions) if steering and after >= 0 else None
        x, normed, norm_back = form.traced_add_norm(x, added, norm or decoder.final_norm, shift)

        def back(grad: Tensor, carried: Tensor | None) -> tuple[Tensor, Tensor]:
            if norm or carried is None:
                carried, grad = norm_back(grad, carried)
            else:
                grad = carried.add_(grad).to(grad.dtype)
            if watch and after >= 0:
                watch(after, x, carried)
            if shift and steering and steering.ablates:
                carried = shifted(carried, shift, adds=False)
                grad = carried.to(grad.dtype)
            return carried, grad

        return x, normed if norm else x, back

    backs: list[tuple[Pullback, NormBack, Pullback, NormBack]] = []
    for number, layer in enumerate(decoder.layers):
        x, normed, first_back = enter(number - 1, x, added, layer.attention_norm)
        attended, attention_back = _traced_attention(decoder, number, attention, rotations, normed)
        x, normed, second_back = enter(-1, x, None if decoder.parallel else attended, layer.mlp_norm)
        added, mlp_back = layer.mlp.traced(normed)
        added = added + attended if decoder.parallel else added
        backs.append((mlp_back, second_back, attention_back, first_back))
    _, states, final_back = enter(len(decoder.layers) - 1, x, added, decoder.final_norm)

    def back(grad: Tensor) -> Tensor:
        carried, grad = final_back(grad, None)
        for mlp_back, second_back, attention_back, first_back in reversed(backs):
            early = attention_back(grad) if decoder.parallel else None  # before `grad` is overwritten
            carried, grad = second_back(mlp_back(grad), carried)
            carried, grad = first_back(attention_back(grad) if early is None else early, carried)
        return carried if decoder.embedding_scale == 1 else carried * decoder.embedding_scale

    return states, back


def _traced_attention(
    decoder: Decoder, number: int, attention: TracedAttend, rotations: list[Rotation], x: Tensor
) -> tuple[Tensor, Pullback]:
    layer = decoder.layers[number]
    qkv, qkv_back = layer.qkv.traced(x)
    (q, k, v), turn_back = decoder.form.traced_turned(qkv, decoder.heads_of(layer, rotations))
    attended, attention_back = attention.traced(number, q, k, v, layer.scoring)
    out, out_back = layer.attention_out.traced(attended)
    return out, lambda grad: qkv_back(turn_back(attention_back(out_back(grad))))
