"""Runs the native model and the controls' own passes. An aux slot runs a sequence's negative prompt (guidance)."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tiltlm_engine.assets.identity import ModelIdentity
from tiltlm_engine.base.config import EngineConfig, cache_budget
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
from tiltlm_engine.runners.pooler import HiddenStatePooler
from tiltlm_engine.scheduler.scheduler import Schedule
from tiltlm_kernels.attention import in_c
from tiltlm_kernels.backends import flatten_ranges
from tiltlm_kernels.recorders import default_recorder
from tiltlm_kernels.transfer import start_download, upload

MAX_TAPED_ROWS = 4  # a tape keeps every layer's activations, which for more rows costs more than it saves
CONTEXTS_PER_ROW = 4  # caps the cache, which leaves room for controls' scratch blocks and for cached prefixes


class ModelRunner:
    def __init__(self, model: Any, config: EngineConfig, vocab_size: int, eos: frozenset[int], num_slots: int) -> None:
        self.model, self.config, self.device = build_native_model(model, config, vocab_size), config, config.device
        self._eos, self._is_triton, positions = eos, config.backend == "triton", model_positions(model)
        self.captures_sampling = self._is_triton  # whether one CUDA graph can hold a forward pass and its sampling
        use_graphs = config.cuda_graphs or not self._is_triton
        self.graphs = Graphs(default_recorder(self.device, config.backend) if use_graphs else None, self.device)
        like = self.model.norm.weight
        layout = CacheLayout([layer.mixer.cache_spec for layer in self.model.layers], like.itemsize)
        contexts = CONTEXTS_PER_ROW * torch.float32.itemsize // like.itemsize  # full-length ones for each sequence
        row_blocks = (contexts * blocks_for(positions) + 1) * len(layout.groups) + contexts * layout.state_blocks
        max_blocks = max(config.max_batch * row_blocks, (num_slots + 1) * layout.state_blocks + row_blocks)
        num_blocks = min(cache_budget(config) // layout.block_bytes, max_blocks)
        with torch.inference_mode():
            num_rows = 2 * (num_slots + 1)  # of the tables: slots, a padding slot, and aux slots
            self.kv_cache = KVCache.allocate(layout, num_blocks, like, config.backend, num_rows, positions)
        self._uploaded_slots = b"", torch.empty(0)  # caches the last upload of slot ids: their bytes, and the tensor

    def identity(self, name: str) -> ModelIdentity:  # which saved vectors and heads are checked against
        return ModelIdentity.from_embedding(name, len(self.model.layers), self.model.embed_tokens)

    def reset(self, batch: InputBatch) -> None:
        """Starts over with a new batch, an empty cache and no graphs."""
        model, cache, hidden_size = self.model, self.kv_cache, self.model.embed_tokens.shape[1]
        self.graphs.clear()
        cache.clear_tables()
        cache.release_memory(range(cache.num_blocks + 1))
        self.batch, self._pooler = batch, HiddenStatePooler(batch, cache, hidden_size)
        self.steering = SteeringTable(cache.num_rows, len(model.layers), hidden_size, self.device)
        self._head_probes = HeadProbes(batch, self.steering.conditions.readings, hidden_size)
        self._context = ModelContext(model, cache, self.steering, self.graphs, self._pooler.state_sums, self._eos)
        self._executors: dict[int, ControlExecutor] = {}  # one for each control class, such as PPLM, made on first use
        self._can_replay_on_cpu = all(in_c.supports(view.values[0, 0]) for view in cache.views)  # dtype and head size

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
        self._update_cache(schedule)
        results = self._before_forward(slots[: schedule.num_decodes], last_token_ids) if self._executors else []
        if results:  # a control has already run these sequences' tokens
            left = ~np.isin(slots, np.concatenate([done for done, _ in results]))
            slots, starts, query_lens = slots[left], starts[left], query_lens[left]
        if has_prefill := schedule.num_decodes < len(schedule.slots):
            results.append(self._prefill(slots, starts, query_lens, last_token_ids, schedule))
        elif len(slots):
            results.append((slots, self._decode(slots, starts, last_token_ids)))
        ready, hidden_states = results[0]
        if results[1:]:
            ready, hidden_states = np.concatenate([x for x, _ in results]), torch.cat([x for _, x in results])
        if results[1:] or has_prefill:  # sorts by sampling group, then by age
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

    def execute_and_sample(self, schedule: Schedule, last_token_ids: Tensor, sampler: GraphSampler) -> Tensor:
        """A decode step's forward pass, LM head and sampling as one CUDA graph. Returns the token ids."""

        def step(inputs: Any) -> list[Tensor]:
            batch, slots = inputs[0], inputs[0].slots
            # The graph enters a new block in the tables itself, which saves an upload.
            self.kv_cache.block_tables[:, slots, batch.positions // BLOCK_SIZE] = batch.slot_mapping // BLOCK_SIZE
            batch.input_ids = last_token_ids.index_select(0, slots)
            logits = self.model.lm_head(self.model.forward(batch))
            return [sampler.sample(logits, slots, batch.indices[-1].view(torch.float32).view(-1, 2))]

        count = len(schedule.slots)
        batch = ForwardBatch.build(self.kv_cache, self.steering.active, None, schedule.slots, schedule.starts)
        batch.pad(min(batch_size_bucket(count), self.batch.size), self.batch.size)
        uniforms = np.zeros((1, batch.num_decodes), np.int64)  # two float32 in each, so that they share the upload
        uniforms[0, :count] = sampler.uniforms.view(np.int64)[:, 0]
        batch.indices = np.concatenate([batch.indices, uniforms])
        return self.graphs.run("a whole step", step, [batch, sampler.key])[0][:count]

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

    def _update_cache(self, schedule: Schedule) -> None:
        """Applies the scheduler's block updates. On a CPU, keeps the transposed weights within the memory budget."""
        assert schedule.blocks
        cache, budget = self.kv_cache, self.config.cache_memory
        updates, pool = schedule.blocks.updates, schedule.blocks.pool
        if updates.slots:
            cache.upload_tables(slots := np.array(updates.slots), schedule.blocks.num_blocks[slots].max())
            if self.model.short_rope_len:
                cache.uses_long_rope.copy_(upload(self.batch.uses_long_rope > 0, self.device))
        if updates.state_rows:
            cache.upload_state_tables(updates.state_rows)
        if updates.new or updates.copies:
            cache.prepare_blocks(updates.new, updates.copies)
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
        elif count > MAX_TAPED_ROWS or not self._can_replay_on_cpu:
            return forward([batch.to(self.device)])[0]
        name = "a pass with auxiliary contexts" if has_aux else "a decode pass"  # each has its own memory pool
        return self.graphs.run(name, forward, [batch, torch.get_num_threads()])[0][:count].clone()

    def _prefill(
        self, slots: np.ndarray, starts: np.ndarray, query_lens: np.ndarray, last_token_ids: Tensor, schedule: Schedule
    ) -> tuple[np.ndarray, Tensor]:
        """Runs prefills beside the decodes. Returns the slots that reach their last token, and its hidden states."""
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
        if ready.all() and query_lens[-1] == 1 and num_decodes + len(prefills) == len(slots) and not layers:
            hidden_states = self._decode(slots, starts, last_token_ids)
        else:
            assert schedule.blocks
            layout = slots, starts, query_lens, schedule.blocks.updates.snapshots
            forward = ForwardBatch.build(self.kv_cache, self.steering.active, None, *layout)
            slots_and_positions = tuple(forward.indices[:2, num_decodes:])  # of the prefills' tokens
            prompt_ids = upload(batch.token_ids[slots_and_positions], self.device)
            forward.input_ids = torch.cat([last_token_ids[self._slot_indices(slots[:num_decodes])], prompt_ids])
            rows, offsets = flatten_ranges(kept)
            forward.logits_indices = (query_lens.cumsum() - kept)[rows] + offsets
            forward.layer_outputs = layers
            hidden_states = self.model.forward(forward.to(self.device))
        stops = kept.cumsum()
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
        return slots[ready], hidden_states[upload(stops[ready] - 1, self.device)]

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
