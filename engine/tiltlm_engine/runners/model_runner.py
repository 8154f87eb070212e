"""Runs the native model and the controls' own passes. An aux slot runs a sequence's negative prompt (guidance)."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tiltlm_engine.assets.identity import ModelIdentity
from tiltlm_engine.base.config import EngineConfig, cache_budget
from tiltlm_engine.base.staged_writes import StagedWrites
from tiltlm_engine.controls.executor import ControlBatch, ControlExecutor, ModelContext
from tiltlm_engine.kv_cache.cache import BLOCK_SIZE, KVCache, blocks_for
from tiltlm_engine.kv_cache.layout import CacheLayout
from tiltlm_engine.models.forward_batch import ForwardBatch
from tiltlm_engine.models.graphs import Graphs, batch_size_bucket
from tiltlm_engine.models.loader.builder import build_native_model
from tiltlm_engine.models.loader.pretrained import model_positions
from tiltlm_engine.models.steering import SteeringTable
from tiltlm_engine.requests.input_batch import AUX_GROUP_OFFSET, InputBatch
from tiltlm_engine.requests.prepared import NEVER
from tiltlm_engine.requests.step_outputs import GraphSampler, GroupLogits, ModelOutput, group_slices
from tiltlm_engine.runners.head_probes import HeadProbes
from tiltlm_engine.runners.memory_profile import measure_cache_budget
from tiltlm_engine.runners.pooler import HiddenStatePooler
from tiltlm_engine.runners.prefill_graphs import ON_DEVICE, PrefillGraphs, gather_input_ids
from tiltlm_engine.runners.step_costs import estimate_costs
from tiltlm_engine.runners.verifier import Verifier
from tiltlm_engine.scheduler.ngram_proposer import MAX_VOCAB_SIZE
from tiltlm_engine.scheduler.scheduler import Schedule
from tiltlm_kernels.backends import flatten_ranges, next_power_of_2
from tiltlm_kernels.recorders import default_recorder
from tiltlm_kernels.transfer import start_download, upload

MAX_TAPED_ROWS = 64  # each number of rows has a tape of its own, and Python's share of a larger step is small
CONTEXTS_PER_ROW = 4  # caps the cache, which leaves room for controls' scratch blocks and for cached prefixes


class ModelRunner:
    def __init__(
        self,
        model: Any,
        config: EngineConfig,
        eos: frozenset[int],
        vocab_size: int,
        num_slots: int,
        prefill_tokens: int,
    ) -> None:
        self.model, self.config, self.device = build_native_model(model, config, vocab_size), config, config.device
        self._eos, self._is_triton, positions = eos, config.backend == "triton", model_positions(model)
        use_graphs = config.cuda_graphs or not self._is_triton
        self.graphs = Graphs(default_recorder(self.device, config.backend) if use_graphs else None, self.device)
        layout = CacheLayout([layer.mixer.cache_spec for layer in self.model.layers], self.model.kv_cache_dtype)
        contexts = (
            CONTEXTS_PER_ROW * torch.float32.itemsize // layout.dtype.itemsize
        )  # full-length ones for each sequence
        row_blocks = (contexts * blocks_for(positions) + 1) * len(layout.groups) + contexts * layout.state_blocks
        max_blocks = max(config.max_batch * row_blocks, (num_slots + 1) * layout.state_blocks + row_blocks)
        num_rows = 2 * (num_slots + 1)  # of the tables: slots, a padding slot, and aux slots
        allocate = partial(
            KVCache.allocate,
            layout,
            device=self.device,
            backend=config.backend,
            num_rows=num_rows,
            max_tokens=positions,
        )
        with torch.inference_mode():
            if config.cache_memory or self.device.type == "cpu":
                budget = cache_budget(config)
            else:
                budget = measure_cache_budget(self.model, allocate(0), num_slots, prefill_tokens)
            self.kv_cache = cache = allocate(min(budget // layout.block_bytes, max_blocks))
            # A recurrent state cannot be taken back to before a rejected token.
            speculates = config.speculate and not cache.recurrent and len(self.model.embed_tokens) <= MAX_VOCAB_SIZE
            self.step_costs = estimate_costs(self.model, cache) if speculates else None
            self._prefill_graphs = None
            if self._is_triton and self.graphs.enabled:
                self._prefill_graphs = PrefillGraphs(self.model, cache, self.graphs, num_slots, prefill_tokens)
        self._uploaded_slots = b"", torch.empty(0)  # caches the last upload of slot ids: their bytes, and the tensor

    def identity(self, name: str) -> ModelIdentity:  # which saved vectors and heads are checked against
        return ModelIdentity.from_embedding(name, len(self.model.layers), self.model.embed_tokens)

    def reset(self, batch: InputBatch, writes: StagedWrites) -> None:
        """Starts over with a new batch, an empty cache and no graphs."""
        model, cache, hidden_size = self.model, self.kv_cache, self.model.embed_tokens.shape[1]
        self.graphs.clear()
        cache.clear_tables()
        cache.release_memory(range(cache.num_blocks + 1))
        self.batch, self._writes, self._pooler = batch, writes, HiddenStatePooler(batch, cache, hidden_size)
        self.steering = SteeringTable(cache.num_rows, len(model.layers), hidden_size, self.device, writes)
        self._head_probes = HeadProbes(batch, self.steering.conditions.readings, hidden_size)
        self._context = ModelContext(model, cache, self.steering, self.graphs, self._pooler.state_sums, self._eos)
        self._executors: dict[int, ControlExecutor] = {}  # one for each control class, such as PPLM, made on first use
        tapes = self.graphs if self.model.attends_in_c and not self._is_triton else None
        self._verifier = Verifier(model, cache, self._prefill_graphs, tapes)

    def add(self, slots: list[int]) -> None:
        """Sets up the steering vectors and the model controls of the sequences that have taken these slots."""
        phases = [self.batch.sequences[slot].phase for slot in slots]
        self.steering.add(slots, [phase.vectors for phase in phases])
        self._head_probes.add(slots)
        for slot, phase in zip(slots, phases, strict=True):
            if plan := phase.plan:
                if plan.executor.sampling_group not in self._executors:
                    self._executors[plan.executor.sampling_group] = plan.executor(self._context)
                self._executors[plan.executor.sampling_group].add(slot, plan, self.batch.phase_ids(slot))
                self._pooler.add(slot)

    def fork(self, parents: list[int], children: list[int]) -> None:
        self.steering.fork(parents, children)
        self._head_probes.fork(parents, children)

    def remove(self, slots: list[int]) -> None:
        self.steering.remove(slots)
        for executor in self._executors.values():
            executor.remove(slots)

    def execute(self, schedule: Schedule, last_token_ids: Tensor) -> ModelOutput | None:
        """Runs one forward pass. Returns the logits of the sequences that have reached their last token, if any has."""
        slots, starts, query_lens, batch = schedule.slots, schedule.starts, schedule.query_lens, self.batch
        if schedule.spec_token_ids or schedule.is_verified:
            return self._verify(schedule, last_token_ids)
        self._update_cache(schedule)
        results = self._before_forward(slots[: schedule.num_decodes], last_token_ids) if self._executors else []
        if results:  # a control has already run these sequences' tokens
            left = ~np.isin(slots, np.concatenate([done for done, _ in results]))
            slots, starts, query_lens = slots[left], starts[left], query_lens[left]
        if has_prefill := schedule.num_decodes < len(schedule.slots):
            ready, states, rows = self._prefill(slots, starts, query_lens, last_token_ids, schedule)
            results.append((ready, states[upload(rows, self.device)] if len(rows) else states[:0]))
        elif len(slots):
            results.append((slots, self._decode(slots, starts, last_token_ids)))
        ready, hidden_states = results[0]
        if results[1:]:
            ready, hidden_states = np.concatenate([x for x, _ in results]), torch.cat([x for _, x in results])
        if len(ready) > 1 and (results[1:] or has_prefill):  # sorts by sampling group, then by age
            order = np.lexsort((batch.priority[ready % batch.aux_offset], batch.sampling_group[ready]))
            ready, hidden_states = ready[order], hidden_states.index_select(0, upload(order, self.device))
        if not len(ready):
            return None
        if np.count_nonzero(batch.has_head_probes[ready]):
            self._head_probes.read(ready, hidden_states)
        controls = self._control_batches(ready, hidden_states, last_token_ids) if self._executors else {}
        if ready[-1] >= batch.aux_offset:  # aux slots sort last, and are not sampled
            count = np.count_nonzero(ready < batch.size)
            ready, hidden_states = ready[:count], hidden_states[:count]
        return ModelOutput(ready, self._slot_indices(ready), self.model.lm_head(hidden_states), controls)

    def can_capture_sampling(self, schedule: Schedule) -> bool:
        """Whether `execute_and_sample` can run this step. Speculative tokens are sampled a position at a time."""
        if schedule.spec_token_ids or schedule.is_verified:
            return False
        is_taped = self.model.attends_in_c and schedule.num_decodes == len(schedule.slots) <= MAX_TAPED_ROWS
        return self._is_triton or is_taped

    def execute_and_sample(self, schedule: Schedule, last_token_ids: Tensor, sampler: GraphSampler) -> Tensor:
        """Returns the tokens of `sampler.slots`. A decode step is one graph or tape, and any other is two graphs."""
        if schedule.num_decodes < len(schedule.slots):
            return self._prefill_and_sample(schedule, last_token_ids, sampler)

        def step(inputs: Any) -> list[Tensor]:
            (batch, sampler_inputs, *_), slots = inputs, inputs[0].slots
            if self._is_triton:  # the graph enters a new block in the tables itself, which saves an upload
                self.kv_cache.block_tables[:, slots, batch.positions // BLOCK_SIZE] = batch.slot_mapping // BLOCK_SIZE
            batch.input_ids = last_token_ids.index_select(0, slots)
            return [sampler.sample(self.model.lm_head(self.model.forward(batch)), slots, *sampler_inputs)]

        count = len(schedule.slots)
        batch = ForwardBatch.build(self.kv_cache, self.steering.active, None, schedule.slots, schedule.starts)
        if not self._is_triton:
            self._update_cache(schedule)
            taped = batch, sampler.inputs, sampler.key, torch.get_num_threads()
            return self.graphs.run("a whole step", step, taped)[0]
        batch.pad(size := min(batch_size_bucket(count), self.batch.size), self.batch.size)
        inputs = [batch, [_padded(x, size) for x in sampler.inputs], sampler.key]
        return self.graphs.run("a whole step", step, inputs)[0][:count]

    def capture_prefills(self, last_token_ids: Tensor) -> None:
        """Captures the graph of every bucket of prompt tokens, for batches without steering vectors."""
        if self._prefill_graphs and self.graphs.enabled:
            with torch.inference_mode():
                self._prefill_graphs.capture(last_token_ids, self.config.max_batch)

    def download_readings(self) -> Callable[[], np.ndarray]:
        """Starts to copy the probes' readings of this step to the host, by slot. It launches no kernel."""
        wait = start_download([self.steering.conditions.readings[: self.batch.size]])
        return lambda: wait()[0]

    def run_controls(self, output: ModelOutput) -> None:
        """Lets each model control run its own passes, such as PPLM's gradient steps."""
        for control in output.controls.values():
            control.extra_logits = control.executor.after_forward(control, output.logits.values[control.rows])

    def rescore(self, groups: list[GroupLogits]) -> None:
        """Lets each model control replace its processed logits. Look-ahead runs its candidates here."""
        for group in groups:
            if group.control:
                group.logits = group.control.executor.rescore(group.control, group.logits, group.bias)

    def _prefill_and_sample(self, schedule: Schedule, last_token_ids: Tensor, sampler: GraphSampler) -> Tensor:
        """Sampling has a graph of its own, or each bucket of tokens would need one for each kind of sampling."""

        def sample(inputs: Any) -> list[Tensor]:
            rows, slots, sampler_inputs, _ = inputs
            return [sampler.sample(self.model.lm_head(hidden_states.index_select(0, rows)), slots, *sampler_inputs)]

        self._update_cache(schedule)
        layout = schedule.slots, schedule.starts, schedule.query_lens
        slots, hidden_states, rows = self._prefill(*layout, last_token_ids, schedule)
        size = min(next_power_of_2(len(slots)), self.batch.size)
        sampler_inputs = [_padded(x, size) for x in sampler.inputs]
        inputs = [_padded(rows, size, rows[0]), _padded(slots, size, self.batch.size), sampler_inputs, sampler.key]
        if self._prefill_graphs and hidden_states is self._prefill_graphs.hidden_states:
            return self.graphs.run("sampling after a prefill", sample, inputs, keeps_pool=True)[0][: len(slots)]
        return self.graphs.run_eagerly("sampling after a prefill", sample, inputs)[0][: len(slots)]

    def _verify(self, schedule: Schedule, last_token_ids: Tensor) -> ModelOutput:
        """Returns the logits of a step with speculative tokens, or of accepted ones, for which no pass runs."""
        slots = schedule.slots
        if not schedule.is_verified:
            self._update_cache(schedule)
            hidden_states = self._verifier.run(schedule, self.steering.active, last_token_ids)
            if np.count_nonzero(self.batch.has_head_probes[slots]):
                self._head_probes.read(slots, hidden_states[self._verifier.rows(schedule)])
        return ModelOutput(slots, self._slot_indices(slots), self._verifier.logits(schedule))

    def _update_cache(self, schedule: Schedule) -> None:
        """Applies the block updates and staged writes. On a CPU, keeps the transposed weights within the budget."""
        assert schedule.blocks
        cache, budget = self.kv_cache, self.config.cache_memory
        updates, pool = schedule.blocks.updates, schedule.blocks.pool
        if updates.slots:
            for slot in dict.fromkeys(updates.slots) if self._is_triton else ():  # torch reads the host's tables
                width = schedule.blocks.num_blocks[slot]
                for table, host_table in zip(cache.block_tables, cache.host_tables[0], strict=True):
                    self._writes.write(table[slot, :width], host_table[slot, :width])
            if self.model.short_rope_len:
                self._writes.write(cache.uses_long_rope, self.batch.uses_long_rope > 0)
        if updates.state_rows:
            cache.write_state_tables(updates.state_rows, self._writes)
        self._writes.flush()
        if updates.new or updates.copies:
            cache.prepare_blocks([] if self._is_triton or self.model.attends_in_c else updates.new, updates.copies)
        if budget and cache.memory.is_cpu:  # running sequences come first, then the transposes, then cached prefixes
            transposes = self.model.lm_head.projection.transpose_cache
            room = max((budget - transposes.bytes_wanted) // cache.block_bytes, pool.size - pool.num_free)
            cache.release_memory(pool.shrink(room))
            transposes.limit_to(budget - len(pool.resident) * cache.block_bytes)

    def _before_forward(self, slots: np.ndarray, last_token_ids: Tensor) -> list[tuple[np.ndarray, Tensor]]:
        """Lets controls run their sequences' decode tokens themselves. Returns those slots, with hidden states."""
        results = []
        for group, rows in group_slices(self.batch.sampling_group[slots]).items() if len(slots) else ():
            if group > AUX_GROUP_OFFSET:  # aux slots, which lie from `aux_offset` on, take their sequences' last tokens
                last_token_ids[self.batch.aux_offset :] = last_token_ids[: self.batch.aux_offset]
            elif executor := self._executors.get(group):  # the rows of one control class, such as look-ahead
                results.append(executor.before_forward(slots[rows], self.batch.num_computed_tokens[slots[rows]]))
        return list(filter(None, results))

    def _decode(self, slots: np.ndarray, positions: np.ndarray, last_token_ids: Tensor) -> Tensor:
        """Returns the hidden state of each slot's last token: from a CUDA graph, a CPU's recorded calls, or eagerly."""

        def forward(inputs: Any) -> list[Tensor]:
            inputs[0].input_ids = last_token_ids.index_select(0, inputs[0].slots)
            return [self.model.forward(inputs[0])]

        batch, count = ForwardBatch.build(self.kv_cache, self.steering.active, None, slots, positions), len(slots)
        has_aux = bool(np.maximum.reduce(slots) >= self.batch.aux_offset)  # aux slots may double the batch
        if self._is_triton:
            batch.pad(min(batch_size_bucket(count), self.batch.size * (1 + has_aux)), self.batch.size)
        elif count > MAX_TAPED_ROWS or not self.model.attends_in_c:
            return forward([batch.to(self.device)])[0]
        name = "a pass with auxiliary contexts" if has_aux else "a decode pass"  # each has its own memory pool
        return self.graphs.run(name, forward, [batch, torch.get_num_threads()])[0][:count].clone()

    def _prefill(
        self, slots: np.ndarray, starts: np.ndarray, query_lens: np.ndarray, last_token_ids: Tensor, schedule: Schedule
    ) -> tuple[np.ndarray, Tensor, np.ndarray]:
        """Runs prefills beside the decodes. Returns the slots that reach their last token, hidden states, and the
        rows of those that belong to these tokens."""
        batch, ends = self.batch, starts + query_lens
        prefills = np.flatnonzero(batch.is_prefilling[slots] * (slots < batch.size))  # slots past `size` are aux slots
        # How many of each query's last hidden states are needed: for a classifier's mean pooling; for the prompt's
        # logprobs or layer outputs; and by probes, since the last layer runs only for these tokens.
        sequences, first = [batch.sequences[slot] for slot in slots[prefills].tolist()], np.full((3, len(slots)), NEVER)
        first[0, prefills] = batch.pooling_start[slots[prefills]]
        first[1:, prefills] = (
            [x.request.first_unread for x in sequences],
            [min(x.phase.first_read, NEVER) for x in sequences],
        )
        ready, (pooled, scored, probed) = ends >= batch.num_tokens[slots], (ends - first).clip(0, query_lens)
        kept = np.maximum.reduce([pooled, scored, probed, ready])
        layers: dict[int, Any] = {
            i: None for x in sequences if x.request.prompt_states for i in x.request.prompt_states.layers
        }
        num_decodes = np.count_nonzero(batch.is_prefilling[slots] == 0)
        graphs, stops = None if layers else self._prefill_graphs, kept.cumsum()
        is_like_decodes = ready.all() and query_lens[-1] == 1 and num_decodes + len(prefills) == len(slots)
        if is_like_decodes and not (layers or graphs):
            hidden_states = self._decode(slots, starts, last_token_ids)
        else:
            assert schedule.blocks
            layout = slots, starts, query_lens, schedule.blocks.updates.snapshots
            forward = ForwardBatch.build(self.kv_cache, self.steering.active, None, *layout)
            forward.input_ids = batch.token_ids[forward.slots, forward.positions]
            forward.input_ids[:num_decodes] = ON_DEVICE
            if graphs:  # which keep every token's hidden state
                stops, first_moved, hidden_states = query_lens.cumsum(), forward.num_decodes, graphs.hidden_states
                stops[first_moved:] += graphs.run(forward, last_token_ids)
            else:
                rows, offsets = flatten_ranges(kept)
                forward.logits_indices, forward.layer_outputs = (query_lens.cumsum() - kept)[rows] + offsets, layers
                forward.input_ids = gather_input_ids(forward.to(self.device), last_token_ids)
                hidden_states = self.model.forward(forward)
        # Longer chunks go first: they store their blocks' sums of hidden states, which a one-token prefix hit reads.
        for row in sorted(np.flatnonzero(pooled), key=lambda row: query_lens[row] == 1):
            self._pooler.add_prefill(slots[row], int(ends[row]), hidden_states[stops[row] - pooled[row] : stops[row]])
        for row in np.flatnonzero(scored):
            request, tokens = batch.sequences[slots[row]].request, slice(stops[row] - scored[row], stops[row])
            if request.prompt_states:
                request.prompt_states.add({i: outputs[tokens] for i, outputs in layers.items()})
            elif request.prompt_logprobs:
                request.prompt_logprobs.add(hidden_states[tokens], lambda chunk: self.model.lm_head(chunk).values)
        for row in np.flatnonzero(probed * ~ready * batch.has_head_probes[slots]):
            self._head_probes.add_prompt(
                slots[row], int(ends[row]), hidden_states[stops[row] - probed[row] : stops[row]]
            )
        return slots[ready], hidden_states, stops[ready] - 1

    def _control_batches(
        self, slots: np.ndarray, hidden_states: Tensor, last_token_ids: Tensor
    ) -> dict[int, ControlBatch]:
        """Splits the slots that are about to be sampled, and their hidden states, into each control's own batch."""
        batch, slices, controls = self.batch, group_slices(self.batch.sampling_group[slots]), {}
        for group in slices.keys() & self._executors.keys():
            rows, aux_group = slices[group], AUX_GROUP_OFFSET + group  # the latter has these sequences' aux slots
            on_host, on_device = slots[rows], self._slot_indices(slots[rows])
            lengths = batch.num_tokens[on_host], batch.phase_start[on_host], batch.pooling_start[on_host]
            states = hidden_states[rows], hidden_states[slices[aux_group]] if aux_group in slices else None
            must_run = (batch.is_probed[on_host] > 0) | bool(self.kv_cache.recurrent)
            executor, input_ids = self._executors[group], last_token_ids[on_device]
            controls[group] = ControlBatch(executor, rows, on_host, on_device, input_ids, *lengths, *states, must_run)
            self._pooler.add_decodes(controls[group])  # sums the hidden states, for a classifier's mean pooling
        return controls

    def _slot_indices(self, slots: np.ndarray) -> Tensor:
        """The slots on the device. The last upload is cached, since most steps have the slots of the one before."""
        if (key := slots.tobytes()) != self._uploaded_slots[0] or not key:
            self._uploaded_slots = key, upload(slots.copy(), self.device)
        return self._uploaded_slots[1]


def _padded(array: np.ndarray, size: int, filler: int = 0) -> np.ndarray:
    padded = np.full((size, *array.shape[1:]), filler, array.dtype)
    padded[: len(array)] = array
    return padded
