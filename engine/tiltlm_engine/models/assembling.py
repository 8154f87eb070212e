"""Builds a `Decoder` from a transformers model, by its family's description."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tiltlm_engine.models.blocks import Block, Concat, Mlp, Normed
from tiltlm_engine.models.decoder import Decoder, Layer, Rotary
from tiltlm_engine.models.families import FAMILIES, TANH_GELUS, head_dim, rotary_kinds
from tiltlm_engine.models.linear import Linear, Placing
from tiltlm_kernels.attention import Scoring
from tiltlm_kernels.layers import Norm


class DecoderBuilder:
    def __init__(self, model: Any, place: Placing) -> None:
        self._model, self._place, self._family = model, place, FAMILIES[type(model).__name__]
        self._body, self._config = model.get_submodule(self._family.body), model.config.get_text_config()
        self._heads, self._dim = self._config.num_attention_heads, head_dim(self._config)
        self._kv_heads = self._config.num_key_value_heads if self._family.grouped else self._heads
        self._rotaries = rotary_kinds(self._body)
        self._head_order = _head_order(self._dim, max((len(x) for _, x, _ in self._rotaries.values()), default=0))

    def build(self) -> Decoder:
        family, config, place = self._family, self._config, self._place
        weight = self._body.get_input_embeddings().weight
        scales = config.hidden_size**0.5 if family.scales_embedding else 1.0, 1.0
        scales = (config.embedding_multiplier, 1 / config.logits_scaling) if family.multipliers else scales
        embedding, learned = place.embedding(weight), family.learned_positions
        rotaries = (
            Rotary(F.pad(own, (0, self._dim // 2 - len(own))).to(place.device), scale)
            for _, own, scale in self._rotaries.values()
        )
        return Decoder(
            embedding=embedding,
            layers=[self._layer(*numbered) for numbered in enumerate(getattr(self._body, family.blocks))],
            final_norm=self._norm(getattr(self._body, family.final_norm)),
            heads=self._heads,
            kv_heads=self._kv_heads,
            head_dim=self._dim,
            tied=self._model.get_output_embeddings().weight is weight and scales[1] == 1,
            backend=place.backend,
            form=place.form,
            dtype=place.dtype,
            learned_positions=place(getattr(self._body, learned).weight) if learned else None,
            rotaries=tuple(rotaries),
            parallel=bool(family.parallel and getattr(config, family.parallel)),
            embedding_scale=scales[0],
            logit_scale=scales[1],
            logit_cap=self._cap(family.logit_cap),
        )

    def _layer(self, number: int, block: Any) -> Layer:
        family, attention = self._family, getattr(block, self._family.attention)
        outs: list[Block] = [self._branch_end(getattr(attention, family.attention_out)), self._mlp(block.mlp)]
        if family.norms_after:
            outs = [self._normed(x, getattr(block, y)) for x, y in zip(outs, family.norms_after, strict=True)]
        norms = [self._norm(getattr(block, name)) if name else None for name in family.norms_before or (None, None)]
        kind = None if None in self._rotaries else getattr(attention, "layer_type", None)
        turns = self._rotaries and getattr(attention, "use_rope", True)
        by_head = hasattr(attention, "q_norm") and not family.whole_qk_norms
        return Layer(
            attention_norm=norms[0],
            qkv=self._qkv(attention),
            attention_out=outs[0],
            mlp_norm=norms[1],
            mlp=outs[1],
            scoring=self._scoring(number, attention),
            rotary=list(self._rotaries).index(kind) if turns else None,
            qk_norms=(self._norm(attention.q_norm), self._norm(attention.k_norm)) if by_head else None,
        )

    def _scoring(self, number: int, attention: Any) -> Scoring:
        family, config = self._family, self._config
        if hasattr(config, "scale_attn_weights"):
            scale = self._dim**-0.5 if config.scale_attn_weights else 1.0
            return Scoring(scale / (number + 1) if config.scale_attn_by_inverse_layer_idx else scale)
        # As transformers builds its masks. The attention module's own `sliding_window` serves only FlashAttention.
        by_type = family.sliding == "layer_types" and config.layer_types[number] == "sliding_attention"
        window = config.sliding_window if by_type or family.sliding == "all" else None
        return Scoring(attention.scaling, window, self._cap(family.attention_cap))

    def _qkv(self, attention: Any) -> Block:
        modules = [getattr(attention, name) for name in self._family.qkv]
        if self._family.whole_qk_norms:
            q, k, v = (self._linear([module]) for module in modules)
            return Concat((self._normed(q, attention.q_norm), self._normed(k, attention.k_norm), v))
        return self._linear(modules, change=self._in_our_order)

    def _in_our_order(self, rows: Tensor) -> Tensor:
        """All queries, all keys and all values, with the pairs that turn half a head apart."""
        if self._family.qkv_by_head:
            rows = rows.unflatten(0, (self._heads, 3, -1)).transpose(0, 1).flatten(0, 2)
        if self._head_order == sorted(self._head_order):
            return rows
        turned, values = rows.unflatten(0, (-1, self._dim)).split([self._heads + self._kv_heads, self._kv_heads])
        return torch.cat([turned[:, self._head_order], values]).flatten(0, 1)

    def _mlp(self, mlp: Any) -> Block:
        family, is_tanh = self._family, getattr(self._config, self._family.activation) in TANH_GELUS
        up, down = self._linear([getattr(mlp, name) for name in family.up]), self._branch_end(getattr(mlp, family.down))
        return Mlp(up, down, family.gated, is_tanh, self._place.form)

    def _branch_end(self, module: Any) -> Linear:
        if not self._family.multipliers:
            return self._linear([module])
        multiplier = self._config.residual_multiplier
        return self._linear([module], change=lambda rows: rows * multiplier)

    def _linear(self, modules: list[Any], **options: Any) -> Linear:
        weights, biases = [module.weight for module in modules], [module.bias for module in modules]
        return self._place.linear(weights, biases, self._family.transposed, **options)

    def _normed(self, block: Block, module: Any) -> Block:
        return Normed(block, self._norm(module), self._place.form)

    def _norm(self, module: Any) -> Norm:
        weight, bias, offset = self._place(module.weight), getattr(module, "bias", None), self._family.norm_offset
        eps = module.eps if hasattr(module, "eps") else module.variance_epsilon
        return Norm(weight + offset if offset else weight, None if bias is None else self._place(bias), eps)

    def _cap(self, setting: str | None) -> float:
        return float((setting and getattr(self._config, setting)) or 0)


def _head_order(dim: int, pairs: int) -> list[int]:
    """Where only the first pairs of a head turn, the other dimensions are paired too, and given no frequency.

    The same order for queries and keys changes no score.
    """
    still = dim // 2 + pairs
    return [*range(pairs), *range(2 * pairs, still), *range(pairs, 2 * pairs), *range(still, dim)]
