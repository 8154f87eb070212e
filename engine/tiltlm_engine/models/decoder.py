"""The fast path's forward pass: one pre-norm decoder that GPT-2 and the Llama family both fit."""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from tiltlm_engine.models.blocks import Mlp
from tiltlm_engine.models.linear import Linear
from tiltlm_engine.models.steering import Steering
from tiltlm_kernels.backends import load_backend
from tiltlm_kernels.layers import Form, Heads, Norm, Rotation, Target


class Attend(Protocol):
    positions: Tensor  # [T]

    def target(self, layer: int) -> Target | None:
        """Where keys and values are to be stored as they are rotated, if it does not store them itself."""
        return None

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor: ...


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    qkv: Linear
    attention_out: Linear
    mlp_norm: Norm
    mlp: Mlp
    scale: float
    window: int | None = None
    rotary: bool = False
    qk_norms: tuple[Norm, Norm] | None = None


@dataclass(frozen=True)
class Decoder:
    embedding: Tensor  # [V, H]
    layers: list[Layer]
    final_norm: Norm
    heads: int
    kv_heads: int
    head_dim: int
    tied: bool  # whether the output embedding is the input's
    backend: str
    dtype: torch.dtype  # of the states and the cache
    learned_positions: Tensor | None = None  # [positions, H]
    rotary_frequencies: Tensor | None = None  # [head_dim / 2] float32
    rotary_scale: float = 1.0

    @cached_property
    def form(self) -> Form:
        return load_backend(self.backend, self.embedding.device, "layers")

    @cached_property
    def windows(self) -> set[int | None]:
        return {layer.window for layer in self.layers}

    def hidden_states(
        self, tokens: Tensor, attention: Attend, wanted: Tensor | slice, steering: Steering | None = None
    ) -> Tensor:
        """Run `tokens` [T] into the cache. Gives the states, after the final norm, of those at `wanted`."""
        x, added, shift = self.positioned(self.embedded(tokens), attention.positions), None, None
        form, turn = self.form, self.rotation(attention.positions)
        for number, layer in enumerate(self.layers):
            x, normed = form.add_norm(x, added, layer.attention_norm, shift)
            q, k, v = form.turned(layer.qkv(normed), self.heads_of(layer, turn), attention.target(number))
            attended = attention(number, q, k, v, layer.scale, layer.window)
            if layer is self.layers[-1]:  # the cache is complete, so the other tokens have done their part
                x, attended = x[wanted], attended[wanted]
                if not len(x):
                    return x
            x, normed = form.add_norm(x, layer.attention_out(attended), layer.mlp_norm)
            added = layer.mlp(normed, form)
            if steering:
                shift = steering.shift(number, attention.positions, wanted if layer is self.layers[-1] else slice(None))
        return form.add_norm(x, added, self.final_norm, shift)[1]

    def embedded(self, tokens: Tensor) -> Tensor:
        return self.embedding.index_select(0, tokens).to(self.dtype)

    def positioned(self, inputs: Tensor, positions: Tensor) -> Tensor:
        """A token that pads a pass may stand at any position."""
        learned = self.learned_positions
        return inputs if learned is None else inputs + learned.index_select(0, positions.clamp(0, len(learned) - 1))

    def heads_of(self, layer: Layer, rotation: Rotation | None) -> Heads:
        counts = [self.heads, self.kv_heads, self.kv_heads]
        return Heads(counts, self.head_dim, layer.qk_norms, rotation if layer.rotary else None)

    def rotation(self, positions: Tensor) -> Rotation | None:
        if self.rotary_frequencies is None:
            return None
        return Rotation(positions[:, None, None] * self.rotary_frequencies, self.rotary_scale, self.dtype)
