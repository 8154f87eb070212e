"""Scheduling over a paged cache: a sample is admitted on what it holds now, and takes pages as it grows."""

from collections.abc import Callable

import numpy as np

from tiltlm_engine.kv_cache.pages import PAGE, pages_for
from tiltlm_engine.kv_cache.pool import PagePool, prefix_keys
from tiltlm_engine.requests.prepared import NEVER, PreparedRequest
from tiltlm_engine.requests.sample import Sample
from tiltlm_engine.scheduler.base import Context, PageChanges, Schedule, Scheduler


class PagedScheduler(Scheduler):
    def __init__(self, context: Context, pages: int, page_bytes: int, fit: Callable[[PagePool, int], None]) -> None:
        """`fit` is given the pool and the bytes in use before each step, to keep other caches within the budget."""
        super().__init__(context)
        self.pool, self._page_bytes = PagePool(pages), page_bytes
        self.bytes_total = pages * page_bytes
        self._reserved, self._fit = 0, fit
        self._siblings: dict[PreparedRequest, dict[Sample, None]] = {}  # running, in the order that they came
        self._changes = PageChanges()

    @property
    def bytes_used(self) -> int:
        return (self.pool.size - self._available) * self._page_bytes

    def bytes_needed(self, prepared: PreparedRequest) -> int:
        return self._most_pages(prepared) * self._page_bytes

    def most_tokens(self, prepared: PreparedRequest) -> int:
        pages = self.pool.size - _lent_ahead(prepared)
        return pages // _copies_of(prepared) * PAGE - len(prepared.prompt_ids) + 1

    def schedule(self) -> Schedule | None:
        slots = self.slots
        self._changes = PageChanges()
        self._grow()
        joined = self._admit() if self.waiting else []
        self._fit(self.pool, self.bytes_used)
        rows = self._context.share.begin_step(slots)
        if not len(rows):
            return None
        counts, prefilling = np.ones(len(rows), np.int64), slots.prefilling[rows].nonzero()[0]
        decoding, ranks = len(rows) - len(prefilling), slots.group[rows]
        second = list[tuple[int, int, int]]()
        if len(prefilling):
            counts[prefilling], second = self._prefill(rows[prefilling].tolist())
            ranks[prefilling] = NEVER + (counts[prefilling] > 1)
            rows, ranks, counts = rows[counts > 0], ranks[counts > 0], counts[counts > 0]
        rows, counts = rows[order := ranks.argsort(kind="stable")], counts[order]
        return Schedule(rows, slots.cached[rows], counts, decoding, joined, self._changes, second)

    def ran(self, schedule: Schedule) -> None:
        super().ran(schedule)
        if schedule.has_prefill:
            prompt = self.slots.prompt_length[schedule.slots] - schedule.starts
            second = sum(count for *_, count in schedule.second)
            self.counts.prompt_tokens += int(prompt.clip(0, schedule.counts).sum()) + second

    def clear_cache(self) -> None:
        self.pool.forget_idle()

    def remove(self, sample: Sample, spoiled: bool = False) -> None:
        if sample in self.running:
            del self._siblings[sample.prepared][sample]
            if not self._siblings[sample.prepared]:
                del self._siblings[sample.prepared]
        super().remove(sample, spoiled)

    @property
    def _available(self) -> int:
        return self.pool.free - self._reserved

    def _grow(self) -> None:
        """Give each row a page of its own for its newest token. Where there are too few, the youngest make way."""
        slots = self.slots
        while len(live := slots.live):
            length = slots.length[live]
            short = np.minimum(length, slots.limit[live] - 1) > slots.page_count[live] * PAGE
            needy = live[short | (slots.parent[live] >= 0)]  # a new beam shares the page that it would write
            ahead = self._reserved and np.minimum(length + slots.reserved_ahead[live], slots.limit[live] - 1)
            reserved = self._reserved and slots.reserved_each[live] * pages_for(ahead)
            wanted = len(needy) and len(needy) + slots.lent_each[needy].sum()
            if wanted + (total := int(np.sum(reserved)) if self._reserved else 0) <= self.pool.free:
                break
            youngest, before = slots.samples[int(live[-1])], self._available
            self.preempt(youngest)
            youngest.room = self._available - before
        else:
            return
        slots.reserved[live], self._reserved = reserved, total
        if not len(needy):
            return
        growing, changes = live[short], self._changes
        changes.new, changes.slots = self.pool.take(len(growing)), needy.tolist()
        slots.pages[growing, slots.page_count[growing]] = changes.new
        slots.page_count[growing] += 1
        for slot in growing[slots.lent_each[growing] > 0].tolist():
            slots.lend(slot, self.pool.take(slots.lent_each[slot]))
        for slot in live[~short & (slots.parent[live] >= 0)].tolist():
            last = slots.page_count[slot] - 1
            source, [target] = int(slots.pages[slot, last]), self.pool.take(1)
            self.pool.give_back([source], keep=False)
            slots.pages[slot, last] = target
            changes.copies.append((source, target))

    def _admit(self) -> list[int]:
        """In order, so that a long request cannot starve. Only a rationed one past its share is overtaken."""
        slots, live, joined, share_is_full = self.slots, self.slots.live, list[int](), False
        # Each row that will need another page has one spare, so that a newcomer is not preempted at once.
        spare = int(np.count_nonzero(slots.limit[live] - 1 > slots.page_count[live] * PAGE))
        for sample in self._candidates():
            prepared, plan = sample.prepared, sample.prepared.plan
            if plan and plan.weight and (share_is_full := share_is_full or not self._in_share(prepared)):
                continue
            if not self._has_rows_for(sample):
                break
            replay = bool(plan and plan.replays)
            tokens = prepared.prompt_ids if replay else prepared.prompt_ids + sample.output
            keys, borrowed = self._find(prepared, tokens, prepared.marks)
            second_keys, second_borrowed = self._find(prepared, second := sample.second_context, {})
            count, most = pages_for(len(tokens)), prepared.most_cached
            reserved = plan.reserved_pages * pages_for(min(len(tokens) + plan.reserved_ahead, most)) if plan else 0
            lent = count * plan.lent_pages + _lent_ahead(prepared) if plan else 0
            needed = count + reserved + lent - sum([self.pool.holders[page] > 0 for page in borrowed + second_borrowed])
            spare += prepared.request.num_beams - 1 + (most > count * PAGE)
            if self.running and max(needed, sample.room) + spare > self._available:
                break
            self.pool.share(borrowed + second_borrowed)
            own = self.pool.take(count - len(borrowed))
            self.pool.index(keys[len(borrowed) :], own)
            slot = self._start(sample, replay)
            slots.pages[slot, :count], slots.page_count[slot] = borrowed + own, count
            slots.borrowed[slot], slots.reserved[slot] = len(borrowed), reserved
            if lent:
                slots.lend(slot, pages := second_borrowed + self.pool.take(lent - len(second_borrowed)))
                self.pool.index(second_keys, pages)
                self._changes.new += pages[len(second_borrowed) : pages_for(len(second))]
            sample.borrowed |= bool(borrowed or second_borrowed)
            self._siblings.setdefault(prepared, {})[sample] = None
            self._reserved += reserved
            self._changes.new += own
            joined.append(slot)
        self._dequeue(joined)
        self._changes.slots += joined
        return joined

    def _find(
        self, prepared: PreparedRequest, tokens: list[int], marks: dict[int, bytes]
    ) -> tuple[list[bytes], list[int]]:
        """The keys of the tokens' full pages, and the pages to borrow. The last token must run, for its logits."""
        if len(tokens) < PAGE:
            return [], []
        # A request that shares with no other has its handle as the root, which is shorter than any salt's.
        keys = prefix_keys(prepared.cache_root or prepared.handle.to_bytes(8), np.array(tokens), marks)
        return keys, self.pool.find(keys[: (len(tokens) - 1) // PAGE])

    def _prefill(self, rows: list[int]) -> tuple[list[int], list[tuple[int, int, int]]]:
        """The tokens that each runs, within the step's budget. A page that one fills serves those after it at once.

        A row's second context comes before its own. The executor runs that context's last token, if it is left over.
        """
        slots, budget, counts, second = self.slots, self._context.recovery.prefill_tokens, [], []
        for slot in rows:
            if prompt := slots.samples[slot].prepared.second_prompt:
                length, pages = len(prompt) + len(slots.samples[slot].output), slots.lent[slot]
                ready = int(self.pool.filled[pages[: (length - 1) // PAGE]].cumprod().sum())
                start = end = max(int(slots.second_cached[slot]), ready * PAGE)
                if (count := min(length - start, budget)) > 1:
                    second.append((slot, start, count))
                    budget, end = budget - count, start + count
                    self.pool.filled[pages[: end // PAGE]] = True
                slots.second_cached[slot] = end
                if length - end > 1:
                    counts.append(0)
                    continue
            if slots.borrowed[slot]:
                self._skip_filled(slot)
            if slots.samples[slot].index and not self._follow_sibling(slot):
                counts.append(0)
                continue
            start = int(slots.cached[slot])
            count = int(slots.length[slot]) - start
            if count > 1:  # a span of one token is always a row's newest
                count = min(count, budget) if budget > 1 else 0
                budget -= count
            if count > 1 and (end := (start + count) // PAGE) > start // PAGE:
                pages = slots.pages[slot, start // PAGE : end]
                self.pool.filled[pages] = True
                self.pool.pooled[pages] |= slots.pools_from[slot] == 0
            counts.append(count)
        return counts, second

    def _skip_filled(self, slot: int) -> None:
        """A borrowed page that nobody has filled yet is filled by whichever holder comes to it first."""
        slots, sample = self.slots, self.slots.samples[slot]
        start, pools_from = int(slots.cached[slot]), slots.pools_from[slot]
        # A head needs the final states of the positions that it judges, and only their sums from 0 on are kept.
        last = slots.borrowed[slot] if pools_from == 0 else min(slots.borrowed[slot], pools_from // PAGE)
        last = min(last, sample.prepared.scores_from // PAGE)
        ready = (self.pool.pooled if pools_from == 0 else self.pool.filled)[slots.pages[slot, start // PAGE : last]]
        if skipped := int(ready.cumprod().sum()):
            slots.cached[slot] = end = (start // PAGE + skipped) * PAGE
            if not (sample.index or sample.resumed):
                sample.prepared.cached_tokens += end - start
                self.counts.cached_tokens += end - start

    def _follow_sibling(self, slot: int) -> bool:
        """Copy the prompt's last, partial page from a sibling, to run only the last token. False means wait for it."""
        slots, sample = self.slots, self.slots.samples[slot]
        last, first = slots.prompt_length[slot] - 1, next(iter(self._siblings[sample.prepared]))
        if sample.prepared.scores_from < NEVER:  # one sample scores the prompt for all
            return first is sample
        needs_it = slots.length[slot] == last + 1 and slots.cached[slot] == last // PAGE * PAGE < last
        if not needs_it or first is sample or (first.resumed and slots.pools_from[slot] == 0):
            return True
        if slots.prefilling[first.slots[0]]:
            return first.index > 0
        source, target = slots.pages[[first.slots[0], slot], last // PAGE].tolist()
        self._changes.copies.append((source, target))
        self._changes.followers.append((first.slots[0], slot))
        slots.cached[slot], sample.borrowed = last, True
        return True

    def _fork(self, parent: int) -> int:
        self.pool.share(self.slots.own_pages(parent))
        return super()._fork(parent)

    def _release(self, slot: int, spoiled: bool) -> None:
        slots, sample, prepared = self.slots, self.slots.samples[slot], self.slots.samples[slot].prepared
        pages, full = slots.own_pages(slot), slots.cached[slot] // PAGE
        if spoiled:
            self.pool.forget(pages + slots.lent_pages(slot))
        elif full and prepared.cache_root and not prepared.is_search:  # the output too, for a chat's next turn
            self.pool.filled[slots.pages[slot, :full]] = True
            self.pool.index(prefix_keys(prepared.cache_root, slots.tokens[slot, : full * PAGE], prepared.marks), pages)
        keep = prepared.cache_root is not None or (sample.ended and prepared.unfinished > 0)  # for its queued siblings
        self.pool.give_back(pages, keep)
        if slots.lent_count[slot]:
            self.pool.give_back(slots.lent_pages(slot), keep)
        self._reserved -= int(slots.reserved[slot])
        super()._release(slot, spoiled)

    def _in_share(self, prepared: PreparedRequest) -> bool:
        live = self.slots.live
        rationed = [*(self.slots.samples[slot].prepared for slot in live[self.slots.rationed[live] > 0]), prepared]
        weights = [own.plan.weight for own in rationed if own.plan]
        return self._context.share.allows(weights, sum(map(self._most_pages, rationed)) / self.pool.size)

    def _most_pages(self, prepared: PreparedRequest) -> int:
        common = len(prepared.prompt_ids) // PAGE if prepared.is_search else 0
        return _lent_ahead(prepared) + common + (pages_for(prepared.most_cached) - common) * _copies_of(prepared)


def _copies_of(prepared: PreparedRequest) -> int:
    plan = prepared.plan
    return 1 + plan.reserved_pages + plan.lent_pages if plan else prepared.request.num_beams


def _lent_ahead(prepared: PreparedRequest) -> int:
    """Pages that a second prompt needs beyond the one that is lent for each of the row's own."""
    return pages_for(max(len(prepared.second_prompt) - len(prepared.prompt_ids), 0))
