"""Logit-bias controls on the CPU: a cache of bias vectors, and each sequence's used words and decay of strength."""

import copy
import dataclasses
import functools
import math
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.controls.base import BiasControl, DecayRule, Scope, control_errors, warn_once
from tiltlm_engine.text.vocabulary import Vocabulary, logit_width
from tiltlm_kernels.bias_state import advance_decay, decay_factor
from tiltlm_kernels.transfer import upload

MAX_CACHED_ROWS = 256


@dataclass(frozen=True, eq=False)
class BiasRow:
    """A bias vector. It is sparse if it is mostly zeros, so that a long queue of distinct biases stays small."""

    tokens: Tensor | slice
    values: Tensor
    banned: Tensor  # token ids
    decay: DecayRule | None = None
    warnings: tuple[str, ...] = ()

    def write(self, dense: Tensor) -> None:
        """Copies this bias vector, which may be sparse, into `dense`, a zeroed vocabulary-wide row on the device."""
        tokens = self.tokens if isinstance(self.tokens, slice) else upload(self.tokens, dense.device)
        dense[tokens] = upload(self.values, dense.device)


@dataclass(frozen=True)
class BiasTerm:
    row: BiasRow
    scale: float
    once: bool
    skips_first_token: bool = False  # it skips the first token of a chat reply


@dataclass
class _Entry:
    lock: threading.RLock = dataclasses.field(default_factory=threading.RLock)
    row: BiasRow | None = None


class BiasCache:
    def __init__(self) -> None:
        self._entry_for_key = functools.lru_cache(MAX_CACHED_ROWS)(lambda key: _Entry())  # a vector and its own lock
        self._lock = threading.RLock()  # guards only the lookup, so that different vectors compute in parallel

    def terms(self, controls: Sequence[BiasControl], scope: Scope, is_reply: bool) -> list[BiasTerm]:
        """Returns each active control's bias vector and strength. `is_reply`: the output opens a chat reply."""
        terms = []
        for control in controls:
            with control_errors(type(control)):
                BiasControl.__post_init__(control)  # a subclass's override may not have called it
                row = self._get_row(control, scope if control.reads_prompt else Scope(scope.vocabulary, scope.assets))
            if control.strength < 0 and len(row.banned):
                raise RequestError("strength", "strength cannot be negative for a bias that bans tokens")
            if control.strength:
                skips_first = is_reply and control._skips_reply_start  # a boosted word would open the reply oddly
                terms.append(BiasTerm(row, control.strength, control.once, skips_first))  # once: no bonus for repeats
        bans = [term.row.banned for term in terms if len(term.row.banned)]
        if bans and len(torch.cat(bans).unique()) == scope.vocabulary.size:
            raise RequestError("bias", "the bias bans every token")
        return terms

    def _get_row(self, control: BiasControl, scope: Scope) -> BiasRow:
        key = type(control), control.bias_key(scope)
        with self._lock:
            entry = self._entry_for_key(key)
        with entry.lock:  # threads that need the same vector wait while one computes it
            if not entry.row:
                entry.row = _compute_row(control, scope)
            return entry.row


def _compute_row(control: BiasControl, scope: Scope) -> BiasRow:
    """Calls the control's `bias_row`, validates the result, and stores it sparsely if it is mostly zeros."""
    size = scope.vocabulary.size
    values = torch.as_tensor(control.bias_row(scope)).detach().to("cpu", torch.float32, copy=True)
    if values.shape != (size,):
        raise ValueError(f"bias_row must give {size} values, not shape {list(values.shape)}")
    if not (values < math.inf).all():
        raise ValueError("bias_row gave NaN or +inf")
    nonzero, banned = values.nonzero()[:, 0], (values == -math.inf).nonzero()[:, 0]
    tokens = nonzero if len(nonzero) < size // 4 else slice(size)
    has_effect = len(nonzero) > 0 and (len(nonzero) < size or bool(values.max() > values.min()))
    warnings = tuple(map(warn_once, control._warnings(scope, has_effect)))
    return BiasRow(tokens, values[tokens], banned, control._decay_rule(scope), warnings)


class UsedWords:
    def __init__(self, vocabulary: Vocabulary, token_ids: Iterable[int] = ()) -> None:
        """Keeps a bit for each token whose word is already in the text, so that a bias can skip repeated words."""
        self._vocabulary, self._used_bits = vocabulary, bytearray(logit_width(vocabulary.size) // 8)
        self.current_word = ""  # the word that the latest tokens spell together
        for token_id in token_ids:
            self.add(token_id)

    @property
    def mask(self) -> np.ndarray:  # int32 words, with a bit set for each token whose word is already in the text
        return np.frombuffer(self._used_bits, "<i4")

    def add(self, token_id: int) -> None:
        """Marks the token's word as used. "Crypt" + "ography" marks both pieces, and the token " cryptography" too."""
        vocabulary = self._vocabulary
        if token_id >= vocabulary.size:
            return
        word = vocabulary.words[token_id]
        continues = vocabulary.texts[token_id].isalpha() and self.current_word.isalpha()
        self.current_word = self.current_word + word if continues else word
        for spelling in {word, self.current_word}:
            tokens = vocabulary.tokens_of_word.get(spelling, ())
            if tokens and not self._used_bits[tokens[0] >> 3] >> (tokens[0] & 7) & 1:
                for other in tokens:
                    self._used_bits[other >> 3] |= 1 << (other & 7)


class BiasState:
    """One sequence's bias terms, its used words, and each term's decay. The sampler mirrors it on the device."""

    def __init__(self, terms: list[BiasTerm], vocabulary: Vocabulary, used: Iterable[int]) -> None:
        """`terms` are a sequence's biases. One with `once` gives no bonus to words in `used` or in the output."""
        self.terms, self.is_first_token = terms, True
        self.used_words = UsedWords(vocabulary, used) if any(term.once for term in terms) else None
        # A bias toward a sentiment decays as the output takes on that sentiment, and is reversed just after a "not".
        # Each such term's state is (the output's sentiment so far, tokens left under a negation).
        self.decays = {i: (np.float64(0), np.float64(0)) for i, term in enumerate(terms) if term.row.decay}

    def add(self, token_id: int) -> None:  # records a generated token
        self.is_first_token = False
        if self.used_words:
            self.used_words.add(token_id)
        for i, state in self.decays.items():
            rule = self.terms[i].row.decay
            if rule and token_id < len(rule.sentiments):  # vLLM or transformers may sample a padding id
                self.decays[i] = advance_decay(*state, rule.sentiments[token_id], rule.negation_roles[token_id])

    def factor(self, term: int) -> float:
        """Returns what now multiplies the strength of bias number `term`: its decay, or 1 if it does not decay."""
        return float(decay_factor(*self.decays[term])) if term in self.decays else 1.0

    def copy(self) -> "BiasState":
        other = copy.copy(self)
        other.decays, other.used_words = dict(self.decays), copy.copy(self.used_words)
        if other.used_words:
            other.used_words._used_bits = other.used_words._used_bits.copy()
        return other
