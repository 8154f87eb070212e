"""Continuous batching, oldest first, with chunked prefill. An aux slot runs a sequence's negative prompt (guidance)."""

import bisect
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from operator import attrgetter

import numpy as np

from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.kv_cache.block_pool import PrefixHashes
from tiltlm_engine.kv_cache.cache import BLOCK_SIZE, KVCache, blocks_for
from tiltlm_engine.kv_cache.hybrid import HybridCacheManager
from tiltlm_engine.kv_cache.manager import BlockUpdates, KVCacheManager, Prefix
from tiltlm_engine.outputs import Counters
from tiltlm_engine.requests.input_batch import InputBatch
from tiltlm_engine.requests.prepared import NEVER, PreparedRequest
from tiltlm_engine.requests.sequence import Sequence
from tiltlm_engine.scheduler.quota import FairShareQuota
from tiltlm_engine.scheduler.recovery import Recovery
from tiltlm_engine.scheduler.speculation import SpecTokenIds, Speculator, StepCosts

_priority = attrgetter("priority")


@dataclass
class Schedule:
    """One step's work. Decodes come first, sorted by group; then prefills of one token; then the other prefills."""

    slots: np.ndarray
    starts: np.ndarray  # the first position that each runs
    query_lens: np.ndarray
    num_decodes: int
    blocks: KVCacheManager | None = None  # with the `updates` to apply first
    spec_token_ids: SpecTokenIds = field(default_factory=dict)  # they run too, but `query_lens` leaves them out
    is_verified: bool = False  # its tokens were speculative ones of the last pass, so their logits exist


class Scheduler(ABC):
    """The oldest sequence is admitted first and preempted last, so none starves."""

    bytes_total: int

    def __init__(self, batch: InputBatch, counters: Counters, recovery: Recovery) -> None:
        self.batch, self._counters, self._recovery = batch, counters, recovery
        self.waiting: list[Sequence] = []  # oldest first
        self.running: dict[Sequence, None] = {}
        self._num_rows = 0  # of the running sequences, with all their beams

    @property
    @abstractmethod
    def bytes_used(self) -> int: ...  # of the KV cache, by running sequences

    @abstractmethod
    def bytes_needed(self, request: PreparedRequest, max_tokens: int) -> int:
        """The most KV cache bytes that one of the request's sequences will hold at once. Thread-safe."""

    @abstractmethod
    def schedule(self) -> Schedule | None: ...  # the next step's sequences and tokens; None if nothing can run

    def schedule_accepted(self, schedule: Schedule) -> Schedule | None:
        """A decode step for the sequences that have drawn their first speculative token in `schedule`, if any has."""
        batch, accepted = self.batch, {}
        for slot, (token_id, *later) in schedule.spec_token_ids.items():
            if slot in batch.sequences and batch.token_ids.item(slot, batch.num_tokens.item(slot) - 1) == token_id:
                accepted[slot] = later
        if not (count := len(accepted)):
            return None
        self._counters.accepted_tokens += count
        slots, remaining = np.array([*accepted]), {slot: later for slot, later in accepted.items() if later}
        starts, query_lens = batch.num_computed_tokens[slots], schedule.query_lens[:count]
        return Schedule(slots, starts, query_lens, count, schedule.blocks, remaining, is_verified=True)

    def reset_prefix_cache(self) -> None:  # noqa: B027
        """Evicts the cached blocks that no sequence holds."""

    def max_tokens_that_fit(self, request: PreparedRequest, limit: int) -> int:
        """The largest `max_tokens`, up to `limit`, that an empty cache holds. Thread-safe."""
        return bisect.bisect(range(1, limit + 1), self.bytes_total, key=lambda count: self.bytes_needed(request, count))

    def check_fits(self, request: PreparedRequest) -> None:
        if (needed := self.bytes_needed(request, request.params.max_tokens)) > self.bytes_total:
            message = f"the prompt, max_tokens and controls need {needed:,} bytes of cache, "
            raise RequestError("max_tokens", f"{message}but cache_memory gives {self.bytes_total:,}", "too_long")

    def add(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            sequence.slots = []
            bisect.insort(self.waiting, sequence, key=_priority)

    def branch(self, sequence: Sequence, parents: list[int]) -> list[int]:
        """Gives a beam search one slot for each of `parents`. A parent keeps its slot, and is forked if it repeats."""
        for slot in set(sequence.slots).difference(parents):
            self._free_slot(slot, corrupt=False)
        sequence.slots = [self._fork_slot(slot) if slot in parents[:i] else slot for i, slot in enumerate(parents)]
        return sequence.slots

    def remove(self, sequence: Sequence, corrupt: bool = False) -> None:
        """Removes a running or waiting sequence. If it is `corrupt`, its blocks leave the prefix cache."""
        if sequence in self.running:
            self.save_output(sequence)
            for slot in sequence.slots:
                self._free_slot(slot, corrupt)
            del self.running[sequence]
            sequence.slots, self._num_rows = [], self._num_rows - sequence.request.params.num_beams
            return
        index = bisect.bisect_left(self.waiting, sequence.priority, key=_priority)
        if self.waiting[index : index + 1] == [sequence]:
            del self.waiting[index]

    def requeue(self, sequence: Sequence) -> None:
        """Takes a running sequence out, so that it is admitted again with its present `phase` and `output_ids`."""
        output_ids = sequence.output_ids
        self.remove(sequence)
        sequence.output_ids = output_ids
        self.add([sequence])

    def save_output(self, sequence: Sequence) -> None:
        """Copies a running sequence's tokens out of the batch, so that it can resume. A beam search starts again."""
        batch, slot, sequence.resumed = self.batch, sequence.slots[0], True
        # A pending token is dropped, which is safe because its seed will draw it again.
        batch.num_tokens[slot], batch.is_pending[slot] = batch.num_tokens[slot] - batch.is_pending[slot], False
        has_grown = batch.num_tokens[slot] > batch.len_at_admission[slot]
        if has_grown and sequence.is_unfinished and not sequence.request.uses_beams:
            sequence.output_ids = batch.output_ids(slot)

    def update_after_step(self, schedule: Schedule) -> None:
        batch, slots, ends = self.batch, schedule.slots, schedule.starts + schedule.query_lens
        batch.num_computed_tokens[slots], batch.parent[slots] = ends, -1  # -1: no longer a fresh fork
        if schedule.num_decodes < len(slots):
            batch.is_prefilling[slots] = ends < batch.num_tokens[slots]

    def _preempt(self, sequence: Sequence) -> None:
        self.remove(sequence)
        self.add([sequence])
        self._counters.preemptions += 1

    def _admissible(self) -> list[Sequence]:
        """The waiting sequences, oldest first; or, while a failed step is being bisected, only the half on retry."""
        groups = self._recovery.retry_groups
        return [x for x in groups[-1] if x.is_unfinished and not x.slots] if groups else self.waiting

    def _start(self, sequence: Sequence, redo_output: bool) -> int:
        """Gives a sequence a slot. It stays in `waiting` until `_dequeue_started`."""
        sequence.slots = [self.batch.add(sequence, redo_output)]
        self.running[sequence], self._num_rows = None, self._num_rows + sequence.request.params.num_beams
        return sequence.slots[0]

    def _dequeue_started(self) -> None:
        if added := self.batch.update.added:  # drops from `waiting` those that have just been given slots
            end = bisect.bisect(self.waiting, self.batch.sequences[added[-1]].priority, key=_priority)
            self.waiting[:end] = [sequence for sequence in self.waiting[:end] if not sequence.slots]

    def _fork_slot(self, parent: int) -> int:
        return self.batch.fork(parent)

    def _free_slot(self, slot: int, corrupt: bool) -> None:  # `corrupt` tells a subclass not to prefix-cache its KV
        self.batch.remove(slot)


class PagedScheduler(Scheduler):
    def __init__(
        self,
        batch: InputBatch,
        counters: Counters,
        recovery: Recovery,
        quota: FairShareQuota,
        cache: KVCache,
        short_rope_len: int | None,
        step_costs: StepCosts | None,
    ) -> None:
        """`short_rope_len` is the longest sequence that LongRoPE's short frequencies serve, if the model has it.

        Without `step_costs`, it does not speculate.
        """
        super().__init__(batch, counters, recovery)
        manager = HybridCacheManager if cache.recurrent else KVCacheManager
        self.blocks, self._quota = manager(cache, recovery.max_prefill_tokens), quota
        self.bytes_total = cache.num_blocks * cache.block_bytes
        self._short_rope_len = short_rope_len or NEVER
        self.speculator = step_costs and Speculator(batch, step_costs, self._short_rope_len)
        # If the last step was of plain decodes alone, and left no sequence out: `batch.slots` then, and its layout.
        self._steady: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None

    @property
    def bytes_used(self) -> int:
        return self.bytes_total - self.blocks.pool.num_free * self.blocks.block_bytes

    def bytes_needed(self, request: PreparedRequest, max_tokens: int) -> int:
        needed, prompt_len, generated = self.blocks.blocks_needed, len(request.prompt_ids), max_tokens - 1
        if request.uses_beams:  # which share the prompt's full blocks
            count = needed(prompt_len // BLOCK_SIZE * BLOCK_SIZE) - self.blocks.state_blocks
            count += needed(prompt_len % BLOCK_SIZE + generated) * request.params.num_beams
        else:
            count = needed(prompt_len + generated) * request.kv_multiplier  # a control may keep extra KV
        count += needed(len(request.aux_prompt_ids) + generated) if request.aux_prompt_ids else 0
        return count * self.blocks.block_bytes

    def reset_prefix_cache(self) -> None:
        self.blocks.pool.evict()

    def schedule(self) -> Schedule | None:
        batch, blocks = self.batch, self.blocks
        blocks.updates = BlockUpdates()
        if steady := self._repeat_decodes():
            return steady
        pause_throttled = self._quota.fraction < 1 and self._quota.is_paused(batch)  # slow controls sit out this step
        sitting_out = self._restart_outgrown() if self._short_rope_len < NEVER else []
        decodes, prefills, budget = self._schedule_running(pause_throttled, sitting_out)
        if self.waiting:
            self._schedule_waiting(prefills, budget, pause_throttled)
        slots, query_lens = decodes, np.ones(len(decodes), np.int64)
        if prefills:
            chunks = np.array(list(prefills.items()))
            ordered, counts = chunks[(chunks[:, 1] > 1).argsort(kind="stable")].T
            slots, query_lens = np.concatenate([decodes, ordered]), np.concatenate([query_lens, counts])
        if self._quota.fraction < 1 and batch.is_throttled[slots].any():
            self._quota.step_started = self._quota.clock()
        starts = batch.num_computed_tokens[slots]
        if not len(slots):
            return None
        is_steady = not prefills and len(slots) == len(batch.slots) and self._short_rope_len == NEVER
        is_steady = is_steady and not np.count_nonzero(batch.sampling_group[slots])
        self._steady = (batch.slots, slots, query_lens) if is_steady else None
        return Schedule(slots, starts, query_lens, len(decodes), blocks, {} if prefills else self._speculate(slots))

    def _repeat_decodes(self) -> Schedule | None:
        """Most steps run the plain decodes of the one before. Returns None if anything else may have to be done."""
        batch = self.batch
        if self.waiting or not self._steady or self._steady[0] is not batch.slots:
            return None
        _, slots, query_lens = self._steady
        starts = batch.num_computed_tokens[slots]
        if np.count_nonzero(starts % BLOCK_SIZE * (batch.max_len[slots] - 1 - starts)) < len(slots):
            return None  # a sequence enters a new block, or has drawn its last token
        return Schedule(slots, starts, query_lens, len(slots), self.blocks, self._speculate(slots))

    def update_after_step(self, schedule: Schedule) -> None:
        """Counts the prompt tokens that ran. Prefix-caches and frees the blocks that a sliding window has passed."""
        super().update_after_step(schedule)
        slots, starts, query_lens = schedule.slots, schedule.starts, schedule.query_lens
        if schedule.num_decodes < len(slots):
            self.blocks.finish_step()
            prompt_tokens = (self.batch.num_prompt_tokens[slots] - starts).clip(0, query_lens)
            self._counters.prompt_tokens += int(prompt_tokens.sum())
        if self.blocks.has_windows:
            last = starts + query_lens - 1
            for row in np.flatnonzero(last // BLOCK_SIZE > (starts - 1) // BLOCK_SIZE):  # has entered a new block
                request = self.batch.sequences[slots[row] % self.batch.aux_offset].request  # an aux slot's sequence too
                if slots[row] < self.batch.size and _caches_output(request):
                    self.blocks.hashes[slots[row]].extend(self.batch.token_ids[slots[row], : last[row]])
                    self.blocks.cache_blocks(slots[row], max(starts[row] - 1, 0), last[row])
                keep_cached = request.prefix_cache_salt is not None or request.params.n > 1 or request.has_phases
                self.blocks.free_outside_windows(slots[row], last[row], keep_cached)

    def _speculate(self, slots: np.ndarray) -> SpecTokenIds:
        """Proposes tokens for a small step of decodes, and allocates their blocks. They never preempt a sequence."""
        speculator = self.speculator
        if not speculator or len(slots) > speculator.costs.max_rows or self._recovery.retry_groups:
            return {}
        if not (spec_token_ids := speculator.propose(slots)):
            return {}
        slots, counts = np.array([[*spec_token_ids], [*map(len, spec_token_ids.values())]])
        starts = self.batch.num_tokens[slots]
        if not self.blocks.allocate(slots, starts, starts + counts, np.zeros(len(slots), bool)):
            return {}
        self._counters.drafted_tokens += int(counts.sum())
        return spec_token_ids

    def _restart_outgrown(self) -> list[int]:
        """Requeues each sequence that has outgrown LongRoPE's short frequencies, since all its keys then change.

        Returns the slots that must first sit out a step, as their last token has yet to reach the host.
        """
        batch, slots = self.batch, self.batch.slots
        rows = np.concatenate([slots, slots[batch.has_aux[slots] > 0] + batch.aux_offset])
        lengths = batch.num_prompt_tokens[rows] + batch.num_output_tokens(rows % batch.aux_offset)
        is_short = batch.uses_long_rope[rows] == 0
        outgrown = (
            rows[is_short & (lengths > self._short_rope_len) & (lengths < batch.max_len[rows])] % batch.aux_offset
        )
        is_pending = batch.is_pending[outgrown] > 0
        for sequence in dict.fromkeys(map(batch.sequences.__getitem__, outgrown[~is_pending].tolist())):
            sequence.length_reached = int(batch.num_tokens[sequence.slots[0]])
            self.remove(sequence)
            self.add([sequence])
        return outgrown[is_pending].tolist()

    def _schedule_running(
        self, pause_throttled: bool, sitting_out: list[int]
    ) -> tuple[np.ndarray, dict[int, int], int]:
        """Allocates blocks for the running sequences' next tokens, preempting the youngest while there are too few.

        Returns the decoding slots, the tokens to prefill by slot, and the token budget that is left.
        `pause_throttled` leaves out the slow sequences, such as PPLM's, which get only a share of the time.
        """
        batch = self.batch
        while True:
            slots = batch.slots[~np.isin(batch.slots, sitting_out)] if sitting_out else batch.slots
            may_run = batch.is_throttled[slots] * pause_throttled == 0
            slots = slots[(batch.num_tokens[slots] < batch.max_len[slots]) & may_run]
            decodes = slots[batch.is_prefilling[slots] == 0]
            prefills = dict[int, int]()
            budget = self._recovery.prefill_tokens  # the configured limit, or less after running out of memory
            if len(aux := decodes[batch.has_aux[decodes] > 0]):  # these decode after their negative prompt too
                decodes = np.concatenate([decodes, aux + batch.aux_offset])
            decodes = decodes[batch.sampling_group[decodes].argsort(kind="stable")]  # rows sampled alike are adjacent
            for slot in slots[batch.is_prefilling[slots] > 0].tolist():
                rows = [slot, slot + batch.aux_offset][: 1 + batch.has_aux[slot]]
                remaining = batch.num_tokens[rows] - batch.num_computed_tokens[rows]
                counts, budget = _chunk_sizes(remaining.tolist(), budget, batch.sequences[slot].phase.reads_prompt)
                prefills |= {row: count for row, count in zip(rows, counts, strict=True) if count}
            scheduled = np.array([*decodes, *prefills]) if prefills else decodes
            starts = batch.num_computed_tokens[scheduled]
            ends = starts + ([1] * len(decodes) + [*prefills.values()] if prefills else 1)
            if self.blocks.allocate(scheduled, starts, ends, batch.parent[scheduled] >= 0):
                self._cache_chunks(prefills)
                return decodes, prefills, budget
            youngest, num_free = batch.sequences[int(batch.slots[-1])], self.blocks.pool.num_free
            self._preempt(youngest)
            youngest.size_at_preemption = self.blocks.pool.num_free - num_free

    def _schedule_waiting(self, prefills: dict[int, int], budget: int, pause_throttled: bool) -> None:
        """Admits waiting sequences in order while they fit, and adds their first chunks to `prefills`.

        One with a `throttle_weight` is slow, as PPLM's are. It waits while over its quota, or if `pause_throttled`.
        """
        batch, blocks, slots, held_rows, over_quota = self.batch, self.blocks, self.batch.slots, 0, False
        held: list[PreparedRequest] = []  # skipped for `pause_throttled`, with rows and blocks reserved for them
        # A spare block for each sequence that will grow, so that a newcomer is not preempted at once.
        spare = int(np.count_nonzero(batch.max_len[slots] - 1 > blocks.num_blocks[slots] * BLOCK_SIZE))
        for sequence in self._admissible():
            request, num_beams, plan = sequence.request, sequence.request.params.num_beams, sequence.phase.plan
            if plan and plan.throttle_weight and (over_quota := over_quota or not self._within_quota([*held, request])):
                continue  # a throttled sequence over its fair share may be overtaken
            if self.running and self._num_rows + held_rows + num_beams > self._recovery.max_rows:
                break
            if pause_throttled and plan and plan.throttle_weight:
                held.append(request)
                held_rows, spare = held_rows + 1, spare + blocks_for(len(request.prompt_ids)) * request.kv_multiplier
                continue
            sibling = next((x for x in request.sequences if x.slots), None) if request.params.n > 1 else None
            if sibling and self._waits_for(sibling, sequence):  # it will fork a running output of the same request
                held_rows, spare = held_rows + num_beams, spare + 2  # a copy of the last block, and one to grow into
                continue
            phase, redo_output = sequence.phase, sequence.phase.redoes_output  # it decodes a preempted output anew
            prefixes = self._find_prefixes(
                sequence, sibling, sequence.output_ids[: phase.start if redo_output else None]
            )
            counts, budget = _chunk_sizes(
                [len(x.token_ids) - x.num_cached for x in prefixes], budget, phase.reads_prompt
            )
            last_position = len(request.prompt_ids) + request.params.max_tokens - 2
            spare += num_beams - 1 + (last_position // BLOCK_SIZE >= blocks_for(len(prefixes[0].token_ids)))
            needed = self._blocks_to_admit(prefixes, phase.kv_multiplier) + (num_beams - 1) * blocks.state_blocks
            needed = max(needed, sequence.size_at_preemption)
            if not any(counts) or (self.running and needed + spare * blocks.num_groups > blocks.pool.num_free):
                break
            prefills |= self._admit(sequence, sibling, redo_output, prefixes, counts)
        self._dequeue_started()

    def _waits_for(self, sibling: Sequence, sequence: Sequence) -> bool:
        """Whether a sequence should wait until a running sibling has prefilled their prompt, so as to fork it."""
        request = sequence.request
        if request.first_unread < NEVER:  # one sequence scores the prompt for all
            return True
        # Full blocks can be shared in the step that writes them, but not a partial block or a recurrent state.
        must_wait = ((len(request.prompt_ids) - 1) % BLOCK_SIZE or self.blocks.state_blocks) and not sequence.output_ids
        return bool(must_wait and not sibling.index and self.batch.is_prefilling[sibling.slots[0]])

    def _find_prefixes(self, sequence: Sequence, sibling: Sequence | None, output_ids: list[int]) -> list[Prefix]:
        """Finds the cached prefix of the sequence, and of any negative prompt. The last token always runs."""
        request, last, prefixes = sequence.request, len(sequence.request.prompt_ids) - 1, list[Prefix]()
        # A classifier averages hidden states from `pooling_start` on. If that is 0, blocks may store the running sum.
        phase, with_sums = sequence.phase, sequence.phase.pooling_start == 0
        # The hidden states of later tokens are needed.
        limit = int(min(request.first_unread, phase.pooling_start or NEVER, phase.first_read))
        contexts = [(request.prompt_ids, phase.extra_keys, limit, with_sums)]
        contexts += [(phase.aux_prompt_ids, [], NEVER, False)] if phase.aux_prompt_ids else []
        # Without prefix caching, the hash chain starts from the request's id, so only its own sequences can match.
        root, forks = request.prefix_cache_salt or request.handle.to_bytes(8), request.num_sequences > 1
        for (prompt_ids, extra_keys, limit, sums), is_long in zip(
            contexts, self._uses_long_rope(sequence), strict=False
        ):
            token_ids, hashes = np.array(prompt_ids + output_ids), PrefixHashes(root + b"long" * is_long, extra_keys)
            prefixes.append(self.blocks.find_prefix(token_ids, hashes, min(len(token_ids) - 1, limit), sums, forks))
        # `sibling` is a running output of the same request. Once preempted, it no longer has the prompt's sum.
        can_fork = last % BLOCK_SIZE and not (
            output_ids or phase.reads_prompt or (with_sums and sibling and sibling.resumed)
        )
        if sibling and can_fork and not self.batch.is_prefilling[sibling.slots[0]]:
            self.blocks.fork_prefix(prefixes[0], sibling.slots[0], last)  # a sibling can share a partial block too
        return prefixes

    def _uses_long_rope(self, sequence: Sequence) -> tuple[bool, bool]:
        """Whether the sequence, and any negative prompt with its output, is too long for the short frequencies."""
        request, room = sequence.request, self._short_rope_len - len(sequence.output_ids)
        is_long = len(request.prompt_ids) > room or sequence.length_reached > self._short_rope_len
        return is_long, len(request.aux_prompt_ids) > room

    def _blocks_to_admit(self, prefixes: list[Prefix], kv_multiplier: int) -> int:
        """The free blocks that a whole prefill takes: all of its blocks, less the full ones that others hold."""
        total = 0
        for prefix in prefixes:  # one for the prompt, and one for any negative prompt
            total += self.blocks.blocks_needed(len(prefix.token_ids)) * kv_multiplier  # above 1 for PPLM's scratch KV
            for block in prefix.blocks[:, : prefix.num_cached // BLOCK_SIZE].flat:  # [layer groups, blocks]
                total -= self.blocks.pool.ref_counts[block] > 0
        return total

    def _admit(
        self, sequence: Sequence, sibling: Sequence | None, redo_output: bool, prefixes: list[Prefix], sizes: list[int]
    ) -> dict[int, int]:
        """Starts a sequence on its prompts' cached `prefixes`. Allocates its first chunks, and returns {slot: size}."""
        batch, request, slot = self.batch, sequence.request, self._start(sequence, redo_output)  # redo: decode it anew
        chunks, starts = dict[int, int](), {}
        rows = zip((slot, slot + batch.aux_offset), prefixes, sizes, self._uses_long_rope(sequence), strict=False)
        for row, prefix, count, is_long in rows:
            batch.num_computed_tokens[row], batch.uses_long_rope[row] = prefix.num_cached, is_long
            starts[row] = prefix, count
            sequence.shares_blocks = sequence.shares_blocks or prefix.num_cached > 0
            chunks |= {row: count} if count else {}
        self.blocks.add(starts, sequence.phase.kv_multiplier)  # above 1, it adds scratch blocks for PPLM
        if sibling and prefixes[0].num_cached % BLOCK_SIZE:  # it forks another output of the same request
            batch.parent[slot] = sibling.slots[0]
        if not (sequence.index or sequence.resumed):
            request.cached_tokens += prefixes[0].num_cached
            self._counters.cached_tokens += prefixes[0].num_cached
        self._cache_chunks(chunks)
        return chunks

    def _cache_chunks(self, chunks: dict[int, int]) -> None:
        """Indexes the blocks that these chunks complete, so that later sequences of the same step can share them."""
        for slot, count in chunks.items():
            if count > 1:  # a lone token takes the decode kernel, which stores K and V while other rows read
                # If a classifier averages hidden states from position 0, each block's running sum is stored too.
                has_hidden_sums = slot < self.batch.size and self.batch.pooling_start[slot] == 0  # not an aux slot
                start = int(self.batch.num_computed_tokens[slot])
                self.blocks.schedule_chunk(slot, start, start + count, bool(has_hidden_sums))

    def _fork_slot(self, parent: int) -> int:
        self.blocks.fork(parent, child := self.batch.fork(parent))
        return child

    def _free_slot(self, slot: int, corrupt: bool) -> None:
        """Adds the slot's full blocks to the prefix cache, and frees them and the slot."""
        batch, sequence, request = self.batch, self.batch.sequences[slot], self.batch.sequences[slot].request
        if not corrupt and batch.num_computed_tokens[slot] >= BLOCK_SIZE and _caches_output(request):
            self.blocks.cache_sequence(slot, batch.token_ids[slot, : batch.num_computed_tokens[slot]])
        has_siblings = sequence.finished and request.num_unfinished > 0
        goes_on = request.has_phases and not sequence.finished
        keep_cached = request.prefix_cache_salt is not None or has_siblings or goes_on  # None: prefix caching is off
        for row in [slot, slot + batch.aux_offset][: 1 + batch.has_aux[slot]]:  # the slot, and its aux slot if any
            self.blocks.remove(row, keep_cached, corrupt)
        if self.speculator:
            self.speculator.remove(slot)
        batch.remove(slot)

    def _within_quota(self, newcomers: list[PreparedRequest]) -> bool:
        """Whether the quota allows these throttled requests beside those that are running."""
        batch, slots = self.batch, self.batch.slots
        requests = [*(batch.sequences[slot].request for slot in slots[batch.is_throttled[slots] > 0]), *newcomers]
        cache_share = sum(self.bytes_needed(x, x.params.max_tokens) for x in requests) / self.bytes_total
        return self._quota.allows([x.plan.throttle_weight for x in requests if x.plan], cache_share)


def _caches_output(request: PreparedRequest) -> bool:
    """Whether its output enters the prefix cache, for a chat's next turn or for its own next phase."""
    return (request.prefix_cache_salt is not None or request.has_phases) and not request.uses_beams


def _chunk_sizes(remaining: list[int], budget: int, holds_last: bool) -> tuple[list[int], int]:
    """Splits the prefill budget over a sequence's prompts (its own, and any control's). Also returns what is left.

    The prompts must all end in the same step. A lone last token costs no budget, like a decode. With `holds_last`,
    the last tokens run in a step of their own.
    """
    if (cost := sum(remaining) - remaining.count(1)) <= (0 if holds_last else budget):
        return remaining, budget - cost
    counts = []
    for count in remaining:
        counts.append(min(count - 1, budget))
        budget -= counts[-1]
    return counts, budget if holds_last else 0
