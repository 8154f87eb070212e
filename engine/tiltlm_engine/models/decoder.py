"""The decoder-only transformer that every family builds: its forward pass, and a backward pass to the inputs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor

from tiltlm_engine.kv_cache.layout import KVCacheSpec
from tiltlm_engine.models.forward_batch import ForwardBatch
from tiltlm_engine.models.layers import Context, Mixer, Module
from tiltlm_engine.models.layers.lm_head import LMHead
from tiltlm_kernels.attention import CacheUpdate, in_c
from tiltlm_kernels.layers import Backward, LayerOps, Norm, NormBackward, SteeringArgs
from tiltlm_kernels.layers.torch_ops import apply_steering

# From the gradients of a residual and a branch to those of the pair that they were computed from.
PairBackward = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


class Epilogue(Protocol):
    """What follows a layer's MLP. It maps the residual and the MLP's branch to a new pair, whose sum is the output."""

    def __call__(
        self, residual: Tensor, branch: Tensor, context: Context, keep: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """`keep` has the indices of these tokens in the batch, or is None if they are all of them."""

    def vjp(self, residual: Tensor, branch: Tensor, context: Context) -> tuple[Tensor, Tensor, PairBackward]: ...


@dataclass(frozen=True)
class DecoderLayer:
    input_norm: Norm | None  # None: the branch reads the residual stream as it is
    mixer: Mixer
    out_proj: Module
    mlp_norm: Norm | None
    mlp: Module
    epilogue: Epilogue | None = None


@dataclass
class CausalLM:
    embed_tokens: Tensor  # [V, H]
    layers: list[DecoderLayer]
    norm: Norm
    # Each gives a pass's `Context` an entry, from its embeddings.
    context_makers: list[Callable[[ForwardBatch, Tensor], Any]]
    ops: LayerOps
    dtype: torch.dtype  # of the activations
    tied: bool  # the LM head's weight is `embed_tokens`, unscaled
    embed_positions: Tensor | None = None  # [positions, H]
    embedding_scale: float = 1.0
    parallel_residual: bool = False  # the MLP reads the stream before attention has added to it
    has_experts: bool = False
    short_rope_len: int | None = None  # with LongRoPE: once a sequence is longer, all its keys change
    no_cache_gradient: str | None = None  # a layer whose `vjp` serves only whole texts, so that PPLM cannot run
    kv_cache_dtype: torch.dtype = field(init=False)
    lm_head: LMHead = field(init=False)  # set last, since quantising it needs a forward pass

    @cached_property
    def attends_in_c(self) -> bool:
        """Whether the C attention kernels take its device, its dtype and all its head sizes."""
        specs = [spec for layer in self.layers if isinstance(spec := layer.mixer.cache_spec, KVCacheSpec)]
        return all(in_c.supports(self.norm.weight.new_empty(0, x.num_heads, x.head_dim)) for x in specs)

    def forward(self, batch: ForwardBatch) -> Tensor:
        """Stores the batch's K and V, and returns the hidden states at `logits_indices`, after the final norm."""
        slots, positions, keep, steering_args = batch.slots, batch.positions, batch.logits_indices, None
        residual, branch, steering = self._add_positions(self.embed(batch.input_ids), positions), None, batch.steering
        context, kept = {make: make(batch, residual) for make in self.context_makers}, None
        for i, layer in enumerate(self.layers):
            residual, x = self._add_norm(residual, branch, layer.input_norm, steering_args)
            x = layer.mixer(x, batch, context)
            # Last layer: K and V are stored, so only the tokens that need logits go through the MLP.
            if keep is not None and layer is self.layers[-1]:
                residual, x, kept = residual[keep], x[keep], keep
                slots, positions = (slots[keep], positions[keep]) if steering else (slots, positions)
                if not len(residual):
                    return residual
            branch = layer.out_proj(x)
            residual, x = self._add_norm(residual, None if self.parallel_residual else branch, layer.mlp_norm, None)
            branch = layer.mlp(x).add_(branch) if self.parallel_residual else layer.mlp(x)
            if layer.epilogue:
                residual, branch = layer.epilogue(residual, branch, context, kept)
            steering_args = steering.for_layer(i, slots, positions, reads=not batch.draft_len) if steering else None
            if i in batch.layer_outputs:
                batch.layer_outputs[i] = (
                    residual + branch if keep is None or kept is keep else residual[keep] + branch[keep]
                )
        return self.ops.add_norm(residual, branch, self.norm, steering_args)[1]

    def vjp(
        self,
        batch: ForwardBatch,
        inputs_embeds: Tensor,
        update: CacheUpdate | None = None,
        hook: Callable[[int, Tensor, Tensor], object] | None = None,
    ) -> tuple[Tensor, Backward]:
        """All hidden states, and the backward pass from them to `inputs_embeds` [T, H]. It needs no autograd.

        With `update`, the backward pass also takes PPLM's gradient step on the KV cache, and writes that gradient's
        norms [layers, rows] into `update`. `hook` gets each layer's index, steered output, and its gradient.
        """
        slots, positions, steering = batch.slots, batch.positions, batch.steering
        residual, branch = self._add_positions(inputs_embeds, positions), None
        context = {make: make(batch, residual) for make in self.context_makers}

        def add_norm(
            x: Tensor, branch: Tensor | None, norm: Norm | None, output_of: int
        ) -> tuple[Tensor, Tensor, NormBackward]:
            """`_add_norm` with its backward pass. The sum is the output of layer `output_of`, or of none if -1."""
            steering_args = steering.for_layer(output_of, slots, positions) if steering and output_of >= 0 else None
            x, normed, norm_backward = self.ops.add_norm_vjp(x, branch, norm or self.norm, steering_args)

            def backward(grad: Tensor, residual_grad: Tensor | None) -> tuple[Tensor, Tensor]:
                if norm or residual_grad is None:
                    residual_grad, grad = norm_backward(grad, residual_grad)
                else:
                    grad = residual_grad.add_(grad).to(grad.dtype)
                if hook and output_of >= 0:
                    hook(output_of, x, residual_grad)
                if steering_args and steering and steering.ablates:
                    residual_grad = apply_steering(residual_grad, steering_args, with_additions=False)
                    grad = residual_grad.to(grad.dtype)
                return residual_grad, grad

            return x, normed if norm else x, backward

        tape: list[tuple[Any, ...]] = []
        for i, layer in enumerate(self.layers):
            residual, x, input_norm = add_norm(residual, branch, layer.input_norm, i - 1)
            x, mixer = layer.mixer.vjp(x, batch, context, update)
            mixed, out_proj = layer.out_proj.vjp(x)
            residual, x, mlp_norm = add_norm(residual, None if self.parallel_residual else mixed, layer.mlp_norm, -1)
            branch, mlp = layer.mlp.vjp(x)
            branch = branch + mixed if self.parallel_residual else branch
            epilogue = None
            if layer.epilogue:
                residual, branch, epilogue = layer.epilogue.vjp(residual, branch, context)
            tape.append((input_norm, mixer, out_proj, mlp_norm, mlp, epilogue))
        _, hidden_states, final_norm = add_norm(residual, branch, self.norm, len(self.layers) - 1)

        def backward(grad: Tensor) -> Tensor:
            residual_grad, grad = final_norm(grad, None)
            for input_norm, mixer, out_proj, mlp_norm, mlp, epilogue in reversed(tape):
                residual_grad, grad = epilogue(residual_grad, grad) if epilogue else (residual_grad, grad)
                attn_grad = mixer(out_proj(grad)) if self.parallel_residual else None  # before `grad` is overwritten
                residual_grad, grad = mlp_norm(mlp(grad), residual_grad)
                attn_grad = mixer(out_proj(grad)) if attn_grad is None else attn_grad
                residual_grad, grad = input_norm(attn_grad, residual_grad)
            return residual_grad if self.embedding_scale == 1 else residual_grad * self.embedding_scale

        return hidden_states, backward

    def embed(self, input_ids: Tensor) -> Tensor:
        return self.embed_tokens.index_select(0, input_ids).to(self.dtype)

    def _add_positions(self, embeds: Tensor, positions: Tensor) -> Tensor:
        """Scales the embeddings, and adds learned positions. Those are clamped because padding tokens have -1."""
        table, embeds = self.embed_positions, embeds if self.embedding_scale == 1 else embeds * self.embedding_scale
        return embeds if table is None else embeds + table.index_select(0, positions.clamp(0, len(table) - 1))

    def _add_norm(
        self, residual: Tensor, branch: Tensor | None, norm: Norm | None, steering_args: SteeringArgs | None
    ) -> tuple[Tensor, Tensor]:
        """Returns residual + branch after any steering, and its norm; with no `norm`, that sum twice."""
        residual, normed = self.ops.add_norm(residual, branch, norm or self.norm, steering_args)
        return residual, normed if norm else residual
