"""Each slot's counts of its tokens, on the device, and the penalties that come of them."""

import numpy as np
import torch
from torch import Tensor

from tiltlm_engine.requests.slots import SEARCHES, Slots
from tiltlm_kernels.penalties import IN_OUTPUT, IN_PROMPT, NO_PENALTIES, penalise_
from tiltlm_kernels.transfer import upload


class Penalties:
    def __init__(self, slots: Slots, width: int, device: torch.device, backend: str) -> None:
        self._slots, self._device, self._backend, size = slots, device, backend, slots.size + 1
        self._counts = torch.empty(size, width, dtype=torch.int32, device=device)  # written only where needed
        self._uses = torch.full((size,), IN_OUTPUT, dtype=torch.int32, device=device)
        self._penalties = upload([NO_PENALTIES] * size, device, torch.float32)
        self._rows, self._set = torch.arange(size, device=device), np.zeros(size, bool)

    @property
    def by_slot(self) -> list[Tensor]:
        return [self._counts, self._penalties]

    def join(self, joined: np.ndarray) -> None:
        slots, width = self._slots, self._counts.shape[1]
        penalties, places, counts = [], [], []
        # A slot that had penalties is written too, so that `apply_to_all_` finds none there.
        rows = joined[(slots.penalised[joined] > 0) | self._set[joined]]
        self._set[joined] = slots.penalised[joined]
        for slot in rows.tolist():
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
        places, at = upload(np.stack([rows, owners[rows]]), self._device)
        penalise_(logits, places, self._counts, self._penalties, at, self._backend)

    def apply_to_all_(self, logits: Tensor, at: Tensor) -> None:
        """The same for rows that are no beams, with no look at which of them have penalties."""
        penalise_(logits, self._rows[: len(at)], self._counts, self._penalties, at, self._backend)

    def advance(self, at: Tensor, tokens: Tensor) -> None:
        """Rows with no penalty count too, which costs less than leaving them out."""
        self._counts.view(-1).scatter_add_(0, tokens.add(at, alpha=self._counts.shape[1]), self._uses[: len(tokens)])
