"""The fast path's decoder, which every family fits: its forward pass, and a backward pass for inputs only."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from tiltlm_engine.models.blocks import Block
from tiltlm_engine.models.steering import Steering
from tiltlm_kernels.attention import Scoring
from tiltlm_kernels.layers import Form, Heads, Norm, NormBack, Pullback, Rotation, Shift, Target
from tiltlm_kernels.layers.torch_blocks import shifted


class Attend(Protocol):
    positions: Tensor  # [T]

    def target(self, layer: int) -> Target | None:
        """Where keys and values are to be stored as they are rotated, if it does not store them itself."""
        return None

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor: ...


class TracedAttend(Attend, Protocol):
    def traced(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> tuple[Tensor, Pullback]:
        """The way back gives the gradients of q, k and v side by side: [T, heads + 2 * kv heads, D]."""


class Rotary(NamedTuple):
    frequencies: Tensor  # [head_dim / 2] float32
    scale: float


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm | None  # without one, a branch reads the residual stream as it is
    qkv: Block
    attention_out: Block
    mlp_norm: Norm | None
    mlp: Block
    scoring: Scoring
    rotary: int | None = None  # which of the decoder's
    qk_norms: tuple[Norm, Norm] | None = None  # of each head


@dataclass(frozen=True)
class Decoder:
    embedding: Tensor  # [V, H]
    layers: list[Layer]
    final_norm: Norm
    heads: int
    kv_heads: int
    head_dim: int
    tied: bool  # whether the logits come from the input's embedding, unscaled
    backend: str
    form: Form
    dtype: torch.dtype  # of the states and the cache
    learned_positions: Tensor | None = None  # [positions, H]
    rotaries: tuple[Rotary, ...] = ()
    parallel: bool = False  # the MLP reads the stream before attention has added to it
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float = 0.0

    @cached_property
    def windows(self) -> set[int | None]:
        return {layer.scoring.window for layer in self.layers}

    def hidden_states(
        self, tokens: Tensor, attention: Attend, wanted: Tensor | slice, steering: Steering | None = None
    ) -> Tensor:
        """Run `tokens` [T] into the cache. Gives the states, after the final norm, of those at `wanted`."""
        x, added, shift = self.positioned(self.embedded(tokens), attention.positions), None, None
        form, turns = self.form, self.rotations(attention.positions)
        for number, layer in enumerate(self.layers):
            x, normed = self._entering(x, added, layer.attention_norm, shift)
            q, k, v = form.turned(layer.qkv(normed), self.heads_of(layer, turns), attention.target(number))
            attended = attention(number, q, k, v, layer.scoring)
            if layer is self.layers[-1]:  # the cache is complete, so the other tokens have done their part
                x, attended = x[wanted], attended[wanted]
                if not len(x):
                    return x
            added = layer.attention_out(attended)
            x, normed = self._entering(x, None if self.parallel else added, layer.mlp_norm, None)
            added = layer.mlp(normed).add_(added) if self.parallel else layer.mlp(normed)
            if steering:
                shift = steering.shift(number, attention.positions, wanted if layer is self.layers[-1] else slice(None))
        return form.add_norm(x, added, self.final_norm, shift)[1]

    def embedded(self, tokens: Tensor) -> Tensor:
        return self.embedding.index_select(0, tokens).to(self.dtype)

    def positioned(self, inputs: Tensor, positions: Tensor) -> Tensor:
        """The first block's input. A token that pads a pass may stand at any position."""
        learned, inputs = self.learned_positions, inputs if self.embedding_scale == 1 else inputs * self.embedding_scale
        return inputs if learned is None else inputs + learned.index_select(0, positions.clamp(0, len(learned) - 1))

    def heads_of(self, layer: Layer, rotations: list[Rotation]) -> Heads:
        counts = [self.heads, self.kv_heads, self.kv_heads]
        return Heads(counts, self.head_dim, layer.qk_norms, None if layer.rotary is None else rotations[layer.rotary])

    def rotations(self, positions: Tensor) -> list[Rotation]:
        return [Rotation(positions[:, None, None] * own.frequencies, own.scale, self.dtype) for own in self.rotaries]

    def _entering(
        self, x: Tensor, added: Tensor | None, norm: Norm | None, shift: Shift | None
    ) -> tuple[Tensor, Tensor]:
        """The stream, and a branch's input. The sum and the shift are fused with a norm, so one is taken either way."""
        x, normed = self.form.add_norm(x, added, norm or self.final_norm, shift)
        return x, normed if norm else x


def traced_states(
    decoder: Decoder,
    inputs: Tensor,
    attention: TracedAttend,
    steering: Steering | None = None,
    watch: Callable[[int, Tensor, Tensor], object] | None = None,
) -> tuple[Tensor, Pullback]:
    """The final states of embedded tokens [T, H], and the function that carries their gradient back to those.

    It needs no autograd, so it runs in inference mode.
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
