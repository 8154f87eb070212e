"""Who holds which page, and the index that finds a page by the tokens up to its end."""

import hashlib
import heapq
from collections import OrderedDict
from collections.abc import Mapping, Sequence

import numpy as np

from tiltlm_kernels.attention import PAGE


def prefix_keys(root: bytes, tokens: np.ndarray, marks: Mapping[int, bytes]) -> list[bytes]:
    """One for each full page. Each hashes the one before, so equal keys mean equal tokens from the start.

    `marks` tell, by page, of anything else that shapes the cache from that page on.
    """
    data, size, keys = tokens.tobytes(), PAGE * tokens.itemsize, []
    for page, start in enumerate(range(0, len(data) - size + 1, size)):
        keys.append(root := hashlib.sha256(root + data[start : start + size] + marks.get(page, b"")).digest())
    return keys


class PagePool:
    """A page that is indexed stays after its last holder has gone, but counts as free."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.holders = [0] * size
        self.filled = np.zeros(size, bool)  # a page is indexed before its tokens have run, so that others can join in
        self.pooled = np.zeros(size, bool)  # the runner also has the sum of the final states up to its end
        self._empty = list(range(size))  # a heap: taking the lowest leaves the rest of a CPU's allocation untouched
        self._idle: OrderedDict[int, None] = OrderedDict()  # indexed and not held; the first is evicted first
        self._resident: set[int] = set()  # written to, and so taking a CPU's memory, whether held or free
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._idle)

    @property
    def free_resident(self) -> int:
        return len(self._resident) - (self.size - self.free)

    def evict(self, keep: int) -> list[int]:
        """Free pages whose memory is to be released, so that at most `keep` stay resident. Indexed ones go last."""
        if (excess := self.free_resident - keep) <= 0:
            return []
        pages = [*sorted(self._resident.intersection(self._empty), reverse=True), *self._idle][:excess]
        self.forget(pages)
        self._resident.difference_update(pages)
        return pages

    def take(self, count: int) -> list[int]:
        while len(self._empty) < count:
            self.forget([next(iter(self._idle))])
        pages = [heapq.heappop(self._empty) for _ in range(count)]
        self._resident.update(pages)
        for page in pages:
            self.holders[page], self.filled[page], self.pooled[page] = 1, False, False
        return pages

    def share(self, pages: Sequence[int]) -> None:
        for page in pages:
            if not self.holders[page]:
                del self._idle[page]
            self.holders[page] += 1

    def give_back(self, pages: Sequence[int], keep: bool) -> None:
        """A row's pages, in order. Its last are evicted first, since they are no use without those before."""
        for page in reversed(pages):
            self.holders[page] -= 1
            if self.holders[page]:
                continue
            if keep and page in self._key_of and self.filled[page]:
                self._idle[page] = None
            else:
                self._unindex(page)
                heapq.heappush(self._empty, page)

    def find(self, keys: Sequence[bytes]) -> list[int]:
        """The pages of the longest prefix that is here."""
        pages = []
        for key in keys:
            if key not in self._page_of:
                break
            pages.append(self._page_of[key])
        return pages

    def index(self, keys: Sequence[bytes], pages: Sequence[int]) -> None:
        for key, page in zip(keys, pages, strict=False):
            if key not in self._page_of and page not in self._key_of:
                self._page_of[key], self._key_of[page] = page, key

    def forget(self, pages: Sequence[int]) -> None:
        """Take them out of the index."""
        for page in pages:
            self._unindex(page)
            if page in self._idle:
                del self._idle[page]
                heapq.heappush(self._empty, page)

    def forget_idle(self) -> None:
        self.forget(list(self._idle))

    def _unindex(self, page: int) -> None:
        if page in self._key_of:
            del self._page_of[self._key_of.pop(page)]
