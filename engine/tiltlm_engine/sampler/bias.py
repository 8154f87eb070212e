"""Each slot's bias on the device: its rows of the table, the words that it has used, and how far it has faded."""

from functools import cached_property, lru_cache, partial

import numpy as np
import torch
from torch import Tensor

from tiltlm_engine.controls.fading import Fading, advanced, factor
from tiltlm_engine.requests.request import MAX_CONTROLS
from tiltlm_engine.requests.sample import Sample
from tiltlm_engine.requests.slots import Slots
from tiltlm_engine.sampler.bias_table import BiasTable, SharedTable
from tiltlm_engine.sampler.groups import Group
from tiltlm_engine.sampler.word_table import WordTable, hashed
from tiltlm_engine.text.vocabulary import Vocabulary, logit_width
from tiltlm_kernels import BiasRows
from tiltlm_kernels.sampling.bias import mask_words
from tiltlm_kernels.transfer import upload


class Biases:
    def __init__(self, slots: Slots, vocabulary: Vocabulary, device: torch.device) -> None:
        self._slots, self._vocabulary, self._device, width = slots, vocabulary, device, logit_width(vocabulary.size)
        self.table, self._fadings = BiasTable(width, device), SharedTable((1, width, 2), device)
        zeros, by_term = partial(torch.zeros, device=device), (slots.size, MAX_CONTROLS)
        self._places, self._scales = zeros(by_term, dtype=torch.int32), zeros(by_term, dtype=torch.float32)
        self._once, self._fade_places = zeros(by_term, dtype=torch.bool), zeros(by_term, dtype=torch.int64)
        self._fades = zeros((*by_term, 2), dtype=torch.float64)  # gained, and turned
        self._used = zeros(slots.size, mask_words(width), dtype=torch.int32)
        self._spellings = zeros(slots.size, 2, dtype=torch.int64)
        self._once_samples = 0
        places, scales, once = (x.new_empty(slots.size, 0) for x in (self._places, self._scales, self._once))
        no_bias = BiasRows(zeros(1, width, dtype=torch.float32), places, scales, once, self._used)
        self._none = lru_cache(4)(lambda rows: no_bias.select(slice(rows)))

    @property
    def by_slot(self) -> list[Tensor]:
        return [self._places, self._scales, self._once, self._fade_places, self._fades, self._used, self._spellings]

    def join(self, joined: np.ndarray, at: Tensor) -> None:
        self._places.index_fill_(0, at, -1)
        self._fade_places.index_fill_(0, at, -1)
        if not len(biased := joined[self._slots.bias_terms[joined] > 0]):
            return
        terms = np.zeros((len(biased), MAX_CONTROLS, 6))
        terms[:, :, :2] = -1
        used, spelled = np.zeros((len(biased), self._used.shape[1]), np.int32), [""] * len(biased)
        for row, slot in enumerate(biased.tolist()):
            state = self._slots.samples[slot].prepared.bias
            if output := self._slots.output(slot):
                state = state.copy()
                for token in output:
                    state.add(token)
            for place, term in enumerate(state.terms):
                terms[row, place, :4] = self.table.hold_row(term.row), -1, term.scale, term.once
                if fading := term.row.fading:
                    terms[row, place, 1] = self._fadings.hold(fading, partial(_write, fading))
                    terms[row, place, 4:] = state.fades[place].gained, state.fades[place].turned
            if state.used_words:
                used[row], spelled[row] = state.used_words.mask, state.used_words.spelled
                self._once_samples += 1
        at, columns = upload(biased, self._device), upload(terms, self._device)
        for column, tensor in enumerate((self._places, self._fade_places, self._scales, self._once)):
            tensor[at] = columns[:, :, column].to(tensor.dtype)
        self._fades[at], self._used[at] = columns[:, :, 4:], upload(used, self._device)
        self._spellings[at] = upload(np.stack([hashed(spelled)[0], list(map(str.isalpha, spelled))], 1), self._device)

    def release(self, sample: Sample) -> None:
        self._once_samples -= sample.prepared.bias.used_words is not None
        for term in sample.prepared.bias.terms:
            self.table.drop(term.row)
            if term.row.fading:
                self._fadings.drop(term.row.fading)

    def rows(self, group: Group) -> BiasRows:
        at, terms = group.at, group.bias_terms
        if not terms:
            return self._none(len(at))
        places, scales, once = (x[:, :terms].index_select(0, at) for x in (self._places, self._scales, self._once))
        if self._fadings.holders:
            fades, fade_places = (x[:, :terms].index_select(0, at) for x in (self._fades, self._fade_places))
            scales *= factor(*fades.unbind(2)).where(fade_places >= 0, 1).float()
        # Without `once` the masks are not read.
        used = self._used.index_select(0, at) if self._once_samples else self._used[: len(at)]
        return BiasRows(self.table.values, places, scales, once, used)

    def advance(self, group: Group, tokens: Tensor) -> None:
        at, terms = group.at, group.bias_terms
        if self._once_samples:
            self._words.add_(self._used, self._spellings, at, tokens)
        if self._fadings.holders:
            fades, places = (x[:, :terms].index_select(0, at) for x in (self._fades, self._fade_places))
            by_token = self._fadings.values[places.clamp_(min=0), tokens[:, None]]
            self._fades[:, :terms].index_copy_(0, at, torch.stack(advanced(*fades.unbind(2), *by_token.unbind(2)), 2))

    @cached_property
    def _words(self) -> WordTable:
        return WordTable(self._vocabulary, self._device)


def _write(fading: Fading, entry: Tensor) -> None:
    entry[: len(fading.gains)] = upload(np.stack([fading.gains, fading.kinds], 1), entry.device)
