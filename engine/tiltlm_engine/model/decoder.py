"""The fast path's forward pass: one pre-norm decoder that GPT-2 and the Llama family both fit."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from tiltlm_engine.model.attention import Attention

Block = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Layer:
    attention_norm: Block
    qkv: Block
    attention_out: Block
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
    learned_positions: Tensor | None = None  # [positions, H]
    rotary_frequencies: Tensor | None = None  # [head_dim / 2] float32
    rotary_scale: float = 1.0

    def hidden_states(self, tokens: Tensor, attention: Attention, wanted: Tensor) -> Tensor:
        """Run `tokens` [T] into the cache. Gives the states, after the final norm, of those at `wanted`."""
        x = self.embedding[tokens]
        if self.learned_positions is not None:
            x += self.learned_positions[attention.positions]
        turn = self._rotation(attention.positions)
        for number, layer in enumerate(self.layers):
            qkv = layer.qkv(layer.attention_norm(x)).view(len(x), -1, self.head_dim)
            q, k, v = qkv.split([self.heads, self.kv_heads, self.kv_heads], 1)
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

    def _rotation(self, positions: Tensor) -> Block | None:
        if self.rotary_frequencies is None:
            return None
        angles = positions[:, None, None].float() * self.rotary_frequencies  # [T, 1, D / 2]
        cos, sin = angles.cos() * self.rotary_scale, angles.sin() * self.rotary_scale
        cos, sin = (torch.cat(halves, 2).to(self.embedding.dtype) for halves in ((cos, cos), (-sin, sin)))
        return lambda x: torch.addcmul(x * cos, x.roll(self.head_dim // 2, 2), sin)
