"""Attention, forward and backward, for tokens that are tried on dense copies of rows' caches."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tiltlm_engine.models.attention import visible
from tiltlm_engine.models.gradients import TracedAttend
from tiltlm_kernels.attention import Scoring
from tiltlm_kernels.layers import Pullback
from tiltlm_kernels.pplm import StepSettings
from tiltlm_kernels.pplm.in_torch import traced_attention, update_cache_
from tiltlm_kernels.transfer import upload

Step = tuple[np.ndarray, Tensor]  # settings [R, 6] as a `PagedStep` has them, and norms [R, layers]


class DenseCache:
    """`entries` are [layers, keys and values, R, kv heads, columns, D]; float32, unless the C reads them.

    A row's `lengths` cached positions come first. The last `tried` columns are scratch, for tokens that each see those
    before it. With a `step`, a layer's entries move down their gradient as the backward pass leaves that layer.
    """

    def __init__(
        self, entries: Tensor, lengths: Tensor, tried: int, windows: set[int | None], step: Step | None = None
    ) -> None:
        lengths, width, device = lengths[:, None], entries.shape[4], lengths.device
        self._entries, self.positions = entries, lengths + torch.arange(tried, device=device)  # [R, Q]
        cached = torch.arange(width - tried, device=device)
        columns = torch.cat([cached.where(cached < lengths, lengths + tried), self.positions], 1)
        self._hidden = {  # [R, 1, Q, 1, columns]; padding stands at a position that no token has reached
            window: ~visible(columns[:, None, None, None], self.positions[:, None, :, None, None], window)
            for window in windows
        }
        self._step = step and (_step_settings(step[0], width, device), step[1])

    def traced(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> tuple[Tensor, Pullback]:
        (keys, values), hidden = self._entries[layer], self._hidden[scoring.window]
        out, attention_back = traced_attention(q, k, v, keys, values, hidden, scoring.scale, scoring.cap)

        def back(grad: Tensor) -> Tensor:
            grads, key_descent, value_descent = attention_back(grad)
            if self._step:
                settings, norms = self._step
                update_cache_(key_descent, value_descent, norms[:, layer], settings)
            return grads

        return out, back


def _step_settings(settings: np.ndarray, columns: int, device: torch.device) -> StepSettings:
    firsts, sizes, rising = settings.T[3:, :, None]
    ranks = np.arange(1, columns + 1) - firsts  # from 1, within the window
    mask = np.where((ranks > 0) & (ranks <= sizes), np.where(rising, ranks / sizes.clip(min=1), 1), 0)
    return StepSettings(upload(mask, device, torch.float32), *upload(settings.T[:3].copy(), device))


class DenseAttention(TracedAttend):
    """Tokens lie end to end, cache by cache and row by row."""

    def __init__(self, parts: Sequence[DenseCache]) -> None:
        self._parts, self._sizes = parts, [part.positions.numel() for part in parts]
        self.positions = torch.cat([part.positions.flatten() for part in self._parts])

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        return self.traced(layer, q, k, v, scoring)[0]

    def traced(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> tuple[Tensor, Pullback]:
        shares = zip(self._parts, *map(self._shares, (q, k, v)), strict=True)
        outs, backs = zip(*(part.traced(layer, q, k, v, scoring) for part, q, k, v in shares), strict=True)

        def back(grad: Tensor) -> Tensor:
            return _joined([own(share) for own, share in zip(backs, self._shares(grad), strict=True)])

        return _joined(outs).flatten(1), back

    def _shares(self, x: Tensor) -> Sequence[Tensor]:
        return [x] if len(self._parts) == 1 else x.split(self._sizes)


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))
