"""Which rows the cache can take on. A row is promised its pages when it is admitted, and takes them as it grows."""

from collections.abc import Iterable, Iterator, Sequence

from tiltlm_engine.controls.pplm.caches import pplm_copies
from tiltlm_engine.kv_cache.pages import PAGE, PagedCache, pages_for
from tiltlm_engine.requests.prepared import Job
from tiltlm_engine.requests.sample import Row
from tiltlm_engine.requests.slots import Held
from tiltlm_engine.scheduler.share import PplmBudget

FIRST_INSTALMENT = 256  # new tokens that an open-ended row is promised; it asks for the rest page by page


class Promises:
    def __init__(self, cache: PagedCache, held: dict[Row, Held]) -> None:
        """`held` is the fast path's own record of the running rows, oldest first."""
        self._cache, self._held = cache, held

    def least_cache(self, job: Job) -> int:
        """The pages with which the job could run to its end, one sample at a time."""
        return self._pages(job, job.most_cached) + _copies_a_page(job)

    def most_tokens(self, job: Job) -> int:
        return (self._cache.pages - 2 * _copies_a_page(job)) // self._copies(job) * PAGE - len(job.prompt_ids) + 1

    def admit(self, waiting: Iterable[Job], room: int, budget: PplmBudget) -> Iterator[tuple[Job, int]]:
        """A job and a promise for each row to start, which the caller does before it takes the next.

        They go in order, so that a long request cannot starve. Only PPLM past its budget is overtaken.
        """
        spare, pplm_is_full = self._spare(), False
        crowded = any(row.evicted for row in self._held)
        for job in waiting:
            if crowded and not job.started:  # one that has started must go on, to let go of its prompt's pages
                continue
            while job.waiting:
                if job.is_pplm and (pplm_is_full := pplm_is_full or not self._in_budget(job, budget)):
                    break
                tokens = min(job.most_cached, len(job.prompt_ids) + FIRST_INSTALMENT)
                shared = (len(job.prompt_ids) - 1) // PAGE if job.started else 0
                needed = self._pages(job, tokens if _by_instalments(job) else job.most_cached) - shared
                if (room < job.request.num_beams and self._held) or needed > spare:
                    return
                room, spare = room - job.request.num_beams, spare - needed
                yield job, needed

    def renewed(self, rows: Sequence[Row]) -> list[Row]:
        """The rows that have pages for their tokens, once those past their first instalment have asked for more."""
        for row in (row for row in rows if _by_instalments(row.job) and row.drawn and self._short(row)):
            while self._short(row) > self._spare() and not row.evicted:
                self._evict_youngest()
            if 0 < (short := self._short(row)) <= self._spare():
                self._held[row].owed += short
                row.evicted = False
        return [row for row in rows if not row.evicted]

    def _short(self, row: Row) -> int:
        held = self._held[row]
        return max(pages_for(len(row.tokens)) - len(held.pages) - held.owed, 0)

    def _evict_youngest(self) -> None:
        """Its tokens run through the model again when there is room."""
        row = next(row for row in reversed(self._held) if _by_instalments(row.job) and row.drawn and not row.evicted)
        held = self._held[row]
        self._cache.give_back(held.pages)
        held.pages, held.owed, held.cached, row.evicted = [], 0, 0, True

    def _in_budget(self, job: Job, budget: PplmBudget) -> bool:
        jobs = [*(row.job for row in self._held if row.job.is_pplm), job]
        return budget.allows(jobs, sum(self._pages(x, x.most_cached) for x in jobs) / self._cache.pages)

    def _spare(self) -> int:
        return self._cache.free_pages - sum(held.owed for held in self._held.values())

    def _pages(self, job: Job, tokens: int) -> int:
        if not job.is_search:
            return pages_for(tokens) * self._copies(job)
        common = len(job.prompt_ids) // PAGE  # the prompt's last page may outlive the beam that has it
        return common + (pages_for(tokens) - common) * self._copies(job) + _copies_a_page(job)

    def _copies(self, job: Job) -> int:
        return pplm_copies(self._cache.keys.dtype) if job.is_pplm else job.request.num_beams


def _by_instalments(job: Job) -> bool:
    """PPLM's, look-ahead's and a search's state would not survive an eviction."""
    return job.open_ended and not (job.plan or job.is_search)


def _copies_a_page(job: Job) -> bool:
    return job.starts > 1 and (len(job.prompt_ids) - 1) % PAGE > 0
