"""The decoder's pass with a backward pass of its own. It needs no autograd, so it runs in inference mode."""

from collections.abc import Callable

import torch
from torch import Tensor

from tiltlm_engine.models.decoder import Decoder, Rotation
from tiltlm_engine.models.working_attention import WorkingAttention
from tiltlm_kernels.layers import Pullback


def traced_states(decoder: Decoder, inputs: Tensor, attention: WorkingAttention) -> tuple[Tensor, Pullback]:
    """The final states of embedded tokens [T, H], and the function that carries their gradient back to those."""
    x = decoder.positioned(inputs, attention.positions)
    rotation = decoder.rotation(attention.positions)
    residuals: list[tuple[Pullback, Pullback]] = []
    for number, layer in enumerate(decoder.layers):
        attend = _traced_attention(decoder, number, attention, rotation if layer.rotary else None)
        for norm, branch in ((layer.attention_norm, attend), (layer.mlp_norm, layer.mlp.traced)):
            normed, norm_back = norm.traced(x)
            added, branch_back = branch(normed)
            x = x + added
            residuals.append((branch_back, norm_back))
    states, final_back = decoder.final_norm.traced(x)

    def back(grad: Tensor) -> Tensor:
        grad = final_back(grad)
        for branch_back, norm_back in reversed(residuals):
            grad += norm_back(branch_back(grad))
        return grad

    return states, back


def _traced_attention(
    decoder: Decoder, number: int, attention: WorkingAttention, rotation: Rotation | None
) -> Callable[[Tensor], tuple[Tensor, Pullback]]:
    layer = decoder.layers[number]

    def attend(x: Tensor) -> tuple[Tensor, Pullback]:
        q, k, v = decoder.split_heads(layer.qkv(x))
        if layer.qk_norms:
            (q, q_back), (k, k_back) = layer.qk_norms[0].traced(q), layer.qk_norms[1].traced(k)
        if rotation:
            q, k = rotation(q), rotation(k)
        attended, attention_back = attention.traced(number, q, k, v, layer.scale, layer.window)

        def back(grad: Tensor) -> Tensor:
            grads = attention_back(layer.attention_out.back(grad))
            if rotation or layer.qk_norms:
                q_grad, k_grad, v_grad = decoder.split_heads(grads)
                if rotation:
                    q_grad, k_grad = rotation.back(q_grad), rotation.back(k_grad)
                if layer.qk_norms:
                    q_grad, k_grad = q_back(q_grad), k_back(k_grad)
                grads = torch.cat([q_grad, k_grad, v_grad], 1)
            return layer.qkv.back(grads.flatten(1))

        return layer.attention_out(attended), back

    return attend
