"""PPLM's work for one token: gradient steps on a perturbed copy of the KV cache, and sampling from both logits."""

import itertools
import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tiltlm_engine.assets.lexicon import DIRECTIONS, NEUTRAL
from tiltlm_engine.controls.executor import ControlBatch, ControlExecutor, ControlSample, ModelContext, tempered_scores
from tiltlm_engine.controls.head_batch import HeadBatch
from tiltlm_engine.controls.pplm.losses import HeadLoss, Losses, LossSettings, PPLMPlan, stack_valences
from tiltlm_engine.kv_cache.cache import BLOCK_SIZE, KVCache, blocks_for
from tiltlm_engine.models.forward_batch import ForwardBatch
from tiltlm_engine.models.graphs import GraphInput
from tiltlm_engine.models.layers.lm_head import Logits
from tiltlm_engine.outputs import Choice, TokenLogprobs
from tiltlm_kernels import BiasRows, sample_pair
from tiltlm_kernels.attention import CacheUpdate
from tiltlm_kernels.attention.int8_cache import to_float
from tiltlm_kernels.backends import next_power_of_2
from tiltlm_kernels.sampling.settings import SamplingTensors
from tiltlm_kernels.transfer import upload

BLOCKS_AT_ONCE = 64  # bounds the temporary memory of copying a prompt's blocks


class _Settings:
    def __init__(self, plans: list[PPLMPlan], device: torch.device) -> None:
        """Gathers each row's PPLM settings: on the host for the gradient steps, and on the device for sampling."""
        controls = [plan.control for plan in plans]
        self.iterations = np.array([x.iterations if x.step_size else 0 for x in controls])
        self.grad_lengths = np.array([math.inf if x.grad_length is None else x.grad_length for x in controls])
        self.horizons = np.array([x.horizon if x.has_head else 0 for x in controls])
        # The gradient is divided by its norm ** gamma. With a bag of words alone, that is the largest norm so far.
        self._step_rules = np.array([(x.step_size, x.gamma, not x.has_head) for x in controls])
        windows = [(x.window, x.window_side == "oldest", x.decay) for x in controls]
        self._windows, self._moves_oldest, self._ramps_up = np.array(windows).T
        # A row with a `threshold` ("fixed" or "dynamic") draws a steered and an unsteered token. It keeps the steered
        # one only if that is this much further toward the target in valence, a word's sentiment score from 0 to 1.
        min_changes = [x.min_valence_change if x.threshold else -math.inf for x in controls]
        self.min_change = upload(min_changes, device, torch.float32)
        self.direction = upload([DIRECTIONS[plan.sentiment or "positive"] for plan in plans], device, torch.float32)
        self.gm_scale = upload([x.gm_scale for x in controls], device, torch.float32)
        # Which of a row's random numbers draw those two tokens: (0, 1) with a threshold, and otherwise (0, 0).
        self.uniform_columns = upload([(0, plan.num_uniforms - 1) for plan in plans], device)
        self.valences = stack_valences(plans, device) if any(plan.valences is not None for plan in plans) else None

    def step_settings(self, num_cached: np.ndarray) -> np.ndarray:
        """Each row's settings for a gradient step on a window of its `num_cached` positions, as [B, 6]."""
        windowed = (self._windows > 0) & (self._windows < num_cached)
        lengths = np.where(windowed, self._windows, num_cached)
        starts = np.where(self._moves_oldest, 0, num_cached - lengths)
        # Step size, gamma, whether to use the largest norm so far; window start, length, whether its weights rise to 1.
        return np.column_stack([self._step_rules, starts, lengths, windowed * self._ramps_up]).astype(np.float32)


@dataclass
class _Iteration(GraphInput):
    last_tokens: ForwardBatch  # on the perturbed cache
    step_settings: Any
    losses: Losses
    head_loss: HeadLoss | None


class PPLMExecutor(ControlExecutor):
    def __init__(self, context: ModelContext) -> None:
        """Allocates each slot's state. The perturbed KV is float32, since 16 bits would round a gradient step away."""
        super().__init__(context)
        num_slots, self._perturbed = len(self.hidden_state_sums), self.kv_cache.as_float32()
        self._grad_norms = self.hidden_state_sums.new_zeros(len(self.model.layers), num_slots + 1)  # + 1 for padding
        self._valence_sums = torch.zeros(num_slots, dtype=torch.float64, device=self.device)  # the output's sentiment
        self._needs_copy = np.zeros(num_slots, bool)  # its prompt is not yet in the perturbed cache
        self._build_heads = partial(_head_batch, padded=self.pads_for_graphs)  # stacks a batch's classifier heads
        self._build_loss_settings = partial(LossSettings, padded=self.pads_for_graphs)

    def add(self, slot: int, plan: PPLMPlan, output_ids: list[int]) -> None:
        super().add(slot, plan, output_ids)
        self._grad_norms[:, slot].zero_()
        self._valence_sums[slot].zero_()  # a new sequence must not inherit the state of the slot's last one
        self._needs_copy[slot] = True

    def after_forward(self, batch: ControlBatch, logits: Tensor) -> Logits:
        """Takes the gradient steps, and returns each last token's logits on its perturbed cache."""
        settings, num_cached = self.settings_for(_Settings, batch.slots), batch.seq_lens - 1
        self._update_perturbed_cache(batch)
        is_active = (batch.seq_lens - batch.prompt_lens < settings.grad_lengths) & (num_cached > 0)
        iterations, step_settings = settings.iterations * is_active, settings.step_settings(num_cached)
        order = (settings.horizons == 0).argsort(kind="stable")  # rows with a classifier first: others have horizon 0
        # Rows ask for different numbers of gradient steps, so each drops out once it has had its own.
        for done, until in itertools.pairwise(sorted({0, *iterations.tolist()})):
            rows = order[iterations[order] >= until]
            iteration = self._iteration(batch, rows, logits, settings.horizons, step_settings)
            self.run("PPLM's iteration", self._iterate, iteration, times=until - done)
        last_tokens = self._forward_batch(self._perturbed, batch.input_ids, batch.slots, num_cached[:, None])
        [hidden_states] = self.run("PPLM's last pass", lambda inputs: [self.model.forward(inputs)], last_tokens)
        return self.model.lm_head(hidden_states[: len(batch.slots)].clone())

    def sample(
        self,
        batch: ControlBatch,
        logits: Tensor,
        extra_logits: Tensor | None,  # from the perturbed cache
        bias: BiasRows,
        uniforms: Tensor,
        params: SamplingTensors,
    ) -> ControlSample:
        """Draws an unsteered token from `logits`, and a steered one from their fusion with `extra_logits`.

        It keeps the steered one if that gains over `min_change` in valence (sentiment), toward `direction` (+1 or -1).
        """
        assert extra_logits is not None
        settings = self.settings_for(_Settings, batch.slots)
        candidates, valences = logits.new_empty(len(logits), 2, dtype=torch.int64), settings.valences
        token_ids = sample_pair(
            logits.float(),  # always float32, so that the kernel is compiled for only one dtype
            extra_logits.float(),
            uniforms.gather(1, settings.uniform_columns),  # [B, 2]: a random number for each of the two draws
            gm_scale=settings.gm_scale,
            valence=torch.full(logits.shape[1:], NEUTRAL, device=self.device) if valences is None else valences,
            direction=settings.direction,
            min_change=settings.min_change,  # -inf for a row that always keeps the steered token
            bias=bias,
            **params._asdict(),
            candidates=candidates,
            backend=self.kv_cache.backend,
        )

        def fused_scores(rows: Tensor) -> Tensor:
            """The log of the weighted geometric mean of the steered and the unsteered distribution."""
            row_bias, weight = bias.select(rows), settings.gm_scale[rows, None]
            steered = tempered_scores(extra_logits[rows], row_bias, params.temperature[rows])
            unsteered = tempered_scores(logits[rows], row_bias, None)
            return (steered * weight).where(weight > 0, 0) + (unsteered * (1 - weight)).where(weight < 1, 0)

        return ControlSample(token_ids, fused_scores, candidates)

    def commit(self, batch: ControlBatch, token_ids: Tensor) -> None:  # sums the output's valence for the loss
        if (valences := self.settings_for(_Settings, batch.slots).valences) is not None:
            self._valence_sums[batch.slot_indices] += valences.gather(1, token_ids[:, None])[:, 0]

    def amend_logprobs(self, slot: int, token: TokenLogprobs, candidate_ids: list[int]) -> TokenLogprobs:
        """Adds both candidates if tracing. Zeroes `lift` (logprob gained by steering) unless the steered one won."""
        plan, (unsteered, steered), choice = self.plans[slot], candidate_ids, None
        if plan.traces:
            valences = (round(valence, 6) for valence in plan.valences[candidate_ids].tolist())
            choice = Choice("unsteered" if token.token_id == unsteered else "steered", unsteered, steered, *valences)
        return token._replace(choice=choice, lift=token.lift if token.token_id == steered else 0.0)

    def _update_perturbed_cache(self, batch: ControlBatch) -> None:
        """Fills the block tables of the cache's float32 copy, and copies each new sequence's K and V into it."""
        cache, perturbed, width = self.kv_cache, self._perturbed, blocks_for(int(batch.seq_lens.max()))
        parts = BLOCK_SIZE // perturbed.block_size  # float32 blocks for each of the cache's own
        # [groups, B, width, 1 + parts]: each block's id, and then the ids of the scratch blocks that hold its copy
        tables = np.moveaxis(cache.host_tables[: 1 + parts, :, batch.slots, :width], 0, -1)
        perturbed.host_tables[0][:, batch.slots, : width * parts] = tables[..., 1:].reshape(*tables.shape[:2], -1)
        perturbed.upload_tables(batch.slots, width * parts)
        new, self._needs_copy[batch.slots] = tables[:, self._needs_copy[batch.slots]], False
        for view, copy in zip(cache.views, perturbed.views, strict=True) if new.size else ():
            pairs = new[view.groups]
            for blocks in upload(pairs[pairs[..., 0] > 0], self.device).split(BLOCKS_AT_ONCE):
                for source, target in ((view.keys.mT, copy.keys.mT), (view.values, copy.values)):  # [.., tokens, D]
                    target[blocks[:, 1:]] = to_float(source[blocks[:, 0]]).unflatten(3, (parts, -1)).movedim(3, 1)

    def _forward_batch(
        self, cache: KVCache, input_ids: Tensor | None, slots: np.ndarray, positions: np.ndarray
    ) -> ForwardBatch:
        """Builds the inputs of an extra forward pass over `cache`, with tokens at `positions` [B, draft_len]."""
        draft_len, steering = positions.shape[1], self.steering.active
        forward = ForwardBatch.build(cache, steering, input_ids, slots.repeat(draft_len), positions.flatten())
        forward.draft_len = draft_len
        if self.pads_for_graphs:
            forward.pad(next_power_of_2(len(slots)) * draft_len, self.padding_slot)
        return forward

    def _iteration(
        self, batch: ControlBatch, rows: np.ndarray, logits: Tensor, horizons: np.ndarray, step_settings: np.ndarray
    ) -> _Iteration:
        """Builds one gradient step's inputs for `rows`, in which those with a classifier head must come first."""
        size = next_power_of_2(len(rows)) if self.pads_for_graphs else len(rows)
        padded = rows[np.arange(size).clip(max=len(rows) - 1)]  # repeats the last row
        indices, head_loss = upload(padded, self.device), None
        slot_indices, positions = batch.slot_indices[indices], batch.seq_lens[rows, None] - 1
        last_tokens = self._forward_batch(self._perturbed, batch.input_ids[indices], batch.slots[rows], positions)
        if horizon := horizons[rows].max():
            # The head scores `horizon` soft tokens (expected embeddings). For a CUDA graph's sake, all rows run them.
            count = len(padded) if self.pads_for_graphs else np.count_nonzero(horizons[rows])
            soft_positions, head_rows = positions[:count] + 1 + np.arange(horizon), padded[:count]
            soft_tokens = self._forward_batch(self.kv_cache, None, batch.slots[rows[:count]], soft_positions)
            heads = self.settings_for(self._build_heads, batch.slots[head_rows])
            num_pooled = batch.seq_lens - batch.pooling_starts  # the tokens whose hidden states the head averages
            sums, states = self.hidden_state_sums[slot_indices[:count]], batch.hidden_states[indices[:count]]
            head_loss = HeadLoss(soft_tokens, heads, horizons[head_rows], num_pooled[head_rows], sums, states)
        settings = self.settings_for(self._build_loss_settings, batch.slots[padded])
        sentiment_so_far, generated = self._valence_sums[slot_indices], batch.seq_lens - batch.prompt_lens
        losses = Losses(settings, logits.index_select(0, indices), sentiment_so_far, generated[padded])
        return _Iteration(last_tokens, step_settings[padded], losses, head_loss)

    def _iterate(self, inputs: _Iteration) -> list[Tensor]:
        """One gradient step on the perturbed cache, which the backward pass takes layer by layer. It needs no sync."""
        model, batch, update = self.model, inputs.last_tokens, CacheUpdate(inputs.step_settings, self._grad_norms)
        hidden_states, backward = model.vjp(batch, model.embed(batch.input_ids), update)
        logits = model.lm_head(hidden_states).values.float()
        logprobs = logits.log_softmax(1)
        probs = logprobs.exp()
        head_grad = inputs.head_loss.gradient(model, probs, hidden_states) if inputs.head_loss else None
        logits_grad = inputs.losses.gradient(logprobs, probs, head_grad, model.lm_head.vocab_size)
        backward(model.lm_head.backward(logits_grad, logits))
        return []  # `run` expects a list of outputs, and the cache was updated in place


def _head_batch(plans: list[PPLMPlan], device: torch.device, padded: bool) -> HeadBatch:
    """Batches the rows' classifier heads. A row with none borrows another's as filler, and its loss is masked out."""
    spare = next(plan.head_target for plan in plans if plan.head_target)
    return HeadBatch([plan.head_target or spare for plan in plans], device, padded)
