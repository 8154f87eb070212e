"""PPLM's rows, as one step sees them."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from tiltlm_engine.controls.executor import Rows, RowSpec


class Settings:
    """By row, on the host."""

    def __init__(self, specs: list[RowSpec], device: torch.device) -> None:
        controls = [spec.plan.control for spec in specs]
        self._iterations = np.array([x.iterations if x.step_size else 0 for x in controls])
        self._grad_lengths = np.array([math.inf if x.grad_length is None else x.grad_length for x in controls])
        self._horizons = np.array([x.horizon if x.has_head else 0 for x in controls])
        lengths = [(x.prompt_length, x.prompt_length + x.max_tokens - 1, x.pools_from) for x in specs]
        self._prompt_lengths, self._most_cached, self._pools_from = np.array(lengths).T
        self._steps = np.array([(x.step_size, x.gamma, not x.has_head) for x in controls])
        windows = [(x.window, x.window_side == "oldest", x.decay) for x in controls]
        self._windows, self._oldest, self._decays = np.array(windows).T

    def this_step(self, rows: Rows) -> "PplmRows":
        generated, cached = rows.lengths - self._prompt_lengths, rows.lengths - 1
        # A lone first token has no cache to move.
        iterations = self._iterations * ((generated < self._grad_lengths) & (cached > 0))
        windowed = (self._windows > 0) & (self._windows < cached)
        sizes = np.where(windowed, self._windows, cached)
        firsts = np.where(self._oldest, 0, cached - sizes)
        return PplmRows(
            places=np.arange(len(rows.slots)),
            slots=rows.slots,
            pages=rows.pages,
            lengths=rows.lengths,
            most_cached=self._most_cached,
            generated=generated,
            judged=rows.lengths - self._pools_from,
            iterations=iterations,
            horizons=self._horizons * (iterations > 0),
            steps=np.column_stack([self._steps, firsts, sizes, windowed * self._decays]).astype(np.float32),
        )


@dataclass(frozen=True)
class PplmRows:
    """Each field has an entry for each row."""

    places: np.ndarray  # among the executor's rows
    slots: np.ndarray
    pages: np.ndarray
    lengths: np.ndarray
    most_cached: np.ndarray
    generated: np.ndarray
    judged: np.ndarray  # positions in the head's mean
    iterations: np.ndarray
    horizons: np.ndarray  # the soft tokens that this step runs
    steps: np.ndarray  # [R, 6], as a `PagedStep` has them

    def __len__(self) -> int:
        return len(self.slots)

    def __getitem__(self, rows: np.ndarray | slice) -> "PplmRows":
        return PplmRows(*(field[rows] for field in vars(self).values()))
