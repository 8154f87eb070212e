"""Faults to inject into an engine, and a check of its books."""

import contextlib
import signal
import sys
from collections import Counter
from unittest import mock

import torch

from tiltlm.engine import core_of
from tiltlm_engine.scheduler.scheduler import PagedScheduler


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
    """After each forward pass, `fault` is given the pass's requests, one for each row, and may raise."""
    runner, execute = core_of(engine).runner, core_of(engine).runner.execute

    def faulty(schedule, last_token_ids):
        output, sequences = execute(schedule, last_token_ids), runner.batch.sequences
        fault([sequences[slot].request.params for slot in schedule.slots if slot in sequences])
        return output

    return mock.patch.object(runner, "execute", faulty)


def run_out_of_memory():
    torch.empty(1 << 60, dtype=torch.uint8)


def check_blocks(engine):
    """Every block is held by exactly the tables that list it, or is free; and the budget is kept."""
    stats, core = engine.stats(), core_of(engine)
    assert 0 <= stats.cache_bytes_used <= stats.cache_bytes_total
    if not isinstance(core.scheduler, PagedScheduler):
        return
    pool, batch, tables = core.scheduler.blocks.pool, core.batch, core.runner.kv_cache.host_tables
    held = Counter(tables[tables > 0].tolist())
    live = {*batch.sequences, *(slot + batch.aux_offset for slot in batch.sequences if batch.has_aux[slot])}
    assert set(tables.nonzero()[2].tolist()) <= live
    assert all(held[block] == 1 for block in tables[1:][tables[1:] > 0].tolist())  # extra blocks are never shared
    assert pool.ref_counts == [held[block] for block in range(pool.size + 1)]
    assert sorted([*held, *pool._empty, *pool._evictable]) == list(range(1, pool.size + 1))
    assert {block: key for key, block in pool.cached.items()} == pool._key_of
    assert set(pool._evictable) <= set(pool._key_of) <= {*held, *pool._evictable}
    assert stats.cache_bytes_used == len(held) * stats.cache_bytes_total // pool.size
