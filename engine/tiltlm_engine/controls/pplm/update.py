"""The rows' settings for the masked, normalised step on a steered cache."""

import numpy as np
import torch
from torch import Tensor

from tiltlm_engine.controls.executor import RowSpec
from tiltlm_kernels.pplm import Descent, StepSettings
from tiltlm_kernels.pplm.in_torch import update_cache_
from tiltlm_kernels.transfer import upload


class UpdateSettings:
    def __init__(self, specs: list[RowSpec], device: torch.device) -> None:
        controls = [spec.plan.control for spec in specs]
        self._steps = np.array([(x.step_size, x.gamma, not x.has_head) for x in controls])
        windows = [(x.window, x.window_side == "oldest", x.decay) for x in controls]
        self._windows, self._oldest, self._decays = np.array(windows).T

    def at(self, lengths: np.ndarray) -> np.ndarray:
        """[R, 6], as `PagedStep` has them."""
        cached = lengths - 1
        windowed = (self._windows > 0) & (self._windows < cached)
        sizes = np.where(windowed, self._windows, cached)
        firsts = np.where(self._oldest, 0, cached - sizes)
        return np.column_stack([self._steps, firsts, sizes, windowed * self._decays]).astype(np.float32)


class Update:
    """C -= step_size * G / N^gamma, with N for each row and layer, on caches that lie row beside row."""

    def __init__(self, settings: np.ndarray, columns: int, norms: Tensor) -> None:
        firsts, sizes, rising = settings.T[3:, :, None]
        ranks = np.arange(1, columns + 1) - firsts  # from 1, within the window
        mask = np.where((ranks > 0) & (ranks <= sizes), np.where(rising, ranks / sizes.clip(min=1), 1), 0)
        self._norms = norms  # [R, layers]
        self._settings = StepSettings(
            upload(mask, norms.device, torch.float32), *upload(settings.T[:3].copy(), norms.device)
        )

    def __call__(self, layer: int, keys: Descent, values: Descent) -> None:
        update_cache_(keys, values, self._norms[:, layer], self._settings)
