"""Attention, forward and backward, for tokens that are tried on working copies of rows' caches."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from tiltlm_engine.models.attention import visible
from tiltlm_engine.models.gradients import TracedAttend
from tiltlm_kernels.attention import Scoring
from tiltlm_kernels.layers import Pullback
from tiltlm_kernels.pplm import Descent
from tiltlm_kernels.pplm.in_torch import traced_attention


@dataclass(frozen=True)
class WorkingCache:
    """Rows of like length. A row's cached positions come first, and the last `tried` columns are scratch."""

    entries: Tensor  # [layers, keys and values, R, kv heads, columns, D]; float32, unless the C reads them
    lengths: Tensor  # [R] cached positions
    tried: int  # tokens a row, each of which sees those before it

    def first(self, rows: int) -> "WorkingCache":
        return WorkingCache(self.entries[:, :, :rows], self.lengths[:rows], self.tried)


class CacheUpdate(Protocol):
    """The gradient of cached keys is a sum of outer products, one for each query, and so is that of values."""

    def __call__(self, layer: int, keys: Descent, values: Descent) -> None: ...


class WorkingAttention(TracedAttend):
    """Tokens lie end to end, cache by cache and row by row. An update runs as the backward pass leaves a layer."""

    def __init__(
        self, caches: Sequence[WorkingCache], windows: set[int | None], updates: Sequence[CacheUpdate] = ()
    ) -> None:
        self._parts = [_Part(cache, windows, updates[at] if updates else None) for at, cache in enumerate(caches)]
        self._sizes = [part.positions.numel() for part in self._parts]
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


class _Part:
    def __init__(self, cache: WorkingCache, windows: set[int | None], update: CacheUpdate | None) -> None:
        self._cache, self.update = cache, update
        lengths, device = cache.lengths[:, None], cache.lengths.device
        self.positions = lengths + torch.arange(cache.tried, device=device)  # [R, Q]
        cached = torch.arange(cache.entries.shape[4] - cache.tried, device=device)
        columns = torch.cat([cached.where(cached < lengths, lengths + cache.tried), self.positions], 1)
        self._hidden = {  # [R, 1, Q, 1, columns]; padding stands at a position that no token has reached
            window: ~visible(columns[:, None, None, None], self.positions[:, None, :, None, None], window)
            for window in windows
        }

    def traced(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> tuple[Tensor, Pullback]:
        keys, values = self._cache.entries[layer]
        out, attention_back = traced_attention(
            q, k, v, keys, values, self._hidden[scoring.window], scoring.scale, scoring.cap
        )

        def back(grad: Tensor) -> Tensor:
            grads, key_descent, value_descent = attention_back(grad)
            if self.update:
                self.update(layer, key_descent, value_descent)
            return grads

        return out, back
