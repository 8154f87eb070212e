"""The gradients of PPLM's losses with respect to the steered logits, in closed form."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tiltlm_engine.assets.lexicons.valences import stacked
from tiltlm_engine.controls.executor import RowSpec
from tiltlm_engine.controls.head_batch import HeadBatch
from tiltlm_engine.controls.pplm.rows import PplmRows
from tiltlm_engine.models.access import ModelAccess
from tiltlm_engine.models.decoder import TracedAttend, traced_states
from tiltlm_engine.models.graphs import GraphInput, coarse_bucket
from tiltlm_engine.models.output_head import ROWS, Logits
from tiltlm_engine.text.vocabulary import logit_width
from tiltlm_kernels.transfer import upload

VALENCE_CANDIDATES = 10
VALENCE_TARGETS = {"positive": 0.6, "negative": 0.4}


class _InputEmbedding:
    """The output head's two products, on an input embedding that is not tied to it. It is read in place."""

    def __init__(self, model: ModelAccess) -> None:
        weight = model.decoder.embedding[: model.head.vocab]
        self._padding = logit_width(len(weight)) - len(weight)
        # Most CPUs have no 16-bit product, so there it is widened a part at a time.
        self._dtype, self._rows = (torch.float32, ROWS) if weight.is_cpu else (weight.dtype, len(weight))
        self._parts = weight.split(self._rows)

    def mix(self, shares: Tensor) -> Tensor:
        pairs = zip(shares.to(self._dtype).split(self._rows, 1), self._parts, strict=False)
        return torch.stack([own[:, : len(part)] @ part.to(self._dtype) for own, part in pairs]).sum(0)

    def __call__(self, x: Tensor) -> Logits:
        products = [F.linear(x.to(self._dtype), part.to(self._dtype)) for part in self._parts]
        return Logits(torch.cat([*products, products[0].new_zeros(len(x), self._padding)], 1))


class HeadLoss(GraphInput):
    """The head's cross-entropy, after a soft token has run on the clean cache."""

    def __init__(self, rows: PplmRows, heads: HeadBatch, sums: Tensor, states: Tensor, span: int | None = None) -> None:
        """`sums` are of the final states that the head judges, and `states` the newest of them, on the clean cache.

        With a `span`, every row runs so many soft tokens, and those past its horizon count for nothing.
        """
        self._heads, self.rows, self._span, device = heads, len(rows), span, sums.device
        self._horizons, counts = upload(rows.horizons, device), upload(rows.judged, device)
        self._owners = upload(np.arange(len(rows)).repeat(span or rows.horizons), device)  # of soft tokens
        self._counted = upload((np.arange(span) < rows.horizons[:, None]).reshape(-1, 1), device) if span else None
        self._counts, self._newest = (counts + self._horizons)[:, None], (counts > 0)[:, None]
        self._earlier = sums - self._newest * states

    def gradient(
        self, model: ModelAccess, at: Tensor, attention: TracedAttend, shares: Tensor, states: Tensor
    ) -> tuple[Tensor, Tensor]:
        """With respect to the probabilities `shares` [rows, width], up to a constant a row; as a product of two."""
        decoder, dtype = model.decoder, model.decoder.dtype
        embedding = model.head if decoder.tied and not decoder.logit_cap else _InputEmbedding(model)
        steering = model.vectors.steering(at[self._owners]) if model.vectors.kind else None
        ahead, back = traced_states(decoder, embedding.mix(shares).to(dtype)[self._owners], attention, steering)
        means = (self._earlier + self._newest * states + self._by_row(self._kept(ahead.float()))) / self._counts
        soft_grad = self._by_row(back(self._kept((self._heads.loss_gradient(means) / self._counts)[self._owners])))
        size = soft_grad.abs().amax(1, keepdim=True).clamp_(min=1e-30)  # float16 would flush it to zero
        return embedding((soft_grad / size).to(dtype)).values, size

    def _kept(self, by_token: Tensor) -> Tensor:
        return by_token if self._counted is None else by_token * self._counted

    def _by_row(self, by_token: Tensor) -> Tensor:
        if len(by_token) == self.rows:
            return by_token
        if self._span:
            return by_token.view(self.rows, self._span, -1).sum(1)
        return torch.segment_reduce(by_token, "sum", lengths=self._horizons, unsafe=True)


class LossSettings(GraphInput):
    def __init__(self, specs: Sequence[RowSpec], device: torch.device, padded: bool = False) -> None:
        """With `padded`, few batches differ in their shapes."""
        self.kl_scale = upload([spec.plan.control.kl_scale for spec in specs], device, torch.float32)[:, None]
        self.bag = _BagLoss(specs, device, padded) if padded or any(spec.plan.bag for spec in specs) else None
        dynamic = any(spec.plan.control.threshold == "dynamic" for spec in specs)
        self.valence = _ValenceLoss(specs, device) if dynamic else None


class Losses(GraphInput):
    """Rows with a head come first."""

    def __init__(self, rows: PplmRows, settings: LossSettings, clean: Tensor, valence_sums: Tensor, vocab: int) -> None:
        self._settings, self._vocab, self._clean = settings, vocab, clean.float().log_softmax(1)
        if settings.valence:
            self._so_far = valence_sums[:, None].float(), upload(rows.generated[:, None], clean.device, torch.float32)

    def gradient(self, logprobs: Tensor, shares: Tensor, judged: tuple[Tensor, Tensor] | None) -> Tensor:
        """With respect to the logits: [R, width] in float32. `judged` is the head's part."""
        slopes = (logprobs - self._clean).mul_(self._settings.kl_scale)  # the loss's, by each probability
        if judged:
            slopes[: len(judged[0])].addcmul_(*judged)
        slopes[:, self._vocab :].zero_()
        grad = _through_softmax_(slopes, shares)
        if bag := self._settings.bag:
            bag.add_gradient_(grad, logprobs, shares)
        if valence := self._settings.valence:
            valence.add_gradient_(grad, logprobs, *self._so_far)
        return grad


def _through_softmax_(slopes: Tensor, shares: Tensor) -> Tensor:
    slopes *= shares
    return slopes.addcmul_(shares, slopes.sum(1, keepdim=True), value=-1)


class _BagLoss(GraphInput):
    def __init__(self, specs: Sequence[RowSpec], device: torch.device, padded: bool) -> None:
        # A row without a bag gets a stand-in that its weight of 0 cancels.
        bags = [spec.plan.bag for spec in specs]
        ids = [torch.tensor(list(bag) or [0]) for bag in bags]
        repeats = [torch.tensor(list(bag.values()) or [1]).log() for bag in bags]
        longest = max(map(len, ids))
        spare = 0, coarse_bucket(longest) - longest if padded else 0
        self._ids = upload(F.pad(pad_sequence(ids, True), spare), device)
        self._log_repeats = upload(F.pad(pad_sequence(repeats, True, -math.inf), spare, value=-math.inf), device)
        self._weight = upload([float(bool(bag)) for bag in bags], device)[:, None]

    def add_gradient_(self, grad: Tensor, logprobs: Tensor, shares: Tensor) -> None:
        within = (logprobs.gather(1, self._ids) + self._log_repeats).softmax(1)
        grad.addcmul_(shares, self._weight).scatter_add_(1, self._ids, within.mul_(-self._weight))


class _ValenceLoss(GraphInput):
    """The dynamic threshold's pull of the output's mean valence toward its target. Other rows have a weight of 0."""

    def __init__(self, specs: Sequence[RowSpec], device: torch.device) -> None:
        plans = [spec.plan for spec in specs]
        settings = [
            (VALENCE_TARGETS[x.target], x.control.valence_weight) if x.control.threshold == "dynamic" else (0, 0)
            for x in plans
        ]
        self._valences, self._settings = row_valences(specs, device), upload(settings, device, torch.float32)

    def add_gradient_(self, grad: Tensor, logprobs: Tensor, sums: Tensor, generated: Tensor) -> None:
        (best, ids), (target, weight) = logprobs.topk(VALENCE_CANDIDATES), self._settings.T[:, :, None]
        misses = ((sums + self._valences.gather(1, ids)) / (generated + 1) - target).abs_()
        grad.scatter_add_(1, ids, _through_softmax_(misses.mul_(weight * (generated > 0)), best.softmax(1)))


def row_valences(specs: Sequence[RowSpec], device: torch.device) -> Tensor:
    """[R, width]. One row must have a lexicon. Nothing depends on the valences of one that has none."""
    spare = next(spec.plan.valence for spec in specs if spec.plan.valence is not None)
    return stacked([spare if spec.plan.valence is None else spec.plan.valence for spec in specs], device)
