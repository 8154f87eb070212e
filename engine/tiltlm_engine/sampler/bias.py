"""Each slot's bias on the device: its rows of the table, the words that it has used, and how far it has faded."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, partial

import numpy as np
import torch
from torch import Tensor

from tiltlm_engine.base.shared_table import SharedTable
from tiltlm_engine.controls.bias_rows import BiasTable
from tiltlm_engine.controls.fading import Fading
from tiltlm_engine.requests.request import MAX_CONTROLS
from tiltlm_engine.requests.sample import Sample
from tiltlm_engine.requests.slots import Slots
from tiltlm_engine.text.vocabulary import Vocabulary, logit_width
from tiltlm_kernels import BiasRows
from tiltlm_kernels.backends import load_backend
from tiltlm_kernels.bias_state import Fades, Form, Words
from tiltlm_kernels.sampling.bias import mask_words
from tiltlm_kernels.transfer import upload

FADINGS = 4  # that the table has room for at first, where graphs read it
BASE = 0x5851F42D4C957F2D  # of the words' hash. It is odd, so that its powers never wrap round to 0


class Biases:
    def __init__(self, slots: Slots, vocabulary: Vocabulary, device: torch.device, backend: str) -> None:
        self._slots, self._vocabulary, self._device, width = slots, vocabulary, device, logit_width(vocabulary.size)
        self._form: Form = load_backend(backend, device, "bias_state")
        # A graph must launch the same work for any rows, and is captured anew if a table grows.
        self._in_graphs = backend == "triton"
        self.table = (
            BiasTable(width, device, slots.size + MAX_CONTROLS) if self._in_graphs else BiasTable(width, device)
        )
        self._fadings = SharedTable((FADINGS if self._in_graphs else 1, width, 2), device)
        zeros, by_term = partial(torch.zeros, device=device), (slots.size + 1, MAX_CONTROLS)
        self._places, self._fade_places = (zeros(by_term, dtype=dtype) - 1 for dtype in (torch.int32, torch.int64))
        self._strengths, self._scales = (zeros(by_term, dtype=torch.float32) for _ in range(2))
        self._once, self._fades = zeros(by_term, dtype=torch.bool), zeros((*by_term, 2), dtype=torch.float64)
        self._used = zeros(slots.size + 1, mask_words(width), dtype=torch.int32)
        self._spellings = zeros(slots.size + 1, 2, dtype=torch.int64)
        self._once_samples = 0
        places, scales, once = (x.new_empty(len(x), 0) for x in (self._places, self._scales, self._once))
        no_bias = BiasRows(zeros(1, width, dtype=torch.float32), places, scales, once, self._used)
        self._none = lru_cache(4)(lambda rows: no_bias.select(slice(rows)))

    @property
    def by_slot(self) -> list[Tensor]:
        return [*self._by_term, self._fades, self._used, self._spellings]

    @property
    def sizes(self) -> tuple[int, int]:
        """Of the tables. They change whenever a table moves."""
        return len(self.table.values), len(self._fadings.values)

    @property
    def _by_term(self) -> list[Tensor]:
        return [self._places, self._fade_places, self._strengths, self._once, self._scales]

    def join(self, joined: np.ndarray, at: Tensor) -> None:
        self._places.index_fill_(0, at, -1)
        self._fade_places.index_fill_(0, at, -1)
        if not len(biased := joined[self._slots.bias_terms[joined] > 0]):
            return
        terms = np.zeros((len(biased), MAX_CONTROLS, 7))
        terms[:, :, :2] = -1
        used, spelled = np.zeros((len(biased), self._used.shape[1]), np.int32), [""] * len(biased)
        for row, slot in enumerate(biased.tolist()):
            state = self._slots.samples[slot].prepared.bias
            if output := self._slots.output(slot):
                state = state.copy()
                for token in output:
                    state.add(token)
            for place, term in enumerate(state.terms):
                terms[row, place, :5] = self.table.hold_row(term.row), -1, term.scale, term.once, term.scale
                if fading := term.row.fading:
                    terms[row, place, 1] = self._fadings.hold(fading, partial(_write, fading))
                    fade = state.fades[place]
                    terms[row, place, 4:] = np.float32(term.scale) * np.float32(fade.factor), fade.gained, fade.turned
            if state.used_words:
                used[row], spelled[row] = state.used_words.mask, state.used_words.spelled
                self._once_samples += 1
        at, columns = upload(biased, self._device), upload(terms, self._device)
        for column, tensor in enumerate(self._by_term):
            tensor[at] = columns[:, :, column].to(tensor.dtype)
        self._fades[at], self._used[at] = columns[:, :, 5:], upload(used, self._device)
        self._spellings[at] = upload(np.stack([hashed(spelled)[0], list(map(str.isalpha, spelled))], 1), self._device)

    def release(self, sample: Sample) -> None:
        self._once_samples -= sample.prepared.bias.used_words is not None
        for term in sample.prepared.bias.terms:
            self.table.drop(term.row)
            if term.row.fading:
                self._fadings.drop(term.row.fading)

    def rows(self, at: Tensor, terms: int) -> BiasRows:
        if not terms:
            return self._none(len(at))
        places, scales, once = (x[:, :terms].index_select(0, at) for x in (self._places, self._scales, self._once))
        # Without `once` the masks are not read.
        used = self._used.index_select(0, at) if self._once_samples or self._in_graphs else self._used[: len(at)]
        return BiasRows(self.table.values, places, scales, once, used)

    def without_waiting_terms(self, bias: BiasRows, rows: np.ndarray) -> BiasRows:
        waiting = self._slots.waiting_terms[rows] * (self._slots.generated(rows) == 0)
        acting = waiting[:, None] >> np.arange(bias.scale.shape[1]) & 1 == 0
        return replace(bias, scale=bias.scale * upload(acting, self._device)) if waiting.any() else bias

    def advance(self, at: Tensor, tokens: Tensor, terms: int) -> None:
        if self._once_samples or self._in_graphs:
            self._form.use_words_(self._words, self._used, self._spellings, at, tokens)
        if self._fadings.holders or self._in_graphs:
            fades = Fades(self._fadings.values, self._fade_places, self._fades, self._strengths, self._scales)
            self._form.fade_(fades, at, tokens, terms)

    @cached_property
    def _words(self) -> Words:
        return word_table(self._vocabulary, self._device)


def _write(fading: Fading, entry: Tensor) -> None:
    entry[: len(fading.gains)] = upload(np.stack([fading.gains, fading.kinds], 1), entry.device)


def hashed(words: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Each word's 64-bit hash, and the factor by which it shifts the hash of any text that it is appended to."""
    lengths = np.fromiter(map(len, words), np.int64, len(words))
    codes, ends = np.frombuffer("".join(words).encode("utf-32-le"), "<u4").astype(np.int64) + 1, lengths.cumsum()
    powers = np.concatenate([[1], np.full(lengths.max(), BASE).cumprod()])
    sums = np.concatenate([[0], (codes * powers[ends.repeat(lengths) - 1 - np.arange(len(codes))]).cumsum()])
    return sums[ends] - sums[ends - lengths], powers[lengths]


def word_table(vocabulary: Vocabulary, device: torch.device) -> Words:
    """What the once rule needs on the device. `text/used_words.py` applies the rule on the host."""
    hashes, shifts = hashed(vocabulary.words)
    letters = [np.fromiter(map(str.isalpha, own), np.int64) for own in (vocabulary.texts, vocabulary.words)]
    padding = (0, logit_width(vocabulary.size) - vocabulary.size), (0, 0)
    by_token = np.pad(np.stack([hashes, shifts, *letters], 1), padding)
    order, counts = hashes.argsort(), np.unique(hashes, return_counts=True)[1]
    tables = by_token, hashes[order], counts.repeat(counts), np.pad(order, (0, counts.max())), np.arange(counts.max())
    return Words(*(upload(table, device) for table in tables))
