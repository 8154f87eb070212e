"""The rows' settings for the masked, normalised step on a steered cache."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from tiltlm_engine.controls.pplm.rows import Member
from tiltlm_engine.runners.graphs import GraphInput
from tiltlm_kernels.pplm import Descent, StepSettings, update_cache_
from tiltlm_kernels.transfer import upload


class Update(GraphInput):
    """C -= step_size * G / N^gamma, with N for each row and layer."""

    def __init__(self, members: Sequence[Member], columns: int, norms: Tensor, backend: str) -> None:
        self.norms, self._backend = norms, backend  # [R, layers]
        mask = upload(np.stack([_window_mask(member, columns) for member in members]), norms.device)
        settings = [(x.plan.control.step_size, x.plan.control.gamma, x.plan.aim is None) for x in members]
        self._settings = [mask, *(upload(own, norms.device, norms.dtype) for own in zip(*settings, strict=True))]

    def __call__(self, layer: int, keys: Descent, values: Descent) -> None:
        update_cache_(keys, values, self.norms[:, layer], StepSettings(*self._settings), self._backend)


def _window_mask(member: Member, columns: int) -> np.ndarray:
    control, cached = member.plan.control, member.length - 1
    mask = np.zeros(columns, np.float32)
    if not 0 < control.window < cached:
        mask[:cached] = 1
        return mask
    first = 0 if control.window_side == "oldest" else cached - control.window
    mask[first : first + control.window] = np.arange(1, control.window + 1) / control.window if control.decay else 1
    return mask
