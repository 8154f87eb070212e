"""The transposed weights that a backward pass reads, kept within the memory budget."""

import logging
import math

from torch import Tensor

from tiltlm_engine.kv_cache.pages import PagedCache
from tiltlm_engine.kv_cache.pool import PagePool
from tiltlm_kernels.matmul import Weight, transposed


class TransposeCache:
    """On a CPU a packed weight's transpose is a copy. One that the budget has no room for is made at each use."""

    def __init__(self, budget: int | None = None) -> None:
        """`budget` is the bytes that the copies and the KV cache may take together."""
        self._budget, self._room, self._warned = budget, budget or math.inf, False
        self._kept: dict[int, Weight] = {}  # by the weight's id
        self._sizes: dict[int, int] = {}  # of every copy that was asked for, kept or not

    @property
    def nbytes(self) -> int:
        return sum(self._sizes[key] for key in list(self._kept))  # a list, since training may run beside a step

    def get(self, weight: Weight) -> Weight:
        if (copy := self._kept.get(id(weight))) is None:
            copy = transposed(weight)
            self._sizes[id(weight)] = size = 0 if _is_view(copy, weight) else copy.nbytes
            if self.nbytes + size <= self._room:
                self._kept[id(weight)] = copy
        return copy

    def fit(self, cache: PagedCache, pool: PagePool, used: int) -> None:
        """Running sequences, which take `used` bytes, have the first claim, then the copies, then cached prefixes."""
        if not (self._budget and cache.keys.is_cpu):
            return
        free, wanted = self._budget - used, sum(list(self._sizes.values()))
        cache.release(pool.evict(keep=max(free - wanted, 0) // cache.page_bytes))
        self._room = free - pool.free_resident * cache.page_bytes
        if wanted > free:
            while self.nbytes > free:
                self._kept.popitem()
            if not self._warned:
                self._warned, message = True, "PPLM runs slowly, as its transposed weights need %s more cache_memory"
                logging.getLogger("tiltlm").warning(message, f"{wanted - free:,} bytes")


def _is_view(copy: Weight, weight: Weight) -> bool:
    if isinstance(copy, Tensor) and isinstance(weight, Tensor):
        return weight.ndim == 2 and not weight.is_mkldnn
    return not isinstance(copy, Tensor) and copy.transposed
