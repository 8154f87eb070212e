"""The rows' settings for the masked, normalised step on a steered cache."""

import numpy as np
import torch
from torch import Tensor

from tiltlm_engine.controls.executor import RowSpec
from tiltlm_engine.models.graph_input import GraphInput
from tiltlm_kernels.pplm import Descent, StepSettings, update_cache_
from tiltlm_kernels.transfer import upload


class UpdateSettings:
    def __init__(self, specs: list[RowSpec], device: torch.device) -> None:
        controls = [spec.plan.control for spec in specs]
        steps = [(x.step_size, x.gamma, not x.has_head) for x in controls]
        self.steps = [upload(own, device, torch.float32) for own in zip(*steps, strict=True)]
        windows = [(x.window, x.window_side == "oldest", x.decay) for x in controls]
        self._windows, self._oldest, self._decays = np.array(windows).T[:, :, None]

    def mask(self, lengths: np.ndarray, columns: int) -> np.ndarray:
        """[R, columns]: how much of its gradient each cached position takes."""
        cached = lengths[:, None] - 1
        windowed = (self._windows > 0) & (self._windows < cached)
        sizes = np.where(windowed, self._windows, cached)
        ranks = np.arange(1, columns + 1) - np.where(self._oldest, 0, cached - sizes)  # from 1, within the window
        weights = np.where(windowed & (self._decays > 0), ranks / sizes.clip(min=1), 1)
        return np.where((ranks > 0) & (ranks <= sizes), weights, 0).astype(np.float32)


class Update(GraphInput):
    """C -= step_size * G / N^gamma, with N for each row and layer."""

    def __init__(
        self, settings: UpdateSettings, lengths: np.ndarray, columns: int, norms: Tensor, backend: str
    ) -> None:
        self.norms, self._backend = norms, backend  # [R, layers]
        self._settings = [upload(settings.mask(lengths, columns), norms.device), *settings.steps]

    def __call__(self, layer: int, keys: Descent, values: Descent) -> None:
        update_cache_(keys, values, self.norms[:, layer], StepSettings(*self._settings), self._backend)
