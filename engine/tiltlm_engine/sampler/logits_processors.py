"""The built-in logits processors: a request's penalties, and those that a checkpoint's generation config asks for."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from tiltlm_engine.base.config import EngineConfig
from tiltlm_engine.base.staged_writes import StagedWrites
from tiltlm_engine.requests.generation_config import GenerationConfig
from tiltlm_engine.requests.input_batch import BEAMS, InputBatch
from tiltlm_engine.sampler.dry import Dry
from tiltlm_engine.text.vocabulary import logit_width
from tiltlm_kernels.penalties import IN_OUTPUT, IN_PROMPT, NO_PENALTIES, penalise_
from tiltlm_kernels.transfer import upload


class Penalties:
    def __init__(self, batch: InputBatch, width: int, config: EngineConfig, writes: StagedWrites) -> None:
        """Allocates each slot's repetition, presence and frequency penalties, and its token counts, on the device."""
        self._batch, self._device, self._backend, self._writes = batch, config.device, config.backend, writes
        size = batch.size + 1  # the last slot pads CUDA graphs
        # A token's count is IN_PROMPT (1) if the prompt has it, plus IN_OUTPUT (2) for each time it was generated.
        self._counts = torch.empty(size, width, dtype=torch.int32, device=config.device)  # set by `add`
        self._increments = torch.full((size,), IN_OUTPUT, dtype=torch.int32, device=config.device)
        self._penalties = upload([NO_PENALTIES] * size, config.device, torch.float32)
        self._all_rows, self._has_penalties_set = torch.arange(size, device=config.device), np.zeros(size, bool)
        self._dry: Dry | None = None  # made for the first request that uses it

    @property
    def dry(self) -> Dry | None:
        """DRY's state, while any sequence has that penalty."""
        return self._dry if self._dry and self._dry.slots else None

    def add(self, slots: np.ndarray) -> None:
        """Uploads each new sequence's penalties, and counts the tokens of its prompt and of its output so far."""
        batch, width = self._batch, self._counts.shape[1]
        # A slot that had penalties before is written too, since `apply_to_all_` reads every slot.
        changed = slots[(batch.has_penalties[slots] > 0) | self._has_penalties_set[slots]]
        self._has_penalties_set[slots] = batch.has_penalties[slots]
        for slot in changed.tolist():
            request, params = batch.sequences[slot].request, batch.sequences[slot].request.params
            penalties = params.repetition_penalty, params.presence_penalty, params.frequency_penalty
            counts, prompt_ids = np.zeros(width, np.int32), np.array(request.prompt_ids)
            counts[prompt_ids[prompt_ids < width]] = IN_PROMPT
            np.add.at(counts, batch.output_ids(slot), IN_OUTPUT)
            self._writes.write(self._penalties[slot], penalties)
            self._writes.write(self._counts[slot], counts)
        if with_dry := [slot for slot in changed.tolist() if batch.sequences[slot].request.params.dry_multiplier]:
            self._dry = self._dry or Dry(batch, width, self._device, self._writes)
            self._dry.add(with_dry)

    def fork(self, parents: list[int], children: list[int]) -> None:
        if self._batch.has_penalties[parents].any():
            (sources, targets), self._has_penalties_set[children] = upload([parents, children], self._device), True
            self._counts[targets], self._penalties[targets] = self._counts[sources], self._penalties[sources]
            if dry := self.dry:
                dry.fork(parents, children)

    def remove(self, slots: list[int]) -> None:
        """A freed slot's other penalties and its token counts are overwritten when `add` reuses it."""
        if dry := self.dry:
            dry.remove(slots)

    def apply_(self, logits: Tensor, slots: np.ndarray) -> None:
        """Penalises float32 logits in place. `slots` has each row's slot."""
        rows = np.flatnonzero(self._batch.has_penalties[slots])
        if len(beams := rows[self._batch.sampling_group[slots[rows]] == BEAMS]):  # transformers penalises beam logprobs
            beam_rows = upload(beams, self._device)
            logits[beam_rows] = logits[beam_rows].log_softmax(1)
        row_indices, slot_indices = upload(np.stack([rows, slots[rows]]), self._device)
        penalise_(logits, row_indices, self._counts, self._penalties, slot_indices, self._backend)
        if dry := self.dry:
            dry.apply_(logits, upload(slots, self._device))

    def apply_to_all_(self, logits: Tensor, slot_indices: Tensor) -> None:
        """For a CUDA graph: every row goes to the kernel, which skips those without penalties."""
        penalise_(logits, self._all_rows[: len(logits)], self._counts, self._penalties, slot_indices, self._backend)
        if dry := self.dry:
            dry.apply_(logits, slot_indices)

    def advance(self, slot_indices: Tensor, token_ids: Tensor) -> None:
        """Counts the new tokens. Slots without penalties count too, which is cheaper than leaving them out."""
        indices = token_ids.add(slot_indices, alpha=self._counts.shape[1])
        self._counts.view(-1).scatter_add_(0, indices, self._increments[: len(token_ids)])
        if dry := self.dry:
            dry.advance(slot_indices, token_ids)


class CheckpointProcessors:
    def __init__(self, generation: GenerationConfig, vocab_size: int, device: torch.device) -> None:
        """Folds single-token rules into biases, which a CUDA graph can hold. The others run as transformers' own."""
        settings, self._eos = dict(generation.processors), sorted(generation.eos)
        given = settings.pop("sequence_bias", [])
        biases = {tuple(ids): float(bias) for ids, bias in (given.items() if isinstance(given, dict) else given)}
        banned = [ids for ids in settings.pop("bad_words_ids", []) if len(ids) > 1 or ids[0] not in self._eos]
        banned += [[token_id] for token_id in settings.pop("suppress_tokens", [])]
        biases |= dict.fromkeys(map(tuple, banned), -math.inf)
        bias = np.zeros((2, logit_width(vocab_size)), np.float32)  # for every token, and in addition for the first
        singles = {ids[0]: value for ids, value in biases.items() if len(ids) == 1 and 0 <= ids[0] < vocab_size}
        bias[0, list(singles)] = list(singles.values())
        bias[1, [x for x in settings.pop("begin_suppress_tokens", []) if 0 <= x < vocab_size]] = -math.inf
        (self.bias, self._first_token_bias), self.biases_first_token = upload(bias, device), bool(bias[1].any())
        longer = {ids: value for ids, value in biases.items() if len(ids) > 1 and max(ids) < vocab_size}
        self._sequence_bias = transformers.SequenceBiasLogitsProcessor(longer) if longer else None
        self._settings, self.reads_token_ids = settings, bool(settings or longer)

    def apply_(self, logits: Tensor, slots: np.ndarray, batch: InputBatch) -> None:
        """Applies the processors to float32 logits in place. `slots` has each row's slot."""
        for row, slot in enumerate(slots.tolist() if self.reads_token_ids else ()):
            input_ids = upload(batch.token_ids[slot, : batch.num_tokens[slot]].copy(), logits.device)[None]
            for processor in self._processors(input_ids[:, : batch.num_prompt_tokens[slot]]):
                logits[row : row + 1] = processor(input_ids, logits[row : row + 1])
        logits += self.bias
        if len(first := np.flatnonzero(batch.num_output_tokens(slots) == 0)):
            logits[upload(first, logits.device)] += self._first_token_bias

    def _processors(self, prompt_ids: Tensor) -> Iterator[Any]:
        """transformers' processors for one row. As in `generate`, the prompt stands for the encoder's input."""
        if self._sequence_bias:
            yield self._sequence_bias
        if penalty := self._settings.get("encoder_repetition_penalty"):
            yield transformers.EncoderRepetitionPenaltyLogitsProcessor(float(penalty), prompt_ids)
        if size := self._settings.get("no_repeat_ngram_size"):
            yield transformers.NoRepeatNGramLogitsProcessor(size)
        if size := self._settings.get("encoder_no_repeat_ngram_size"):
            yield transformers.EncoderNoRepeatNGramLogitsProcessor(size, prompt_ids)
        if (token_id := self._settings.get("forced_bos_token_id")) is not None:
            yield transformers.ForcedBOSTokenLogitsProcessor(token_id)
        if decay := self._settings.get("exponential_decay_length_penalty"):
            yield transformers.ExponentialDecayLengthPenalty(decay, self._eos, prompt_ids.shape[1])
