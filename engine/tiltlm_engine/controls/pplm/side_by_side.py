"""PPLM in C or torch, on copies of the caches that lie row beside row."""

import numpy as np
from torch import Tensor

from tiltlm_engine.controls.executor import Rows
from tiltlm_engine.controls.head_batch import HeadBatch
from tiltlm_engine.controls.pplm.caches import Group, Homes
from tiltlm_engine.controls.pplm.executor import PplmExecutor, stages
from tiltlm_engine.controls.pplm.losses import HeadLoss, LossSettings
from tiltlm_engine.controls.pplm.rows import PplmRows, Settings
from tiltlm_engine.controls.pplm.update import Update, UpdateSettings
from tiltlm_engine.kv_cache.pages import length_classes
from tiltlm_engine.models.access import ModelAccess
from tiltlm_engine.models.output_head import Logits
from tiltlm_engine.models.working_attention import WorkingAttention
from tiltlm_kernels.transfer import upload


class SideBySideExecutor(PplmExecutor):
    def __init__(self, model: ModelAccess) -> None:
        super().__init__(model)
        self._homes: Homes = {}

    def release(self, slot: int) -> None:
        super().release(slot)
        if slot in self._homes:
            self._homes.pop(slot)[0].made_for = None

    def after(self, rows: Rows, states: Tensor, logits: Tensor) -> Logits:
        decoder, own = self.model.decoder, PplmRows.of(rows, self.constant(Settings, rows.slots))
        kinds = length_classes(own.lengths) - 64 * own.horizons  # rows that look ahead for a head sort first
        order = np.lexsort((own.slots, -own.iterations, kinds))
        groups = [Group(self.model.cache, self._homes, own[order[kinds[order] == kind]]) for kind in np.unique(kinds)]
        own = own[order]
        for least, times in stages(own):  # the rows that stay are always the first of their group
            counts = [(group, int(np.count_nonzero(group.rows.iterations >= least))) for group in groups]
            self._stage([x for x in counts if x[1]], own[own.iterations >= least], rows, states, logits, times)

        attention = WorkingAttention([group.steered for group in groups], decoder.windows)
        steered = self.model.forward(rows.tokens[upload(order, self.device)], attention, own.slots)
        for group in groups:
            group.store()
        return self.model.head(steered[upload(order.argsort(), self.device)])

    def _stage(
        self, groups: list[tuple[Group, int]], own: PplmRows, rows: Rows, states: Tensor, clean: Tensor, times: int
    ) -> None:
        """`own` are the first so many rows of each group."""
        model, places, updates, head = self.model, upload(own.places, self.device), [], None
        for group, count in groups:
            settings = self.constant(UpdateSettings, group.rows.slots[:count]).at(group.rows.lengths[:count])
            updates.append(Update(settings, group.steered.entries.shape[4], group.norms[:count]))
        windows = model.decoder.windows
        attention = WorkingAttention([group.steered.first(count) for group, count in groups], windows, updates)
        if ahead := [group.clean.first(count) for group, count in groups if group.clean]:
            judged = own[own.horizons > 0]
            heads, at = self.constant(HeadBatch.of_rows, judged.slots), places[: len(judged)]
            head = HeadLoss(judged, heads, model.pooled[rows.at[at]], states[at]), WorkingAttention(ahead, windows)
        slots = rows.at[places]
        losses = self._losses(own, self.constant(LossSettings, own.slots), clean.index_select(0, places), slots)
        inputs = model.decoder.embedded(rows.tokens[places])
        for _ in range(times):
            self._iterate(inputs, slots, attention, losses, head)
