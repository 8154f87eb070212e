"""The fast path's forward pass: one pre-norm decoder that GPT-2 and the Llama family both fit."""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from tiltlm_engine.models.blocks import Block
from tiltlm_engine.models.linear import Linear
from tiltlm_kernels.layers import rotated


class Attend(Protocol):
    positions: Tensor  # [T]

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor: ...


@dataclass(frozen=True)
class Rotation:
    cos: Tensor  # [T, 1, D]
    sin: Tensor  # the same, with its first half negated

    def __call__(self, x: Tensor) -> Tensor:
        return rotated(x, self.cos, self.sin)

    def back(self, grad: Tensor) -> Tensor:
        return torch.addcmul(grad * self.cos, grad.roll(grad.shape[2] // 2, 2), self.sin, value=-1)


@dataclass(frozen=True)
class Layer:
    attention_norm: Block
    qkv: Linear
    attention_out: Linear
    mlp_norm: Block
    mlp: Block
    scale: float
    window: int | None = None
    rotary: bool = False
    qk_norms: tuple[Block, Block] | None = None


@dataclass(frozen=True)
class Decoder:
    embedding: Tensor  # [V, H]
    layers: list[Layer]
    final_norm: Block
    heads: int
    kv_heads: int
    head_dim: int
    tied: bool  # whether the output embedding is the input's
    learned_positions: Tensor | None = None  # [positions, H]
    rotary_frequencies: Tensor | None = None  # [head_dim / 2] float32
    rotary_scale: float = 1.0

    @cached_property
    def windows(self) -> set[int | None]:
        return {layer.window for layer in self.layers}

    def hidden_states(self, tokens: Tensor, attention: Attend, wanted: Tensor | slice) -> Tensor:
        """Run `tokens` [T] into the cache. Gives the states, after the final norm, of those at `wanted`."""
        return self.embedded_states(self.embedding.index_select(0, tokens), attention, wanted)

    def embedded_states(self, inputs: Tensor, attention: Attend, wanted: Tensor | slice) -> Tensor:
        x = self.positioned(inputs, attention.positions)
        x = x.clone() if x is inputs else x
        turn = self.rotation(attention.positions)
        for number, layer in enumerate(self.layers):
            q, k, v = self.split_heads(layer.qkv(layer.attention_norm(x)))
            if layer.qk_norms:
                q, k = layer.qk_norms[0](q), layer.qk_norms[1](k)
            if turn and layer.rotary:
                q, k = turn(q), turn(k)
            attended = attention(number, q, k, v, layer.scale, layer.window)
            if layer is self.layers[-1]:  # the cache is complete, so the other tokens have done their part
                x, attended = x[wanted], attended[wanted]
                if not len(x):
                    return x
            x += layer.attention_out(attended)
            x += layer.mlp(layer.mlp_norm(x))
        return self.final_norm(x)

    def positioned(self, inputs: Tensor, positions: Tensor) -> Tensor:
        return inputs if self.learned_positions is None else inputs + self.learned_positions.index_select(0, positions)

    def split_heads(self, qkv: Tensor) -> tuple[Tensor, ...]:
        return qkv.view(qkv.shape[0], -1, self.head_dim).split_with_sizes([self.heads, self.kv_heads, self.kv_heads], 1)

    def rotation(self, positions: Tensor) -> Rotation | None:
        if self.rotary_frequencies is None:
            return None
        angles = positions[:, None, None].float() * self.rotary_frequencies  # [T, 1, D / 2]
        cos, sin = angles.cos() * self.rotary_scale, angles.sin() * self.rotary_scale
        cos, sin = (torch.cat(halves, 2).to(self.embedding.dtype) for halves in ((cos, cos), (-sin, sin)))
        return Rotation(cos, sin)
