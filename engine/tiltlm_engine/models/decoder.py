"""The fast path's forward pass: one decoder that every family fits."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from tiltlm_engine.models.blocks import Block
from tiltlm_engine.models.steering import Steering
from tiltlm_kernels.attention import Scoring
from tiltlm_kernels.layers import Form, Heads, Norm, Rotation, Shift, Target


class Attend(Protocol):
    positions: Tensor  # [T]

    def target(self, layer: int) -> Target | None:
        """Where keys and values are to be stored as they are rotated, if it does not store them itself."""
        return None

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor: ...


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
