"""The gradients of PPLM's losses with respect to the steered logits, in closed form."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tiltlm_engine.heads.batch import HeadBatch
from tiltlm_engine.lexicons.valences import stacked
from tiltlm_engine.model.decoder import Decoder
from tiltlm_engine.model.gradients import traced_states
from tiltlm_engine.model.output_head import OutputHead
from tiltlm_engine.model.probe import Probe
from tiltlm_engine.pplm.member import Member

VALENCE_CANDIDATES = 10
VALENCE_TARGETS = {"positive": 0.6, "negative": 0.4}


class HeadLoss:
    """The head's cross-entropy, after a soft token has run on the clean cache."""

    def __init__(self, members: Sequence[Member], decoder: Decoder, embedding: OutputHead, probe: Probe) -> None:
        self._decoder, self._embedding, self._probe, self.rows = decoder, embedding, probe, len(members)
        device = decoder.embedding.device
        self._heads = HeadBatch([member.plan.aim for member in members if member.plan.aim], device)
        self._horizons = torch.tensor([member.horizon for member in members], device=device)
        self._owners = torch.repeat_interleave(self._horizons)  # each soft token's row
        counts = torch.tensor([member.length - member.row.job.first_judged for member in members], device=device)
        self._counts, self._newest = (counts + self._horizons)[:, None], (counts > 0)[:, None]
        sums = torch.stack([member.held.state_sum for member in members])
        self._earlier = sums - self._newest * torch.stack([member.state for member in members])

    def gradient(self, shares: Tensor, states: Tensor) -> Tensor:
        """With respect to the probabilities `shares` [rows, width], up to a constant a row."""
        dtype = self._decoder.embedding.dtype
        ahead, back = traced_states(self._decoder, self._embedding.mix(shares).to(dtype)[self._owners], self._probe)
        means = (self._earlier + self._newest * states + self._by_row(ahead.float())) / self._counts
        soft_grad = self._by_row(back((self._heads.loss_gradient(means) / self._counts)[self._owners]))
        size = soft_grad.abs().amax(1, keepdim=True).clamp_(min=1e-30)  # float16 would flush it to zero
        return self._embedding((soft_grad / size).to(dtype)).values.float().mul_(size)

    def _by_row(self, by_token: Tensor) -> Tensor:
        return torch.segment_reduce(by_token, "sum", lengths=self._horizons, unsafe=True)


class Losses:
    """Rows with a head come first."""

    def __init__(self, members: Sequence[Member], clean: Tensor, vocab: int) -> None:
        self._vocab, self._clean = vocab, clean[:, :vocab].float().log_softmax(1)
        self._kl_scale = self._clean.new_tensor([member.plan.control.kl_scale for member in members])[:, None]
        self._terms = [term for kind in (_BagLoss, _ValenceLoss) if (term := kind(members, clean.device)).count]

    def gradient(self, logits: Tensor, states: Tensor, head: HeadLoss | None) -> Tensor:
        """[R, width] in float32."""
        logprobs = logits.float().log_softmax(1)
        shares, real = logprobs.exp(), logprobs[:, : self._vocab]
        slopes = torch.zeros_like(shares)  # the loss's, by each probability
        torch.sub(real, self._clean, out=slopes[:, : self._vocab]).mul_(self._kl_scale)
        if head:
            judged = head.gradient(shares[: head.rows], states[: head.rows])
            slopes[: head.rows, : self._vocab] += judged[:, : self._vocab]
        grad = _through_softmax_(slopes, shares)
        for term in self._terms:
            term.add_gradient_(grad, logprobs, shares)
        return grad


def _through_softmax_(slopes: Tensor, shares: Tensor) -> Tensor:
    slopes *= shares
    return slopes.addcmul_(shares, slopes.sum(1, keepdim=True), value=-1)


class _BagLoss:
    def __init__(self, members: Sequence[Member], device: torch.device) -> None:
        bags = [member.plan.bag for member in members]
        self.count = sum(map(bool, bags))
        if self.count:
            # A row without a bag gets a stand-in that its weight of 0 cancels.
            ids = [torch.tensor(list(bag) or [0]) for bag in bags]
            repeats = [torch.tensor(list(bag.values()) or [1]).log() for bag in bags]
            self._ids = pad_sequence(ids, batch_first=True).to(device)
            self._log_repeats = pad_sequence(repeats, batch_first=True, padding_value=-math.inf).to(device)
            self._weight = torch.tensor([float(bool(bag)) for bag in bags], device=device)[:, None]

    def add_gradient_(self, grad: Tensor, logprobs: Tensor, shares: Tensor) -> None:
        within = (logprobs.gather(1, self._ids) + self._log_repeats).softmax(1)
        grad.addcmul_(shares, self._weight).scatter_add_(1, self._ids, within.mul_(-self._weight))


class _ValenceLoss:
    """The dynamic threshold's pull of the output's mean valence toward its target."""

    def __init__(self, members: Sequence[Member], device: torch.device) -> None:
        rows, valences, settings = [], [], []
        for at, member in enumerate(members):
            control, valence, drawn = member.plan.control, member.plan.valence, member.row.drawn
            if control.threshold == "dynamic" and drawn and valence is not None:
                so_far = float(valence[[step.token for step in drawn]].sum())
                rows.append(at)
                valences.append(valence)
                settings.append(
                    (so_far, len(drawn) + 1, VALENCE_TARGETS[str(member.plan.target)], control.valence_weight)
                )
        self.count = len(rows)
        if rows:
            self._rows, self._valences = torch.tensor(rows, device=device), stacked(valences, device)
            self._so_far, self._tokens, self._target, self._weight = torch.tensor(settings, device=device).T[:, :, None]

    def add_gradient_(self, grad: Tensor, logprobs: Tensor, shares: Tensor) -> None:
        best, ids = logprobs[self._rows].topk(VALENCE_CANDIDATES)
        misses = ((self._so_far + self._valences.gather(1, ids)) / self._tokens - self._target).abs_()
        grad[self._rows[:, None], ids] += _through_softmax_(misses.mul_(self._weight), best.softmax(1))
