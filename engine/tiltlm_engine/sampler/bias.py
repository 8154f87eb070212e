"""Logit biases on the device. A term is one control's bias vector; a `once` term gives no bonus to used words."""

import itertools
from collections.abc import Sequence
from functools import cached_property, lru_cache, partial

import numpy as np
import torch
from torch import Tensor

from tiltlm_engine.base.config import EngineConfig
from tiltlm_engine.base.shared_table import SharedTable
from tiltlm_engine.base.staged_writes import StagedWrites
from tiltlm_engine.controls.base import DecayRule
from tiltlm_engine.requests.input_batch import InputBatch
from tiltlm_engine.requests.request import MAX_CONTROLS
from tiltlm_engine.text.vocabulary import Vocabulary, logit_width
from tiltlm_kernels import BiasRows
from tiltlm_kernels.backends import load_backend
from tiltlm_kernels.bias_state import BiasStateOps, DecayState, WordTable
from tiltlm_kernels.sampling.bias import num_mask_words
from tiltlm_kernels.transfer import upload

HASH_BASE = 0x5851F42D4C957F2D  # of the words' polynomial hash. It is odd, so that its powers never wrap to 0


class Biases:
    def __init__(self, batch: InputBatch, vocabulary: Vocabulary, config: EngineConfig, writes: StagedWrites) -> None:
        """Allocates the [slots, terms] state. A term is a row of a shared table, times a scale that may decay."""
        self._batch, self._writes = batch, writes
        self._vocabulary = vocabulary
        self._device = config.device
        width = logit_width(vocabulary.size)
        self._ops: BiasStateOps = load_backend(config.backend, config.device, "bias_state")
        # A CUDA graph launches the same kernels for any batch, and is captured again whenever a table grows.
        self._for_cuda_graphs = config.backend == "triton"
        self.table = SharedTable(
            (batch.size + MAX_CONTROLS if self._for_cuda_graphs else 16, width), config.device, writes
        )
        # A sentiment bias decays. Its rule has each token's (sentiment, role in a negation), and its state has
        # (the output's sentiment so far, tokens left under a negation).
        self._decay_rules = SharedTable((4 if self._for_cuda_graphs else 1, width, 2), config.device, writes)
        zeros, by_term = partial(torch.zeros, device=config.device), (batch.size + 1, MAX_CONTROLS)
        # Each term's row in `table` and in `_decay_rules`, or -1.
        self._rows, self._decay_rows = (zeros(by_term, dtype=dtype) - 1 for dtype in (torch.int32, torch.int64))
        self._strengths, self._scales = zeros(2, *by_term, dtype=torch.float32)  # before and after decay
        self._once, self._decay_states = zeros(by_term, dtype=torch.bool), zeros((*by_term, 2), dtype=torch.float64)
        self._used_words = zeros(batch.size + 1, num_mask_words(width), dtype=torch.int32)  # a bit for each token
        self._last_word_states = zeros(batch.size + 1, 2, dtype=torch.int64)  # (its hash, whether it can be extended)
        self._term_tensors = [self._rows, self._decay_rows, self._strengths, self._once, self._scales]
        self._slots_with_once: set[int] = set()
        no_terms = (x.new_empty(len(x), 0) for x in (self._rows, self._scales, self._once))
        no_bias = BiasRows(zeros(1, width, dtype=torch.float32), *no_terms, self._used_words)  # type: ignore[call-arg]
        self._no_bias = lru_cache(4)(lambda count: no_bias.select(slice(count)))

    @property
    def table_sizes(self) -> tuple[int, int]:
        """The rows in the bias and decay tables. They key a CUDA graph, since a table that grows also moves."""
        return len(self.table.values), len(self._decay_rules.values)

    @property
    def graph_key(self) -> tuple[int, ...]:
        """All that `gather` and `advance` depend on, besides their arguments."""
        in_use = () if self._for_cuda_graphs else (bool(self._slots_with_once), bool(self._decay_rules.ref_counts))
        return *self.table_sizes, *in_use

    def add(self, slots: np.ndarray) -> None:
        """Uploads each new sequence's bias terms, with its used words and decays so far."""
        write_rows, is_biased = self._writes.write_rows, self._batch.num_bias_terms[slots] > 0
        for tensor in () if is_biased.all() else (self._rows, self._decay_rows):
            write_rows(tensor, slots[~is_biased], -1)
        if not len(biased := slots[is_biased]):
            return
        terms = np.zeros((len(biased), MAX_CONTROLS, 7))  # columns for `_term_tensors`, and two for `_decay_states`
        terms[:, :, :2] = -1  # the columns: bias row, decay row (-1: none), strength, once, decayed scale, decay state
        used, words = np.zeros((len(biased), self._used_words.shape[1]), np.int32), [""] * len(biased)
        for row, slot in enumerate(biased.tolist()):
            state = self._batch.sequences[slot].phase.bias
            if output_ids := self._batch.phase_ids(slot):  # it resumes after a preemption
                state = state.copy()
                for token_id in output_ids:
                    state.add(token_id)
            for i, term in enumerate(state.terms):
                table_row = self.table.add(slot, term.row, term.row.write)
                terms[row, i, :5] = table_row, -1, term.scale, term.once, term.scale
                if rule := term.row.decay:  # its strength is scaled by a factor that depends on the tokens so far
                    terms[row, i, 1] = self._decay_rules.add(slot, rule, partial(_write_rule, rule))
                    terms[row, i, 4:] = np.float32(term.scale) * np.float32(state.factor(i)), *state.decays[i]
            if state.used_words:  # it has a `once` term, which gives no bonus to a word that is already in the text
                used[row], words[row] = state.used_words.mask, state.used_words.current_word
                self._slots_with_once.add(slot)
        for column, tensor in enumerate(self._term_tensors):
            write_rows(tensor, biased, terms[:, :, column])
        write_rows(self._decay_states, biased, terms[:, :, 5:])
        write_rows(self._used_words, biased, used)
        write_rows(self._last_word_states, biased, np.stack([hash_words(words)[0], list(map(str.isalpha, words))], 1))

    def fork(self, parents: list[int], children: list[int]) -> None:  # copies each parent slot's terms and their state
        self.table.fork(parents, children)
        self._decay_rules.fork(parents, children)
        self._slots_with_once.update(itertools.compress(children, map(self._slots_with_once.__contains__, parents)))
        sources, targets = upload([parents, children], self._device)
        for tensor in (*self._term_tensors, self._decay_states, self._used_words, self._last_word_states):
            tensor[targets] = tensor[sources]

    def remove(self, slots: list[int]) -> None:
        self.table.remove(slots)
        self._decay_rules.remove(slots)
        self._slots_with_once.difference_update(slots)

    def gather(self, slot_indices: Tensor, num_terms: int) -> BiasRows:
        """The first `num_terms` bias terms of these slots, as the sampling kernel reads them."""
        if not num_terms:
            return self._no_bias(len(slot_indices))
        tensors = self._rows, self._scales, self._once
        rows, scales, once = (x[:, :num_terms].index_select(0, slot_indices) for x in tensors)
        needs_used = self._slots_with_once or self._for_cuda_graphs  # a graph must suit any batch; else it is unread
        used = self._used_words.index_select(0, slot_indices) if needs_used else self._used_words[: len(slot_indices)]
        return BiasRows(self.table.values, rows, scales, once, used)

    def skipped_terms(self, slots: np.ndarray, num_terms: int) -> np.ndarray:
        """[len(slots), num_terms] bool: the terms that skip a reply's first token, in the rows that now sample it."""
        batch = self._batch
        skips = batch.first_token_skips[slots] * (batch.num_tokens[slots] == batch.phase_start[slots])
        return skips[:, None] >> np.arange(num_terms) & 1 > 0

    def advance(self, slot_indices: Tensor, token_ids: Tensor, num_terms: int) -> None:
        """Records the new tokens' words, which `once` terms then stop favouring, and updates the decaying scales."""
        if self._slots_with_once or self._for_cuda_graphs:
            self._ops.mark_used_words_(self._words, self._used_words, self._last_word_states, slot_indices, token_ids)
        if self._decay_rules.ref_counts or self._for_cuda_graphs:
            tensors = self._decay_rules.values, self._decay_rows, self._decay_states, self._strengths, self._scales
            self._ops.decay_(DecayState(*tensors), slot_indices, token_ids, num_terms)

    @cached_property
    def _words(self) -> WordTable:  # built on first use; finds all tokens that spell the same word
        return word_table(self._vocabulary, self._device)


def _write_rule(rule: DecayRule, row: Tensor) -> None:
    """Uploads into `row` [V, 2] how each token changes a sentiment bias: its sentiment fades it, and "not" flips it."""
    row[: len(rule.sentiments)] = upload(np.stack([rule.sentiments, rule.negation_roles], 1), row.device)


def hash_words(words: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Each word's 64-bit polynomial hash, and HASH_BASE ** len(word), which shifts the hash of a text before it."""
    lengths = np.fromiter(map(len, words), np.int64, len(words))
    codes, ends = np.frombuffer("".join(words).encode("utf-32-le"), "<u4").astype(np.int64) + 1, lengths.cumsum()
    powers = np.concatenate([[1], np.full(lengths.max(), HASH_BASE).cumprod()])
    sums = np.concatenate([[0], (codes * powers[ends.repeat(lengths) - 1 - np.arange(len(codes))]).cumsum()])
    return sums[ends] - sums[ends - lengths], powers[lengths]


def word_table(vocabulary: Vocabulary, device: torch.device) -> WordTable:
    """The lookup tables with which the device finds all tokens that spell a word, from the word's rolling hash."""
    hashes, shifts = hash_words(vocabulary.words)  # hash(a + b) = hash(a) * shift(b) + hash(b)
    # For each token: whether it can continue a word (all letters, no space), and whether it can be continued.
    letters = [np.fromiter(map(str.isalpha, texts), np.int64) for texts in (vocabulary.texts, vocabulary.words)]
    padding = (0, logit_width(vocabulary.size) - vocabulary.size), (0, 0)
    by_token = np.pad(np.stack([hashes, shifts, *letters], 1), padding)
    order, counts = hashes.argsort(), np.unique(hashes, return_counts=True)[1]
    sorted_tokens, tokens_per_word = np.pad(order, (0, counts.max())), counts.repeat(counts)  # both in hash order
    tables = by_token, hashes[order], tokens_per_word, sorted_tokens, np.arange(counts.max())  # last: offsets in a word
    return WordTable(*(upload(table, device) for table in tables))
