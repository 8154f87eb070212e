"""Each slot's next random numbers, which are made a block at a time and go to the device with each step."""

import numpy as np

from tiltlm_engine.requests.prepared import NEVER
from tiltlm_engine.requests.slots import Slots

BLOCK = 64  # tokens


class Uniforms:
    """A sample's k-th token takes the k-th number of its own generator, whatever the batch, and after a preemption."""

    def __init__(self, slots: Slots) -> None:
        self._slots, self._blocks = slots, np.zeros((slots.size, 2, BLOCK), np.float32)
        self._stocked = np.zeros(slots.size, np.int64)  # tokens up to the end of the slot's block
        self._generators: dict[int, list[np.random.Generator]] = {}

    def join(self, joined: np.ndarray) -> None:
        self._stocked[joined] = self._slots.generated(joined) // BLOCK * BLOCK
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

    def next(self, slots: np.ndarray) -> np.ndarray:
        """[R, 2]"""
        generated = self._slots.generated(slots)
        for slot in (spent := slots[generated >= self._stocked[slots]]).tolist():
            for stream, generator in enumerate(self._generators[slot]):
                generator.random(dtype=np.float32, out=self._blocks[slot, stream])
        self._stocked[spent] += BLOCK
        return self._blocks[slots, :, generated % BLOCK]
