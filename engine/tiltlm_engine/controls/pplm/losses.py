"""The gradients of PPLM's losses with respect to the steered logits, in closed form."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tiltlm_engine.assets.lexicons.valences import stacked
from tiltlm_engine.controls.head_batch import HeadBatch
from tiltlm_engine.controls.pplm.rows import Member
from tiltlm_engine.models.decoder import Decoder
from tiltlm_engine.models.gradients import traced_states
from tiltlm_engine.models.output_head import OutputHead
from tiltlm_engine.models.working_attention import WorkingAttention
from tiltlm_engine.runners.graphs import GraphInput
from tiltlm_kernels.transfer import upload

VALENCE_CANDIDATES = 10
VALENCE_TARGETS = {"positive": 0.6, "negative": 0.4}


class HeadLoss(GraphInput):
    """The head's cross-entropy, after a soft token has run on the clean cache."""

    def __init__(self, members: Sequence[Member], attention: WorkingAttention) -> None:
        self._attention, self.rows, device = attention, len(members), attention.positions.device
        self._heads = HeadBatch([member.plan.aim for member in members if member.plan.aim], device)
        self._horizons = upload([member.horizon for member in members], device)
        self._owners = upload([at for at, x in enumerate(members) for _ in range(x.horizon)], device)  # of soft tokens
        counts = upload([member.length - member.row.job.first_judged for member in members], device)
        self._counts, self._newest = (counts + self._horizons)[:, None], (counts > 0)[:, None]
        sums = torch.stack([member.held.state_sum for member in members])
        self._earlier = sums - self._newest * torch.stack([member.state for member in members])

    def gradient(
        self, decoder: Decoder, embedding: OutputHead, shares: Tensor, states: Tensor
    ) -> tuple[Tensor, Tensor]:
        """With respect to the probabilities `shares` [rows, width], up to a constant a row; as a product of two."""
        dtype = decoder.embedding.dtype
        ahead, back = traced_states(decoder, embedding.mix(shares).to(dtype)[self._owners], self._attention)
        means = (self._earlier + self._newest * states + self._by_row(ahead.float())) / self._counts
        soft_grad = self._by_row(back((self._heads.loss_gradient(means) / self._counts)[self._owners]))
        size = soft_grad.abs().amax(1, keepdim=True).clamp_(min=1e-30)  # float16 would flush it to zero
        return embedding((soft_grad / size).to(dtype)).values, size

    def _by_row(self, by_token: Tensor) -> Tensor:
        if len(by_token) == self.rows:
            return by_token
        return torch.segment_reduce(by_token, "sum", lengths=self._horizons, unsafe=True)


class Losses(GraphInput):
    """Rows with a head come first."""

    def __init__(self, members: Sequence[Member], clean: Tensor, vocab: int) -> None:
        self._vocab, self._clean, device = vocab, clean.float().log_softmax(1), clean.device
        self._kl_scale = upload([member.plan.control.kl_scale for member in members], device, torch.float32)[:, None]
        self._terms: list[_BagLoss | _ValenceLoss] = []
        if any(member.plan.bag for member in members):
            self._terms.append(_BagLoss(members, device))
        if lexicons := [member.plan.valence for member in members if member.plan.control.threshold == "dynamic"]:
            self._terms.append(_ValenceLoss(members, lexicons[0], device))

    def gradient(self, logprobs: Tensor, shares: Tensor, judged: tuple[Tensor, Tensor] | None) -> Tensor:
        """With respect to the logits: [R, width] in float32. `judged` is the head's part."""
        slopes = (logprobs - self._clean).mul_(self._kl_scale)  # the loss's, by each probability
        if judged:
            slopes[: len(judged[0])].addcmul_(*judged)
        slopes[:, self._vocab :].zero_()
        grad = _through_softmax_(slopes, shares)
        for term in self._terms:
            term.add_gradient_(grad, logprobs, shares)
        return grad


def _through_softmax_(slopes: Tensor, shares: Tensor) -> Tensor:
    slopes *= shares
    return slopes.addcmul_(shares, slopes.sum(1, keepdim=True), value=-1)


class _BagLoss(GraphInput):
    def __init__(self, members: Sequence[Member], device: torch.device) -> None:
        # A row without a bag gets a stand-in that its weight of 0 cancels.
        bags = [member.plan.bag for member in members]
        ids = [torch.tensor(list(bag) or [0]) for bag in bags]
        repeats = [torch.tensor(list(bag.values()) or [1]).log() for bag in bags]
        self._ids = upload(pad_sequence(ids, batch_first=True), device)
        self._log_repeats = upload(pad_sequence(repeats, batch_first=True, padding_value=-math.inf), device)
        self._weight = upload([float(bool(bag)) for bag in bags], device)[:, None]

    def add_gradient_(self, grad: Tensor, logprobs: Tensor, shares: Tensor) -> None:
        within = (logprobs.gather(1, self._ids) + self._log_repeats).softmax(1)
        grad.addcmul_(shares, self._weight).scatter_add_(1, self._ids, within.mul_(-self._weight))


class _ValenceLoss(GraphInput):
    """The dynamic threshold's pull of the output's mean valence toward its target. Other rows have a weight of 0."""

    def __init__(self, members: Sequence[Member], spare: Tensor | None, device: torch.device) -> None:
        valences, settings = [], []
        for member in members:
            control, drawn = member.plan.control, member.row.drawn
            valence = member.plan.valence if control.threshold == "dynamic" else spare
            assert valence is not None
            so_far = float(valence.numpy()[[step.token for step in drawn]].sum())
            weight = control.valence_weight if control.threshold == "dynamic" and drawn else 0
            valences.append(valence)
            settings.append((so_far, len(drawn) + 1, VALENCE_TARGETS.get(str(member.plan.target), 0), weight))
        self._valences, self._settings = stacked(valences, device), upload(settings, device, torch.float32)

    def add_gradient_(self, grad: Tensor, logprobs: Tensor, shares: Tensor) -> None:
        (best, ids), (so_far, tokens, target, weight) = logprobs.topk(VALENCE_CANDIDATES), self._settings.T[:, :, None]
        misses = ((so_far + self._valences.gather(1, ids)) / tokens - target).abs_()
        grad.scatter_add_(1, ids, _through_softmax_(misses.mul_(weight), best.softmax(1)))
