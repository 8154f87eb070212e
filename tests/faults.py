"""Fault injection for an engine, and a check of its KV block accounting."""

import contextlib
import inspect
import signal
import sys
from collections import Counter
from unittest import mock

import torch

from tiltlm.engine import core_of
from tiltlm_engine.scheduler.scheduler import PagedScheduler


@contextlib.contextmanager
def interrupted_after(num_events):
    """Sends SIGINT after `num_events` calls or built-in returns in tiltlm. Yields a list that holds the countdown."""
    remaining = [num_events]

    def count_event(frame, event, _):
        in_generator = frame.f_code.co_flags & inspect.CO_GENERATOR  # an exception is lost while one is being closed
        if event in ("call", "c_return") and "tiltlm" in frame.f_code.co_filename and not in_generator:
            remaining[0] -= 1
            if remaining[0] == -1:
                signal.raise_signal(signal.SIGINT)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background ignores SIGINT
    sys.setprofile(count_event)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            yield remaining
    finally:
        sys.setprofile(None)
        assert signal.signal(signal.SIGINT, handler) is signal.default_int_handler


def inject_fault(engine, fault):
    """Returns a patch that calls `fault`, which may raise, after each forward pass with the request of each row."""
    runner, execute = core_of(engine).runner, core_of(engine).runner.execute

    def execute_with_fault(schedule, last_token_ids):
        output, sequences = execute(schedule, last_token_ids), runner.batch.sequences
        fault([sequences[slot].request.params for slot in schedule.slots if slot in sequences])
        return output

    if core_of(engine).config.backend == "torch":  # or a tape would replace `execute`
        core_of(engine).captures_sampling = False
    return mock.patch.object(runner, "execute", execute_with_fault)


def run_out_of_memory():
    torch.empty(1 << 60, dtype=torch.uint8)


def check_blocks(engine):
    """Asserts that each KV block is free or has the ref count of the tables that list it, within the memory budget."""
    stats, core = engine.stats(), core_of(engine)
    assert 0 <= stats.cache_bytes_used <= stats.cache_bytes_total
    if not isinstance(core.scheduler, PagedScheduler):
        return
    pool, batch, tables = core.scheduler.blocks.pool, core.batch, core.runner.kv_cache.host_tables
    states = core.runner.kv_cache.state_tables
    holders = Counter(tables[tables > 0].tolist() + states[states > 0].tolist())
    live_slots = {*batch.sequences, *(slot + batch.aux_offset for slot in batch.sequences if batch.has_aux[slot])}
    assert {*tables.nonzero()[2].tolist(), *states.nonzero()[0].tolist()} <= live_slots
    assert all(holders[block] == 1 for block in tables[1:][tables[1:] > 0].tolist())  # scratch blocks are never shared
    assert pool.ref_counts == [holders[block] for block in range(pool.size + 1)]
    assert sorted([*holders, *pool._empty, *pool._evictable]) == list(range(1, pool.size + 1))
    assert {key: block for block, keys in pool._keys_of.items() for key in keys} == pool.cached
    assert set(pool._evictable) <= set(pool._keys_of) <= {*holders, *pool._evictable}
    assert stats.cache_bytes_used == len(holders) * stats.cache_bytes_total // pool.size


def fill_free_blocks_with_nan(engine):
    """Overwrites every block that neither a sequence nor the prefix cache holds, so that a stale read shows."""
    cache, pool = core_of(engine).runner.kv_cache, core_of(engine).scheduler.blocks.pool
    with torch.inference_mode():
        cache.memory[[0, *pool._empty]] = torch.nan
