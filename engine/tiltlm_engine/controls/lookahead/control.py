"""Look-ahead: run each row's candidates in one pass, score them, and keep the one that is drawn."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tiltlm_engine.assets.heads.head import Aim
from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.base.fields import Number, param
from tiltlm_engine.controls.base import Asked, HeadControl, register_control
from tiltlm_engine.controls.executor import Executor, Plan, Rows, RowSpec
from tiltlm_engine.controls.head_batch import HeadBatch
from tiltlm_engine.controls.lookahead.params import LookaheadParams
from tiltlm_engine.controls.lookahead.passes import ReplayedPass, eager_pass
from tiltlm_engine.kv_cache.pages import PAGE
from tiltlm_engine.models.access import ModelAccess
from tiltlm_engine.models.attention import ragged
from tiltlm_kernels import BiasRows
from tiltlm_kernels.sampling.torch_scores import biased_scores, drop_nan_
from tiltlm_kernels.transfer import upload


@register_control("lookahead")
@dataclass(frozen=True, kw_only=True)
class Lookahead(LookaheadParams, HeadControl):
    """Adds strength * tokens * softness * log head(label | the text with that candidate) to each candidate's logit.

    Several in one request add up, over the candidates that the first one's settings choose.
    """

    combines = True

    strength: Annotated[Number, param("Lower it if the text is all praise. A negative one steers away")] = 5.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.head is None and self.label is None:
            raise RequestError("label", "Lookahead needs a label, such as 'positive'")

    @property
    def top_k(self) -> int:
        return self.candidates

    def plan(self, scope: Asked, traced: bool) -> "LookaheadPlan":
        judges = tuple((scope.assets.aim(own.head, own.label), own) for own in (self, *scope.others))
        return LookaheadPlan(
            executor=LookaheadExecutor, passes=self.candidates, aim=judges[0][0], control=self, judges=judges
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class LookaheadPlan(Plan):
    judges: tuple[tuple[Aim, Lookahead], ...]


class _Settings:
    """By row."""

    def __init__(self, specs: list[RowSpec], device: torch.device) -> None:
        controls = [spec.plan.control for spec in specs]
        places = [(x.plan.control.candidates, x.prompt_length, x.pools_from, x.max_tokens) for x in specs]
        self.candidates, self.prompt_lengths, self.pools_from, max_tokens = np.array(places).T
        self.longest_output = int(max_tokens.max())
        numbers = [(x.candidates, x.cutoff, x.pair_penalty) for x in controls]
        self.most, cutoffs, self.pair_penalties = upload(numbers, device, torch.float32).T
        self.margins = upload([max(x.temperature, 1) for x in specs], device, torch.float32) * cutoffs.log()
        self.judges = [_Judge(specs, place, device) for place in range(max(len(x.plan.judges) for x in specs))]


class _Judge:
    """Each row's head at this place among its own. A row that has fewer takes its last again, at no strength."""

    def __init__(self, specs: list[RowSpec], place: int, device: torch.device) -> None:
        aims, controls = zip(*(spec.plan.judges[: place + 1][-1] for spec in specs), strict=True)
        self.heads = HeadBatch(aims, device)
        numbers = [
            (x.strength * (place < len(y.plan.judges)), x.softness) for x, y in zip(controls, specs, strict=True)
        ]
        self.strengths, self.softness = upload(numbers, device, torch.float32).T


class LookaheadExecutor(Executor):
    def __init__(self, model: ModelAccess) -> None:
        super().__init__(model)
        slots, (layers, _, kv_heads, _, head_dim) = len(model.pooled), model.cache.values.shape
        self._eos = upload(list(model.eos), self.device, torch.int64)
        self._outputs = torch.full((slots, 1), -1, device=self.device)  # as wide as the largest `max_tokens`
        # Each slot's last winner, which has run already: its keys, its values and its final state.
        self._has_winner = np.zeros(slots, bool)
        self._winners = [
            *model.cache.keys.new_empty(2, slots, layers, kv_heads, head_dim),
            model.cache.keys.new_empty(model.pooled.shape),
        ]
        self._pass = ReplayedPass(model, model.table) if model.table else partial(eager_pass, model)
        self._tried: tuple[Tensor, Tensor, list[Tensor]] | None = None  # from `rescore` to `commit`

    def join(self, slot: int, spec: RowSpec, output: Sequence[int]) -> None:
        super().join(slot, spec, output)
        if (short := spec.max_tokens - self._outputs.shape[1]) > 0:
            self._outputs = F.pad(self._outputs, (0, short), value=-1)
        self._outputs[slot].fill_(-1)[: len(output)] = upload(output, self.device, torch.int64)
        self._has_winner[slot] = False

    def before(self, rows: Rows) -> tuple[np.ndarray, Tensor] | None:
        places = np.flatnonzero(self._has_winner[rows.slots])
        if not len(places):
            return None
        positions = rows.lengths[places] - 1
        where = np.stack([rows.slots[places], rows.pages[places, positions // PAGE], positions % PAGE])
        at, pages, offsets = upload(where, self.device)
        keys, values, states = (part[at] for part in self._winners)
        self.model.cache.write(slice(None), pages, offsets, keys, values)
        return places, states

    def rescore(self, rows: Rows, logits: Tensor, bias: BiasRows) -> Tensor:
        """Float32 logits with the head's bonus on each candidate, and -inf elsewhere."""
        settings = self.constant(_Settings, rows.slots)
        logits = self._without_repeats(rows, logits.float(), settings)
        ids, likely = _candidates(logits, bias, settings)
        # Dropping the unlikely ones saves a CPU much work. On a GPU, counting them would cost a wait.
        counts = settings.candidates.clip(max=ids.shape[1])
        if logits.is_cpu and not self.model.table:
            counts = likely.sum(1).clamp_(min=1).numpy()
        owners, ranks = upload(np.stack(ragged(counts)), self.device)
        tokens = ids[owners, ranks]

        *_, states = parts = self._pass(rows, tokens, counts)
        self._tried = ids, upload(counts.cumsum() - counts, self.device), parts

        lengths = upload(rows.lengths + 1 - settings.pools_from, self.device, torch.float32)[owners]
        # An end-of-text token's state says nothing of the text, so the head judges the text as it would stand.
        added = (tokens[:, None] != self._eos).all(1).float()
        sums, scores = self.model.pooled[rows.at[owners]] + added[:, None] * states, logits[owners, tokens]
        means = sums / (lengths - 1 + added).clamp(min=1)[:, None]
        for judge in settings.judges:
            softness = judge.softness[owners]
            scores += judge.strengths[owners] * lengths * softness * judge.heads.logprobs(means, owners, softness)
        scores = scores.where(likely[owners, ranks], -math.inf)
        return torch.full_like(logits, -math.inf).index_put_((owners, tokens), scores)

    def commit(self, rows: Rows, tokens: Tensor) -> None:
        assert self._tried
        (ids, firsts, parts), self._tried = self._tried, None
        winners = (firsts + (ids == tokens[:, None]).int().argmax(1)).clamp_(max=len(parts[0]) - 1)
        for kept, part in zip(self._winners, parts, strict=True):
            kept[rows.at] = part[winners]
        self._has_winner[rows.slots] = True
        written = rows.lengths - self.constant(_Settings, rows.slots).prompt_lengths
        self._outputs[rows.at, upload(written, self.device)] = tokens

    def _without_repeats(self, rows: Rows, logits: Tensor, settings: _Settings) -> Tensor:
        """A head likes a good phrase as much each time, and the cutoff would drop the ways out of a loop."""
        outputs = self._outputs[rows.at, : settings.longest_output]
        followed = (outputs[:, :-1] == rows.tokens[:, None]) & (outputs[:, 1:] >= 0)
        return logits.scatter_add(1, outputs[:, 1:].clamp(min=0), followed * -settings.pair_penalties[:, None])


def _candidates(logits: Tensor, bias: BiasRows, settings: _Settings) -> tuple[Tensor, Tensor]:
    """Each row's best tokens with its bias, best first, and which of them are probable enough to win."""
    most = min(int(settings.candidates.max()), logits.shape[1])
    scores, ids = drop_nan_(biased_scores(logits, bias, torch.empty_like(logits))).topk(most)
    likely = (scores >= scores[:, :1] + settings.margins[:, None]) & (scores > -math.inf)
    return ids, likely & (torch.arange(most, device=logits.device) < settings.most[:, None])
