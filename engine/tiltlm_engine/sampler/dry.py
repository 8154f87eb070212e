"""DRY, the penalty on a token that would extend a run which has occurred before. Its state is on the device."""

import numpy as np
import torch
from torch import Tensor

from tiltlm_engine.base.staged_writes import StagedWrites
from tiltlm_engine.requests.input_batch import InputBatch
from tiltlm_engine.requests.sampling_params import DRY_WINDOW
from tiltlm_kernels.transfer import upload

MAX_PENALTY = 1e4  # finite, so that a token which a constraint demands can still be drawn
NO_TOKEN = -1  # in a history, for a sequence breaker or a place before the text. It matches nothing


class Dry:
    """Column k of `history` is the token k places before the newest. That of `runs` is how many of the newest tokens
    equal those just before that place, so that drawing column k's token would extend the run."""

    def __init__(self, batch: InputBatch, width: int, device: torch.device, writes: StagedWrites) -> None:
        self._writes = writes
        self._batch, self._device, size = batch, device, batch.size + 1  # the last slot pads CUDA graphs
        self._history = torch.full((size, DRY_WINDOW), NO_TOKEN, dtype=torch.int32, device=device)
        self._runs = torch.zeros_like(self._history)
        self._is_breaker = torch.zeros(size, width, dtype=torch.bool, device=device)
        self._settings = torch.zeros(size, 4, device=device)  # multiplier, log of the base, allowed length, window
        self._lags = torch.arange(1, DRY_WINDOW + 1, dtype=torch.float32, device=device)
        self.slots = set[int]()  # those whose multiplier is not 0

    def add(self, slots: list[int]) -> None:
        """Finds the runs in each of these sequences' prompt and output so far."""
        states, settings = np.zeros((2, len(slots), DRY_WINDOW), np.int32), []
        is_breaker = np.zeros((len(slots), width := self._is_breaker.shape[1]), bool)
        for row, slot in enumerate(slots):
            request, params = self._batch.sequences[slot].request, self._batch.sequences[slot].request.params
            is_breaker[row, request.dry_breakers] = True
            ids = self._batch.token_ids[slot, : self._batch.num_tokens[slot]][: -DRY_WINDOW - 1 : -1]
            is_kept = (ids < width) & ~is_breaker[row, ids.clip(max=width - 1)]
            states[0, row], states[0, row, : len(ids)] = NO_TOKEN, np.where(is_kept, ids, NO_TOKEN)
            states[1, row] = _find_runs(states[0, row])
            window = DRY_WINDOW if params.dry_penalty_last_n < 0 else min(params.dry_penalty_last_n, DRY_WINDOW)
            settings.append((params.dry_multiplier, np.log(params.dry_base), params.dry_allowed_length, window))
        tensors = self._history, self._runs, self._is_breaker, self._settings
        for tensor, values in zip(tensors, (*states, is_breaker, settings), strict=True):
            self._writes.write_rows(tensor, slots, values)
        self.slots.update(slots)

    def fork(self, parents: list[int], children: list[int]) -> None:
        sources, targets = upload([parents, children], self._device)
        for state in (self._history, self._runs, self._is_breaker, self._settings):
            state[targets] = state[sources]
        self.slots.update(child for parent, child in zip(parents, children, strict=True) if parent in self.slots)

    def remove(self, slots: list[int]) -> None:
        if removed := list(self.slots.intersection(slots)):
            self._settings.index_fill_(0, upload(removed, self._device), 0)
            self.slots.difference_update(removed)

    def apply_(self, logits: Tensor, slot_indices: Tensor) -> None:
        """Penalises float32 logits in place. A token with several runs pays for the longest."""
        multiplier, log_base, allowed_length, window = self._settings[slot_indices].T[:, :, None]
        history = self._history[slot_indices]
        excess = torch.minimum(self._runs[slot_indices], window - self._lags).sub_(allowed_length)
        penalties = (excess * log_base).exp_().mul_(multiplier).clamp_(max=MAX_PENALTY)
        penalties, token_ids = penalties.where((excess >= 0) & (history >= 0), 0), history.clamp_(min=0).long()
        logits.scatter_reduce_(1, token_ids, logits.gather(1, token_ids).sub_(penalties), "amin")

    def advance(self, slot_indices: Tensor, token_ids: Tensor) -> None:
        history, is_breaker = self._history[slot_indices], self._is_breaker[slot_indices, token_ids][:, None]
        newest = token_ids[:, None].int().masked_fill_(is_breaker, NO_TOKEN)
        runs = self._runs[slot_indices].add_(1).masked_fill_((history != newest) | is_breaker, 0)
        self._runs.index_copy_(0, slot_indices, runs)
        self._history.index_copy_(0, slot_indices, torch.cat([newest, history[:, :-1]], 1))


def _find_runs(history: np.ndarray) -> np.ndarray:
    runs, lags = np.zeros_like(history), np.arange(1, len(history))
    for depth, token in enumerate(history.tolist()):
        lags = lags[lags + depth < len(history)]
        if token == NO_TOKEN or not len(lags := lags[history[lags + depth] == token]):
            break
        runs[lags - 1] += 1
    return runs
