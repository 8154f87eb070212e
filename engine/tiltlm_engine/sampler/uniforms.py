"""Each slot's next random numbers, which go to the device a block at a time."""

import numpy as np
import torch
from torch import Tensor

from tiltlm_engine.requests.prepared import NEVER
from tiltlm_engine.requests.slots import Slots
from tiltlm_engine.sampler.groups import Group
from tiltlm_kernels.transfer import upload

BLOCK = 64  # tokens, a power of two


class Uniforms:
    """A sample's k-th token takes the k-th number of its own generator, whatever the batch, and after a preemption."""

    def __init__(self, slots: Slots, device: torch.device) -> None:
        self._slots, self._device = slots, device
        self._blocks = torch.zeros(slots.size, BLOCK, 2, dtype=torch.float32, device=device)
        self._generated = torch.zeros(slots.size, dtype=torch.int64, device=device)
        self._stocked = np.zeros(slots.size, np.int64)  # tokens up to the end of the slot's block
        self._generators: dict[int, list[np.random.Generator]] = {}

    def join(self, joined: np.ndarray, at: Tensor) -> None:
        generated = self._slots.generated(joined)
        self._generated[at], self._stocked[joined] = upload(generated, self._device), generated // BLOCK * BLOCK
        for slot, skipped in zip(joined.tolist(), self._stocked[joined].tolist(), strict=True):
            sample, prepared = self._slots.samples[slot], self._slots.samples[slot].prepared
            if prepared.is_search or not prepared.request.temperature:
                self._stocked[slot] = NEVER
                continue
            keys = [(sample.index,), (sample.index, 0)][: prepared.plan.uniforms if prepared.plan else 1]
            seeds = [np.random.SeedSequence(prepared.seed % 2**64, spawn_key=key) for key in keys]
            self._generators[slot] = [np.random.Generator(np.random.PCG64(seed)) for seed in seeds]
            for generator in self._generators[slot] if skipped else ():
                generator.random(skipped, np.float32)

    def next(self, group: Group) -> Tensor:
        """[R, 2]"""
        slots, at = group.slots, group.at
        if len(spent := slots[self._slots.generated(slots) >= self._stocked[slots]]):
            blocks = np.zeros((len(spent), 2, BLOCK), np.float32)
            for row, slot in enumerate(spent.tolist()):
                for stream, generator in enumerate(self._generators[slot]):
                    generator.random(dtype=np.float32, out=blocks[row, stream])
            self._blocks[upload(spent, self._device)] = upload(blocks, self._device).mT
            self._stocked[spent] += BLOCK
        generated = self._generated.index_select(0, at)
        self._generated.index_copy_(0, at, generated + 1)
        return self._blocks.view(-1, 2).index_select(0, (generated & (BLOCK - 1)).add_(at, alpha=BLOCK))
