"""Look-ahead: runs the top-k next tokens (candidates), rescores them with a classifier, and keeps the winner's KV."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tiltlm_engine.assets.heads import HeadTarget
from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.base.fields import Number, param
from tiltlm_engine.controls.base import HeadControl, PlanScope, register_control
from tiltlm_engine.controls.executor import ControlBatch, ControlExecutor, ControlPlan, ModelContext
from tiltlm_engine.controls.head_batch import HeadBatch
from tiltlm_engine.controls.lookahead.params import LookaheadParams
from tiltlm_engine.models.forward_batch import ForwardBatch
from tiltlm_engine.models.graphs import batch_size_bucket
from tiltlm_kernels import BiasRows
from tiltlm_kernels.backends import flatten_ranges, next_power_of_2
from tiltlm_kernels.sampling.torch_scores import biased_scores, replace_nan_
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
    def top_k(self) -> int:  # the request's default, since only the candidates can be sampled
        return self.candidates

    def plan(self, scope: PlanScope) -> "LookaheadPlan":
        """Resolves the head of this and of each other look-ahead in the request, whose scores the executor adds up."""
        heads = [(scope.assets.head_target(x.head, x.label), x) for x in (self, *scope.others)]
        plan = partial(LookaheadPlan, executor=LookaheadExecutor, control=self, passes=self.candidates)
        return plan(head_target=heads[0][0], heads=heads, temperature=scope.temperature)


@dataclass(frozen=True, eq=False, kw_only=True)
class LookaheadPlan(ControlPlan):
    heads: list[tuple[HeadTarget, Lookahead]]  # one for each of the request's look-ahead controls
    temperature: float


class _Settings:
    def __init__(self, plans: list[LookaheadPlan], device: torch.device) -> None:
        """Gathers the look-ahead settings of a batch's rows into arrays and device tensors."""
        self.num_candidates = np.array([plan.control.candidates for plan in plans])
        numbers = [(x.control.candidates, x.control.cutoff, x.control.pair_penalty, x.temperature) for x in plans]
        self.max_rank, cutoff, self.pair_penalty, temperature = upload(numbers, device, torch.float32).T
        self.log_cutoff = temperature.clamp(min=1) * cutoff.log()  # how far below the best logit a candidate may be
        self.heads: list[Any] = []  # entry i has each row's i-th head; a row with fewer gets a strength of 0
        for i in range(max(len(plan.heads) for plan in plans)):
            targets, controls = zip(*(plan.heads[: i + 1][-1] for plan in plans), strict=True)
            scales = [(x.strength * (i < len(plan.heads)), x.softness) for x, plan in zip(controls, plans, strict=True)]
            self.heads.append((HeadBatch(targets, device), *upload(scales, device, torch.float32).T))


class LookaheadExecutor(ControlExecutor):
    def __init__(self, context: ModelContext) -> None:
        super().__init__(context)
        num_slots, self._eos = len(self.hidden_state_sums), upload(list(self.eos), self.device, torch.int64)
        self._output_ids = torch.full((num_slots, 1), -1, device=self.device)  # padded with -1
        self._allocate_candidates(1)
        # The candidate that a slot last sampled has already run, so its K, V and hidden state serve the next step.
        self._winners = self.kv_cache.token_buffer(num_slots)
        self._winner_states = self._candidate_states.new_empty(self.hidden_state_sums.shape)
        self._has_winner = np.zeros(num_slots, bool)

    def add(self, slot: int, plan: ControlPlan, output_ids: list[int]) -> None:
        super().add(slot, plan, output_ids)
        self._reserve_outputs(len(output_ids))
        self._output_ids[slot].fill_(-1)[: len(output_ids)] = upload(output_ids, self.device, torch.int64)
        self._has_winner[slot] = False  # a new sequence has no candidate whose K and V could be reused

    def before_forward(self, slots: np.ndarray, positions: np.ndarray) -> tuple[np.ndarray, Tensor] | None:
        """Stores the K and V of each last sampled candidate in the cache, so its sequence skips the forward pass."""
        slots, positions = slots[self._has_winner[slots]], positions[self._has_winner[slots]]
        if not len(slots):
            return None
        self.kv_cache.store_tokens(self._winners, slots, positions)
        return slots, self._winner_states[upload(slots, self.device)]

    def rescore(self, batch: ControlBatch, logits: Tensor, bias: BiasRows) -> Tensor:
        """Returns float32 logits with the heads' bonus on each candidate, and -inf elsewhere."""
        settings = self.settings_for(_Settings, batch.slots)
        logits = self._penalise_repeated_bigrams(batch, logits.float(), settings)
        candidate_ids, is_likely = _top_candidates(logits, bias, settings)  # likely: within a cutoff of the best one
        counts = settings.num_candidates.clip(max=candidate_ids.shape[1])
        if logits.is_cpu and not self.pads_for_graphs:  # a CPU skips the unlikely ones; on a GPU that would need a sync
            counts = is_likely.sum(1).clamp_(min=1).numpy()
        rows, ranks = upload(np.stack(flatten_ranges(counts)), self.device)
        hidden_states = self._run_candidates(batch, token_ids := candidate_ids[rows, ranks], counts)
        self._candidate_ids, self._first_candidates = candidate_ids, upload(counts.cumsum() - counts, self.device)

        lengths = upload(batch.seq_lens + 1 - batch.pooling_starts, self.device, torch.float32)[rows]
        # A head reads the mean hidden state from `pooling_starts` on. EOS's says nothing of the text, so is left out.
        counted = (token_ids[:, None] != self._eos).all(1).float()
        sums = self.hidden_state_sums[batch.slot_indices[rows]] + counted[:, None] * hidden_states
        scores = logits[rows, token_ids]
        means = sums / (lengths - 1 + counted).clamp(min=1)[:, None]
        for heads, strengths, head_temperatures in settings.heads:
            temperature = head_temperatures[rows]
            scores += strengths[rows] * lengths * temperature * heads.label_logprobs(means, rows, temperature)
        scores = scores.where(is_likely[rows, ranks], -math.inf)
        return torch.full_like(logits, -math.inf).index_put_((rows, token_ids), scores)

    def commit(self, batch: ControlBatch, token_ids: Tensor) -> None:
        """Keeps the sampled candidate's K, V and hidden state, so that the token need not run again."""
        num_generated = batch.seq_lens - batch.prompt_lens
        self._reserve_outputs(num_generated.max() + 1)
        self._output_ids[batch.slot_indices, upload(num_generated, self.device)] = token_ids
        if batch.must_run.all():
            return
        ranks = (self._candidate_ids == token_ids[:, None]).int().argmax(1)
        winners = (self._first_candidates + ranks).clamp_(max=len(self._candidate_states) - 1)
        by_group = len(self.kv_cache.windows), -1
        kept, candidates = (x.memory.unflatten(0, by_group) for x in (self._winners, self._candidates))
        kept[:, batch.slot_indices] = candidates[:, winners]
        self._winner_states[batch.slot_indices], self._has_winner[batch.slots] = (
            self._candidate_states[winners],
            ~batch.must_run,
        )

    def _run_candidates(self, batch: ControlBatch, token_ids: Tensor, counts: np.ndarray) -> Tensor:
        """Runs `counts` candidates for each sequence into `_candidates`, and returns their hidden states."""
        size = batch_size_bucket(len(token_ids)) if self.pads_for_graphs else len(token_ids)
        if size > len(self._candidate_states):
            self._allocate_candidates(next_power_of_2(size))
        slots = batch.slots.repeat(counts)
        positions = batch.seq_lens.repeat(counts)
        hidden_states = self._candidate_states
        forward = ForwardBatch.build(self.kv_cache, self.steering.active, token_ids, slots, positions)
        forward = forward.as_candidates(counts, self._candidates)
        if self.pads_for_graphs:
            forward.pad(size, self.padding_slot)
        self.run("look-ahead's pass", lambda inputs: [hidden_states[:size].copy_(self.model.forward(inputs))], forward)
        return hidden_states[: len(token_ids)]

    def _allocate_candidates(self, size: int) -> None:
        """Allocates the K and V of `size` candidates, and their hidden states."""
        self._candidates = self.kv_cache.token_buffer(size)
        self._candidate_states = self.model.norm.weight.new_empty(size, self.hidden_state_sums.shape[1])

    def _reserve_outputs(self, length: int) -> None:
        """Widens the table of output tokens, if it cannot hold `length` of them."""
        if length > (width := self._output_ids.shape[1]):
            self._output_ids = F.pad(self._output_ids, (0, 2 * length + 64 - width), value=-1)

    def _penalise_repeated_bigrams(self, batch: ControlBatch, logits: Tensor, settings: _Settings) -> Tensor:
        """Lowers each token that has followed the last token before, since a head rewards a phrase at every repeat."""
        outputs = self._output_ids[batch.slot_indices, : (batch.seq_lens - batch.prompt_lens).max() + 1]
        followed = (outputs[:, :-1] == batch.input_ids[:, None]) & (outputs[:, 1:] >= 0)
        return logits.scatter_add(1, outputs[:, 1:].clamp(min=0), followed * -settings.pair_penalty[:, None])


def _top_candidates(logits: Tensor, bias: BiasRows, settings: _Settings) -> tuple[Tensor, Tensor]:
    """Each row's likeliest token ids under its bias, best first, and which of them pass the cutoff."""
    k = min(int(settings.num_candidates.max()), logits.shape[1])
    scores, token_ids = replace_nan_(biased_scores(logits, bias, torch.empty_like(logits))).topk(k)
    is_likely = (scores >= scores[:, :1] + settings.log_cutoff[:, None]) & (scores > -math.inf)
    return token_ids, is_likely & (torch.arange(k, device=logits.device) < settings.max_rank[:, None])
