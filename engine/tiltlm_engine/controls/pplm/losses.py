"""Gradients of PPLM's losses with respect to the perturbed logits. A soft token is the expected next embedding."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tiltlm_engine.controls.executor import ControlPlan
from tiltlm_engine.controls.head_batch import HeadBatch
from tiltlm_engine.models.decoder import CausalLM
from tiltlm_engine.models.forward_batch import ForwardBatch
from tiltlm_engine.models.graphs import GraphInput, coarse_bucket
from tiltlm_engine.models.loader.weights import CHUNK_ROWS
from tiltlm_kernels.transfer import upload

VALENCE_CANDIDATES = 10
VALENCE_TARGETS = {"positive": 0.6, "negative": 0.4}


@dataclass(frozen=True, eq=False, kw_only=True)
class PPLMPlan(ControlPlan):
    bag: Mapping[int, int]  # how often each token id counts
    valences: Tensor | None  # by token id, if a threshold or a trace needs them


class HeadLoss(GraphInput):
    def __init__(
        self,
        soft_tokens: ForwardBatch,  # on the unperturbed cache
        heads: HeadBatch,
        horizons: np.ndarray,
        num_pooled: np.ndarray,
        sums: Tensor,  # of each row's `num_pooled` unperturbed hidden states
        last_states: Tensor,  # the last of those, which `gradient` replaces by the perturbed one
    ) -> None:
        """Sets up the classifier's cross-entropy on the mean hidden state of the text and `horizons` soft tokens."""
        self._soft_tokens, self._heads, device = soft_tokens, heads, sums.device
        self._in_horizon = upload(np.arange(horizons.max()) < horizons[:, None], device)[:, :, None]  # [B, horizon, 1]
        self._counts = upload((num_pooled + horizons)[:, None], device)
        self._last_in_mean = upload(num_pooled[:, None] > 0, device)
        self._earlier_sums = sums - self._last_in_mean * last_states

    def gradient(self, model: CausalLM, probs: Tensor, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        """d(classifier loss)/d(probs), up to a constant in each row: [B, width], and its scale [B, 1]."""
        (count, horizon, _), is_tied = self._in_horizon.shape, model.tied and not model.lm_head.softcap
        probs = probs[:count]  # the rows that have a classifier come first
        soft_token = model.lm_head.expected_embedding(probs) if is_tied else _expected_embedding(model, probs)
        soft_states, backward = model.vjp(self._soft_tokens, _repeat_rows(soft_token.to(model.dtype), horizon))
        soft_sums = _sum_rows(soft_states.view(count, horizon, -1) * self._in_horizon)  # a row may use fewer of them
        # The classifier reads the mean hidden state of the earlier tokens, the perturbed last one, and the soft tokens.
        sums = self._earlier_sums + self._last_in_mean * hidden_states[:count] + soft_sums
        sum_grad = self._heads.loss_gradient(sums / self._counts) / self._counts
        soft_grad = _sum_rows(backward((sum_grad[:, None] * self._in_horizon).flatten(0, 1)).view(count, horizon, -1))
        scale = soft_grad.abs().amax(1, keepdim=True).clamp_(min=1e-30)  # unscaled, it would underflow in float16
        scaled = (soft_grad / scale).to(model.dtype)
        return model.lm_head(scaled).values if is_tied else _embedding_logits(model, scaled, probs.shape[1]), scale


def _repeat_rows(x: Tensor, times: int) -> Tensor:  # like repeat_interleave: one copy for each soft token
    return x[:, None].expand(-1, times, -1).flatten(0, 1).contiguous()


def _sum_rows(x: Tensor) -> Tensor:
    """[B, horizon, H] to [B, H], in float32."""
    return x[:, 0].float() if x.shape[1] == 1 else x.sum(1, dtype=torch.float32)


def _embedding_chunks(model: CausalLM) -> tuple[tuple[Tensor, ...], torch.dtype]:
    """The input embedding, and the dtype to multiply it in. Most CPUs lack 16-bit matmuls, so there it is chunked."""
    weight = model.embed_tokens[: model.lm_head.vocab_size]
    return (weight.split(CHUNK_ROWS), torch.float32) if weight.is_cpu else ((weight,), weight.dtype)


def _expected_embedding(model: CausalLM, probs: Tensor) -> Tensor:
    """probs @ embed_tokens, for a model whose LM head is not tied to that."""
    chunks, dtype = _embedding_chunks(model)
    pairs = zip(probs.to(dtype).split(len(chunks[0]), 1), chunks, strict=False)
    return torch.stack([part[:, : len(chunk)] @ chunk.to(dtype) for part, chunk in pairs]).sum(0)


def _embedding_logits(model: CausalLM, x: Tensor, width: int) -> Tensor:
    """x @ embed_tokens.T, padded with zeros to `width`."""
    chunks, dtype = _embedding_chunks(model)
    parts = [F.linear(x.to(dtype), chunk.to(dtype)) for chunk in chunks]
    return torch.cat([*parts, parts[0].new_zeros(len(x), width - model.lm_head.vocab_size)], 1)


class LossSettings(GraphInput):
    def __init__(self, plans: list[PPLMPlan], device: torch.device, padded: bool) -> None:
        """Uploads each row's KL, bag-of-words and valence settings. `padded` rounds the bag size for CUDA graphs."""
        self.kl_scale = upload([plan.control.kl_scale for plan in plans], device, torch.float32)[:, None]
        self.bag = self.valence = None  # if any row has such a loss, those without get a weight of 0 for it
        if padded or any(plan.bag for plan in plans):
            ids = pad_sequence([torch.tensor(list(plan.bag) or [0]) for plan in plans], True)
            counts = pad_sequence([torch.Tensor([*plan.bag.values()] or [1]) for plan in plans], True).log()
            padding = 0, coarse_bucket(ids.shape[1]) - ids.shape[1] if padded else 0
            parts = F.pad(ids, padding), F.pad(counts, padding, value=-math.inf), [[float(bool(x.bag))] for x in plans]
            self.bag = [upload(part, device) for part in parts]  # token ids, the logs of their counts, and a weight
        if any(weights := [plan.control.valence_weight * (plan.control.threshold == "dynamic") for plan in plans]):
            targets = [VALENCE_TARGETS[plan.sentiment or "positive"] for plan in plans]
            self.valence = stack_valences(plans, device), upload([targets, weights], device, torch.float32)


class Losses(GraphInput):
    def __init__(
        self, settings: LossSettings, unperturbed_logits: Tensor, valence_sums: Tensor, num_generated: np.ndarray
    ) -> None:
        """Keeps what the losses compare with: the unperturbed logprobs for KL, and the output's valence so far."""
        self._settings, self._unperturbed = settings, unperturbed_logits.float().log_softmax(1)
        if settings.valence:
            self._valence_sums = valence_sums[:, None].float()
            self._num_generated = upload(num_generated[:, None], valence_sums.device, torch.float32)

    def gradient(
        self, logprobs: Tensor, probs: Tensor, head_grad: tuple[Tensor, Tensor] | None, vocab_size: int
    ) -> Tensor:
        """The gradient of the KL, head, bag-of-words and valence losses with respect to the logits [B, width]."""
        prob_grad = (logprobs - self._unperturbed).mul_(self._settings.kl_scale)
        if head_grad:
            prob_grad[: len(head_grad[0])].addcmul_(*head_grad)
        prob_grad[:, vocab_size:].zero_()
        grad = _softmax_backward_(prob_grad, probs)
        if self._settings.bag:  # the loss is -log(the bag's total probability)
            token_ids, log_counts, weight = self._settings.bag
            within_bag = (logprobs.gather(1, token_ids) + log_counts).softmax(1)
            grad.addcmul_(probs, weight).scatter_add_(1, token_ids, within_bag.mul_(-weight))
        if self._settings.valence:  # the loss is the expected distance of the output's mean valence from its target
            (valences, pulls), generated = self._settings.valence, self._num_generated
            (top, token_ids), (target, weight) = logprobs.topk(VALENCE_CANDIDATES), pulls[:, :, None]
            distances = ((self._valence_sums + valences.gather(1, token_ids)) / (generated + 1) - target).abs_()
            distances *= weight * (generated > 0)
            grad.scatter_add_(1, token_ids, _softmax_backward_(distances, top.softmax(1)))
        return grad


def _softmax_backward_(prob_grad: Tensor, probs: Tensor) -> Tensor:
    prob_grad *= probs
    return prob_grad.addcmul_(probs, prob_grad.sum(1, keepdim=True), value=-1)


def stack_valences(plans: list[PPLMPlan], device: torch.device) -> Tensor:
    """Returns each row's token valences [B, width]. A row that needs none gets another row's as filler."""
    spare = next(plan.valences for plan in plans if plan.valences is not None)
    rows = [spare if plan.valences is None else plan.valences for plan in plans]
    if all(row is spare for row in rows):
        return upload(spare, device).expand(len(rows), -1)
    return upload(torch.stack(rows), device)
