"""Each slot's counts of its tokens, on the device, and the penalties that come of them."""

import numpy as np
import torch
from torch import Tensor

from tiltlm_engine.requests.slots import SEARCHES, Slots
from tiltlm_engine.sampler.groups import Group
from tiltlm_kernels.sampling.penalties import IN_OUTPUT, IN_PROMPT, penalise_
from tiltlm_kernels.transfer import upload


class Penalties:
    def __init__(self, slots: Slots, width: int, device: torch.device) -> None:
        self._slots, self._device = slots, device
        self._counts = torch.empty(slots.size, width, dtype=torch.int32, device=device)  # written only where needed
        self._uses = torch.full((slots.size,), IN_OUTPUT, dtype=torch.int32, device=device)
        self._penalties = torch.empty(slots.size, 3, dtype=torch.float32, device=device)

    @property
    def by_slot(self) -> list[Tensor]:
        return [self._counts, self._penalties]

    def join(self, joined: np.ndarray) -> None:
        slots, width = self._slots, self._counts.shape[1]
        penalties, places, counts = [], [], []
        for slot in (rows := joined[slots.penalised[joined] > 0]).tolist():
            prepared, request = slots.samples[slot].prepared, slots.samples[slot].prepared.request
            penalties.append((request.repetition_penalty, request.presence_penalty, request.frequency_penalty))
            prompt, output = [token for token in set(prepared.prompt_ids) if token < width], slots.output(slot)
            places.append(slot * width + np.array(prompt + output, np.int64))
            counts += [IN_PROMPT] * len(prompt) + [IN_OUTPUT] * len(output)
        if penalties:
            at, added = upload(rows, self._device), upload(counts, self._device, torch.int32)
            self._penalties[at] = upload(penalties, self._device, torch.float32)
            self._counts.index_fill_(0, at, 0).view(-1).scatter_add_(
                0, upload(np.concatenate(places), self._device), added
            )

    def apply_(self, logits: Tensor, owners: np.ndarray) -> None:
        """`owners` has the slot of each row of the float32 logits."""
        rows = np.flatnonzero(self._slots.penalised[owners])
        if len(beams := rows[self._slots.group[owners[rows]] == SEARCHES]):
            at = upload(beams, self._device)
            logits[at] = logits[at].log_softmax(1)  # as in transformers, beams take the penalty on these
        penalise_(logits, upload(rows, self._device), self._counts, self._penalties, upload(owners[rows], self._device))

    def advance(self, group: Group, tokens: Tensor) -> None:
        """Rows with no penalty count too, which costs less than leaving them out."""
        self._counts.view(-1).scatter_add_(
            0, tokens.add(group.at, alpha=self._counts.shape[1]), self._uses[: len(tokens)]
        )
