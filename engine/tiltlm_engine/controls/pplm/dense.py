"""PPLM in C or torch, on dense copies of the caches, in which rows of like length lie side by side."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tiltlm_engine.controls.executor import Rows
from tiltlm_engine.controls.head_batch import HeadBatch
from tiltlm_engine.controls.pplm.executor import PplmExecutor, stages
from tiltlm_engine.controls.pplm.losses import HeadLoss, LossSettings
from tiltlm_engine.controls.pplm.rows import PplmRows, Settings
from tiltlm_engine.kv_cache.pages import PAGE, length_classes, own_pages, pages_for
from tiltlm_engine.models.access import ModelAccess
from tiltlm_engine.models.attention import visible
from tiltlm_engine.models.decoder import TracedAttend
from tiltlm_engine.models.output_head import Logits
from tiltlm_kernels import native
from tiltlm_kernels.attention import Scoring
from tiltlm_kernels.layers import Pullback
from tiltlm_kernels.pplm import StepSettings
from tiltlm_kernels.pplm.in_torch import traced_attention, update_cache_
from tiltlm_kernels.transfer import upload

SPARE_COLUMNS = 3 * PAGE  # laying out anew takes time, and memory for the old caches beside the new
COPY_BYTES = 16  # a row's pages, two float32 copies, and their padding
Step = tuple[np.ndarray, Tensor]  # settings [R, 6] as a `PagedStep` has them, and norms [R, layers]
Homes = dict[int, tuple["Group", int]]  # by slot: a group, and the row in it


class DenseExecutor(PplmExecutor):
    def __init__(self, model: ModelAccess) -> None:
        super().__init__(model)
        self._homes: Homes = {}

    def release(self, slot: int) -> None:
        super().release(slot)
        if slot in self._homes:
            self._homes.pop(slot)[0].is_whole = False

    def after(self, rows: Rows, states: Tensor, logits: Tensor) -> Logits:
        own = self.constant(Settings, rows.slots).this_step(rows)
        kinds = length_classes(own.lengths) - 64 * own.horizons  # rows that look ahead for a head sort first
        order = np.lexsort((own.slots, -own.iterations, kinds))
        groups = [self._group(own[order[kinds[order] == kind]]) for kind in np.unique(kinds)]
        own = own[order]
        for least, times in stages(own):  # the rows that stay are always the first of their group
            counts = [(group, int(np.count_nonzero(group.rows.iterations >= least))) for group in groups]
            self._stage([x for x in counts if x[1]], own[own.iterations >= least], rows, states, logits, times)

        attention = DenseAttention([group.steered_cache(len(group.rows), moves=False) for group in groups])
        steered = self.model.forward(rows.tokens[upload(order, self.device)], attention, own.slots)
        for group in groups:
            group.end_step()
        return self.model.head(steered[upload(order.argsort(), self.device)])

    def _group(self, rows: PplmRows) -> "Group":
        """The last step's, while the same rows go on. No variable holds an old one, so that it is freed in time."""
        first = int(rows.slots[0])
        fits = first in self._homes and self._homes[first][0].fits(rows)
        group = self._homes[first][0] if fits else Group(self.model, self._homes, rows)
        group.begin_step(rows)
        return group

    def _stage(
        self, groups: list[tuple["Group", int]], own: PplmRows, rows: Rows, states: Tensor, clean: Tensor, times: int
    ) -> None:
        """`own` are the first so many rows of each group."""
        model, places, head = self.model, upload(own.places, self.device), None
        attention = DenseAttention([group.steered_cache(count, moves=True) for group, count in groups])
        if ahead := [group.clean_cache(count) for group, count in groups if group.horizon]:
            judged = own[own.horizons > 0]
            heads, at = self.constant(HeadBatch.of_rows, judged.slots), places[: len(judged)]
            head = HeadLoss(judged, heads, model.pooled[rows.at[at]], states[at]), DenseAttention(ahead)
        slots = rows.at[places]
        losses = self._losses(own, self.constant(LossSettings, own.slots), clean.index_select(0, places), slots)
        inputs = model.decoder.embedded(rows.tokens[places])
        for _ in range(times):
            self._iterate(inputs, slots, attention, losses, head)


class Group:
    """The caches of rows of like length and one horizon. It lives as long as `homes` has one of them in it.

    `steered` and `clean` are [layers, keys and values, rows, kv heads, columns, D].
    """

    def __init__(self, model: ModelAccess, homes: Homes, rows: PplmRows) -> None:
        self._cache, self._windows = model.cache, model.decoder.windows
        self.rows, self.horizon, self.is_whole = rows, int(rows.horizons[0]), True
        self._numbers, longest = torch.arange(len(rows), device=model.cache.keys.device), int(rows.lengths.max())
        columns = min(pages_for(longest) * PAGE + SPARE_COLUMNS, int(rows.most_cached.max()))
        self.clean: Tensor | None = None  # a copy of the rows' pages, if they run soft tokens
        self._take_steered(homes, columns)
        # Now, so that the old steered caches are free before the clean copy needs memory.
        homes.update({slot: (self, number) for number, slot in enumerate(rows.slots.tolist())})
        if self.horizon:
            pages = self._cache.keys  # the C widens them as it reads, and torch cannot
            self.clean = self._zeros(columns + self.horizon, pages.dtype if native.takes(pages) else torch.float32)
            self._read(rows, self.clean[..., :longest, :])

    def fits(self, rows: PplmRows) -> bool:
        same = self.is_whole and rows.slots.tobytes() == self.rows.slots.tobytes() and rows.horizons[0] == self.horizon
        return same and rows.lengths.max() <= self.steered.shape[4]

    def begin_step(self, rows: PplmRows) -> None:
        """Copies the newest token from the pages to the clean cache."""
        self.rows, self._longest, positions = rows, int(rows.lengths.max()), rows.lengths - 1
        self._positions = upload(positions, self._numbers.device)
        if self.clean is not None:
            places = np.stack([rows.pages[np.arange(len(rows)), positions // PAGE], positions % PAGE])
            pages, offsets = upload(places, self._numbers.device)
            newest = self._cache.keys[:, pages, :, :, offsets], self._cache.values[:, pages, :, offsets]
            self.clean[:, :, self._numbers, :, self._positions] = torch.stack(newest, 2).to(self.clean.dtype)

    def steered_cache(self, count: int, moves: bool) -> "DenseCache":
        """Of the first so many rows, and so is the next."""
        step = (self.rows.steps[:count], self.norms[:count]) if moves else None
        return DenseCache(
            self.steered[:, :, :count, :, : self._longest], self._positions[:count], 1, self._windows, step
        )

    def clean_cache(self, count: int) -> "DenseCache":
        assert self.clean is not None
        entries = self.clean[:, :, :count, :, : self._longest + self.horizon]
        return DenseCache(entries, self._positions[:count] + 1, self.horizon, self._windows)

    def end_step(self) -> None:
        """Leave each row its steered cache, with the token that was tried last as its newest position."""
        tried = self.steered[..., self._longest - 1, :].movedim(2, 0).clone()
        self.steered[:, :, self._numbers, :, self._positions] = tried

    def _take_steered(self, homes: Homes, columns: int) -> None:
        slots = self.rows.slots.tolist()
        for old, _ in filter(None, map(homes.get, slots)):
            old.clean, old.is_whole = None, False
        # Float32 whatever the model's precision: an iteration moves a key by far less than 16 bits resolve.
        self.steered: Tensor = self._zeros(columns, torch.float32)
        self.norms: Tensor = self.steered.new_zeros(
            len(slots), len(self.steered)
        )  # what each gradient was last divided by
        for number, (slot, length) in enumerate(zip(slots, self.rows.lengths.tolist(), strict=True)):
            own = self.steered[:, :, number : number + 1, :, : length - 1]
            if slot in homes:
                old, there = homes[slot]
                own.copy_(old.steered[:, :, there : there + 1, :, : length - 1])
                self.norms[number] = old.norms[there]
            else:  # the two caches are equal after the prompt
                self._read(self.rows[number : number + 1], own)

    def _zeros(self, columns: int, dtype: torch.dtype) -> Tensor:
        layers, _, kv_heads, _, head_dim = self._cache.values.shape
        return self._cache.values.new_zeros(layers, 2, len(self.rows), kv_heads, columns, head_dim, dtype=dtype)

    def _read(self, rows: PplmRows, into: Tensor) -> None:
        table = upload(own_pages(rows.pages, rows.lengths), into.device)
        for layer, parts in enumerate(into):
            for part, read in zip(parts, self._cache.read(layer, table), strict=True):
                part.copy_(read[:, :, : into.shape[4]])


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
