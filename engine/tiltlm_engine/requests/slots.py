"""The host's table of running rows. A step reads it by column, so its work does not grow with the rows."""

import numpy as np

from tiltlm_engine.kv_cache.pages import pages_for
from tiltlm_engine.requests.sample import Sample

SEARCHES, PLAIN = -1, 0  # groups of rows; any other is an executor's number


class Slots:
    """Each attribute but `size` has an entry for each slot. Lengths count the prompt too."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.samples: dict[int, Sample] = {}
        self.tokens = np.zeros((size, 1), np.int64)
        self.pages = np.zeros((size, 1), np.int64)
        self.lent = np.zeros((size, 0), np.int64)  # pages that its executor uses as it likes
        self.ends = np.full((size, 1), -1)  # the tokens that end it, and then -1
        self._table = np.zeros((size, 30), np.int64, order="F")
        (
            self.age,
            self.group,
            self.length,  # tokens so far; the newest has not run yet
            self.known,  # more than `length` while a preempted row takes its steps again
            self.prompt_length,
            self.limit,
            self.min_length,
            self.pools_from,
            self.unique_at,  # the length at which it takes a token that no sibling has, or -1
            self.forced_last,  # the token that it must end on at its limit, or -1
            self.masked,
            self.watched,  # a reader or a stop string needs each token's text
            self.reports,
            self.penalised,
            self.controlled,  # by step controls
            self.bias_terms,
            self.waiting_terms,  # a bit for each of those that leaves the first token alone
            self.rationed,
            self.reserved_each,  # these three are its plan's
            self.reserved_ahead,
            self.lent_each,
            self.prefilling,
            self.parent,  # the slot of the beam that it has just branched from, or -1
            self.cached,
            self.page_count,
            self.reserved,  # pages' worth of memory that its executor keeps outside the cache
            self.borrowed,  # its first so many pages came from the prefix index
            self.lent_count,
            self.second_cached,  # tokens of its second context that are in its lent pages
            self.unread,  # its newest token is still on the device, and not in `tokens`
        ) = self._table.T
        self._free, self._taken = list(range(size))[::-1], np.zeros(size, bool)
        self._live: np.ndarray | None = None

    @property
    def live(self) -> np.ndarray:
        """The slots in use, oldest sample first."""
        if self._live is None:
            slots = np.fromiter(self.samples, np.int64, len(self.samples))
            self._live = slots[self.age[slots].argsort(kind="stable")]
        return self._live

    @property
    def going(self) -> np.ndarray:
        """Those of `live` that have not drawn their last token."""
        return self.live[self.length[self.live] < self.limit[self.live]]

    def generated(self, slots: np.ndarray) -> np.ndarray:
        return self.length[slots] - self.prompt_length[slots]

    def add(self, sample: Sample, replay: bool) -> int:
        """With `replay`, a sample that has an output starts after its prompt, and is made to draw that output again."""
        prepared, request, plan = sample.prepared, sample.prepared.request, sample.prepared.plan
        slot, tokens, prompt = self._take(sample), prepared.prompt_ids + sample.output, len(prepared.prompt_ids)
        known, limit, forced_last = len(tokens), prompt + request.max_tokens, prepared.forced_last
        if limit > self.tokens.shape[1]:
            self.tokens = _widened(self.tokens, 2 * limit, int(self.length.max(initial=self.known.max())))
            self.pages = _widened(self.pages, pages_for(2 * limit), int(self.page_count.max()))
        if (spare := self.ends.shape[1] - len(prepared.ends)) < 0:
            self.ends = np.pad(self.ends, ((0, 0), (0, -spare)), constant_values=-1)
        self.tokens[slot, :known], self.ends[slot] = tokens, [*prepared.ends] + [-1] * spare
        self._table[slot] = (
            sample.age,
            plan.executor.number if plan else SEARCHES if request.num_beams > 1 else PLAIN,
            prompt if replay else known,
            known,
            prompt,
            limit,
            prompt + request.min_tokens,
            prepared.pools_from,
            prompt + prepared.checkpoint.forced_first if request.unique_first_token else -1,
            -1 if forced_last is None else forced_last,
            bool(prepared.matchers),
            prepared.has_reader or bool(request.stop),
            request.logprobs is not None or request.lift or bool(plan and plan.traces),
            (request.repetition_penalty, request.presence_penalty, request.frequency_penalty) != (1, 0, 0),
            bool(prepared.step_controls),
            len(prepared.bias.terms),
            sum([term.waits << place for place, term in enumerate(prepared.bias.terms)]),
            *((plan.weight > 0, plan.reserved_pages, plan.reserved_ahead, plan.lent_pages) if plan else (0, 0, 0, 0)),
            *(1, -1, 0, 0, 0, 0, 0, 0, 0),
        )
        return slot

    def fork(self, parent: int) -> int:
        slot, length, count = self._take(self.samples[parent]), self.length[parent], self.page_count[parent]
        self._table[slot], self.ends[slot] = self._table[parent], self.ends[parent]
        self.parent[slot] = parent
        self.tokens[slot, :length], self.pages[slot, :count] = self.tokens[parent, :length], self.pages[parent, :count]
        return slot

    def free(self, slot: int) -> None:
        del self.samples[slot]
        self._free.append(slot)
        self._taken[slot], self._live = False, None

    def append(self, slots: np.ndarray, tokens: np.ndarray) -> None:
        self.tokens[slots, self.length[slots]] = tokens
        self.length[slots] += 1

    def expect(self, slots: np.ndarray) -> None:
        """These have drawn a token. Any that is free by now has wasted it."""
        slots = slots[self._taken[slots]]
        self.length[slots] += 1
        self.unread[slots] = 1

    def still_expected(self, slots: np.ndarray, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Of a draw that is read a step later, by when some of its rows may have left."""
        waiting = self.unread[slots] > 0
        return slots[waiting], tokens[waiting]

    def fill_in(self, slots: np.ndarray, tokens: np.ndarray) -> None:
        self.tokens[slots, self.length[slots] - 1], self.unread[slots] = tokens, 0

    def drop_unread(self, slot: int) -> None:
        """That is always safe, since the sample's seed would draw the same token again."""
        self.length[slot], self.unread[slot] = self.length[slot] - self.unread[slot], 0

    def lend(self, slot: int, pages: list[int]) -> None:
        start, end = self.lent_count[slot], self.lent_count[slot] + len(pages)
        if end > self.lent.shape[1]:
            self.lent = _widened(self.lent, 2 * end, self.lent.shape[1])
        self.lent[slot, start:end], self.lent_count[slot] = pages, end

    def output(self, slot: int) -> list[int]:
        """Without what it has still to replay."""
        return self.tokens[slot, self.prompt_length[slot] : self.length[slot]].tolist()

    def own_pages(self, slot: int) -> list[int]:
        return self.pages[slot, : self.page_count[slot]].tolist()

    def lent_pages(self, slot: int) -> list[int]:
        return self.lent[slot, : self.lent_count[slot]].tolist()

    def page_table(self, slots: np.ndarray) -> np.ndarray:
        """Past its own count, a row's entries mean nothing."""
        return self.pages[slots, : self.page_count[slots].max(initial=0)]

    def lent_table(self, slots: np.ndarray) -> np.ndarray:
        return self.lent[slots, : self.lent_count[slots].max()]

    def _take(self, sample: Sample) -> int:
        slot = self._free.pop()
        self.samples[slot], self._taken[slot], self._live = sample, True, None
        return slot


def _widened(table: np.ndarray, width: int, used: int) -> np.ndarray:
    """The system gives no memory to the part that is never written."""
    wider = np.zeros((len(table), width), table.dtype)
    wider[:, :used] = table[:, :used]
    return wider
