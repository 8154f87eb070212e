"""The frequencies of rotary position embeddings. Each is called once a pass, and gives that pass's angles."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tiltlm_engine.models.forward_batch import ForwardBatch
from tiltlm_kernels.layers import Rope, rope_angles


@dataclass(frozen=True, eq=False)
class RotaryEmbedding:
    inv_freq: Tensor  # [head_dim / 2] float32; 0 for dimensions that do not rotate
    scale: Tensor | None  # the same shape; 1 for those

    def __call__(self, batch: ForwardBatch, embeds: Tensor) -> Rope:
        return Rope(rope_angles(batch.positions, self.inv_freq), self.scale, embeds.dtype)


@dataclass(frozen=True, eq=False)
class LongRope(RotaryEmbedding):
    """A sequence of more than `short_len` tokens has other frequencies, at all of its positions."""

    long_inv_freq: Tensor
    short_len: int

    def __call__(self, batch: ForwardBatch, embeds: Tensor) -> Rope:
        uses_long = batch.kv_cache.uses_long_rope if batch.kv_cache else batch.query_tiles[0][:, 1] > self.short_len
        inv_freq = torch.where(uses_long.index_select(0, batch.slots)[:, None, None], self.long_inv_freq, self.inv_freq)
        return Rope(batch.positions[:, None, None] * inv_freq, self.scale, embeds.dtype)
