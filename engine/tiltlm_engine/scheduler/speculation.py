"""Decides which speculative tokens a decode step verifies, from their chances and a model of the step's cost."""

from dataclasses import dataclass

import numpy as np

from tiltlm_engine.requests.input_batch import InputBatch
from tiltlm_engine.scheduler.ngram_proposer import NgramProposer

SpecTokenIds = dict[int, list[int]]  # by slot: the guesses at the tokens that follow its last


@dataclass(frozen=True)
class StepCosts:
    """Nominal seconds, from the model's sizes. Only their ratios matter, and no clock is read."""

    base: float  # of any pass: reading the weights that all tokens share
    token: float  # of each token in a pass
    context_read: float  # of each cached token of a row
    context_token: float  # of each cached token, for each token of the pass that attends to it
    verification: float  # that a step with speculative tokens costs besides them
    max_rows: int  # of a step that speculates
    max_tokens: int  # of its pass


class Speculator:
    def __init__(self, batch: InputBatch, costs: StepCosts, short_rope_len: int) -> None:
        self._batch, self.costs, self._short_rope_len = batch, costs, short_rope_len
        self._proposers: dict[int, NgramProposer] = {}  # by slot

    def remove(self, slot: int) -> None:
        self._proposers.pop(slot, None)

    def propose(self, slots: np.ndarray) -> SpecTokenIds:
        """The tokens that should save more time than they cost, for a step in which these slots decode."""
        batch, costs, rows = self._batch, self.costs, slots.tolist()
        if any(map(batch.sampling_group.item, rows)):  # beams, or a control that runs passes of its own
            return {}
        lengths = [*map(batch.num_tokens.item, rows)]
        # An accepted token saves its row's share of a plain step.
        context_cost = (costs.context_read + costs.context_token) * sum(lengths)
        saving = costs.token + (costs.base + context_cost) / len(rows)
        spec_token_ids, room, gain = SpecTokenIds(), costs.max_tokens - len(rows), -costs.verification
        for slot, length in zip(rows, lengths, strict=True):
            if not batch.can_speculate.item(slot) or length < batch.len_at_admission.item(slot):  # or redoes its output
                continue
            # Under async scheduling the host lacks the last token, so the first guess stands for that one.
            proposer = self._proposer(slot, length - (pending := batch.is_pending.item(slot)))
            limit = min(room, batch.max_len.item(slot) - 1 - length)
            if not batch.uses_long_rope.item(slot):
                limit = min(limit, self._short_rope_len - length)
            cost = costs.token + costs.context_token * length
            if chances := proposer.chances(limit + pending, cost / saving)[pending:]:
                spec_token_ids[slot] = proposer.propose(pending + len(chances))[pending:]
                room, gain = room - len(chances), gain + sum(chances) * saving - len(chances) * cost
        return spec_token_ids if gain > 0 else {}

    def _proposer(self, slot: int, length: int) -> NgramProposer:
        """The slot's proposer, once it has the first `length` tokens. It is not fed while the batch is large."""
        token_ids, proposer = self._batch.token_ids, self._proposers.get(slot)
        if proposer and length - len(proposer.text) <= self.costs.max_tokens:
            for position in range(len(proposer.text), length):
                proposer.append(token_ids.item(slot, position))
        else:
            proposer = self._proposers[slot] = NgramProposer(token_ids[slot, :length].tolist())
        return proposer
