"""Faults to inject into an engine, and a check of its books."""

import contextlib
import signal
import sys
from collections import Counter
from unittest import mock

import torch

from tiltlm.engine import core_of
from tiltlm_engine.kv_cache.pages import PAGE
from tiltlm_engine.scheduler.paged import PagedScheduler


@contextlib.contextmanager
def interrupted_after(events):
    """Sends SIGINT at a point where Python looks for signals: as a function starts, or a built-in one returns."""
    left = [events]

    def count(frame, event, _):
        if event in ("call", "c_return") and "tiltlm" in frame.f_code.co_filename and not frame.f_code.co_flags & 0x20:
            left[0] -= 1  # not in a generator expression: an exception is lost while one is being closed
            if left[0] == -1:
                signal.raise_signal(signal.SIGINT)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background ignores SIGINT
    sys.setprofile(count)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            yield left
    finally:
        sys.setprofile(None)
        assert signal.signal(signal.SIGINT, handler) is signal.default_int_handler


def failing(engine, fault):
    """After each pass of the model, `fault` is given the pass's requests, one for each row, and may raise."""
    runner, run = core_of(engine).runner, core_of(engine).runner.run

    def faulty(schedule, slots, newest):
        batch = run(schedule, slots, newest)
        fault([slots.samples[slot].prepared.request for slot in schedule.slots])
        return batch

    return mock.patch.object(runner, "run", faulty)


def run_out_of_memory():
    torch.empty(1 << 60, dtype=torch.uint8)


def check_pages(engine):
    """Every page is held by exactly the rows that list it, or is free; and the budget is kept."""
    stats, core = engine.stats(), core_of(engine)
    assert 0 <= stats.cache_bytes_used <= stats.cache_bytes_total
    if not isinstance(core.scheduler, PagedScheduler):
        return
    pool, slots = core.scheduler.pool, core.slots
    held = Counter(page for slot in slots.samples for page in slots.own_pages(slot))
    held.update(page for slot in slots.samples for page in slots.lent_pages(slot))
    for slot, sample in slots.samples.items():  # of lent pages, only the full ones of a second context are shared
        private = slots.lent_pages(slot)[len(sample.second_context) // PAGE :]
        assert all(held[page] == 1 for page in private)
    assert pool.holders == [held[page] for page in range(pool.size)]
    assert sorted([*held, *pool._empty, *pool._idle]) == list(range(pool.size))
    assert {page: key for key, page in pool._page_of.items()} == pool._key_of
    assert set(pool._idle) <= set(pool._key_of) <= {*held, *pool._idle}
    pages = len(held) + slots.reserved[slots.live].sum()
    assert stats.cache_bytes_used == pages * stats.cache_bytes_total // pool.size
