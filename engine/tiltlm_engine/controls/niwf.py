"""The `NIWF` control (normalised inverse word frequency): a logit bonus for rare words."""

import functools
import itertools
import math
from collections.abc import Hashable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, Literal

import numpy as np
import torch
from torch import Tensor

from tiltlm_engine.assets.registry import CorpusSource
from tiltlm_engine.base.fields import UNSET, Number, param, refuse
from tiltlm_engine.controls.base import BiasControl, Scope, register_control
from tiltlm_engine.text.vocabulary import Vocabulary

DEFAULT_K = {"log": 15_000.0, "additive": 100.0}
NUM_COMMON_WORDS = 60_000  # that are tokenised to find which tokens are mostly word pieces


@register_control("niwf")
@dataclass(frozen=True)
class NIWF(BiasControl):
    """With w = clip(largest count / (k * count), w0, w1), the bias is log(w / w0), or w in the additive form."""

    corpus: Annotated[CorpusSource | None, param('A corpus or `"prompt"`, in place of English frequencies')] = None
    _: KW_ONLY
    form: Annotated[Literal["log", "additive"], param("b = log(w / w0), from 0 to 5; or b = w")] = "log"
    k: Annotated[Number | None, param("Words k times rarer than the commonest get the whole bonus", gt=0)] = None
    w0: Annotated[Number, param("The least weight", ge=0)] = math.exp(-5)
    w1: Annotated[Number, param("The greatest weight")] = 1.0
    strength: float = UNSET
    once: bool = True
    _skips_reply_start = True
    _defaults_by_variant = {"log": {"strength": 0.5}, "additive": {"strength": 1.0}}

    @classmethod
    def _defaults_variant(cls, values: Mapping[str, Any]) -> str:  # names the set of field defaults that applies
        return "additive" if values.get("form") == "additive" else "log"  # the two formulas for the bonus

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.form == "log" and not self.w0:  # a word's weight w is clipped to [w0, w1]; "log" adds log(w / w0)
            refuse("w0", "greater than 0 in the log form", self.w0)
        if self.w1 < self.w0:
            refuse("w1", f"at least w0, {self.w0:g}", self.w1)

    @property
    def reads_prompt(self) -> bool:  # whether word frequencies are counted in the request's own text
        return self.corpus == "prompt"

    def bias_key(self, scope: Scope) -> Hashable:  # controls with equal keys share one cached bias vector
        corpus = None if self.corpus is None else scope.assets.corpus_key(self.corpus, scope.prompt)
        return corpus, self.form, self.k, self.w0, self.w1

    def _warnings(self, scope: Scope, has_effect: bool) -> list[str]:
        return [] if has_effect else ["NIWF has no effect: no word counts as rare; lower k, or give a larger corpus"]

    def bias_row(self, scope: Scope) -> Tensor:
        # A token's weight is clip(largest count / (k * its count), w0, w1), so rarer tokens get more.
        vocabulary, k = scope.vocabulary, self.k or DEFAULT_K[self.form]
        if self.corpus is None:
            counts, largest = _english_frequencies(vocabulary)
            eligible = counts > 0
        else:
            counts = scope.assets.corpus(self.corpus, scope.prompt).token_counts
            largest = counts.max()
            eligible = np.full(vocabulary.size, self.form == "additive")
            if self.form == "log":
                k = self.k or min(k, largest / counts[counts > 0].min())
            counts = np.pad(counts, (0, max(0, vocabulary.size - len(counts))))[: vocabulary.size]
            # The log form rewards only word starts that the corpus has, or stray bytes would count as the rarest words.
            eligible[vocabulary.word_starts] |= counts[vocabulary.word_starts] > 0
        with np.errstate(divide="ignore"):
            weights = np.where(eligible, np.clip(largest / (k * counts), self.w0, self.w1), self.w0)
        return torch.from_numpy(np.log(weights / self.w0) if self.form == "log" else weights).float()


@functools.lru_cache(4)  # it takes over a second, and depends on none of the control's settings
def _english_frequencies(vocabulary: Vocabulary) -> tuple[np.ndarray, float]:
    """Returns each token's frequency as a whole English word (0 if it is not one), and the highest frequency."""
    import wordfreq

    frequencies = wordfreq.get_frequency_dict("en")  # commonest first
    as_word = np.zeros(vocabulary.tokenizer_size)
    for token in vocabulary.word_starts:
        as_word[token] = frequencies.get(vocabulary.words[token], 0)

    # The list's long tail holds typos and abbreviations such as "unf" and "th", which would rank as rare words.
    # Such a token is a piece: it opens longer words more often than it stands alone.
    words = [word for word in itertools.islice(frequencies, NUM_COMMON_WORDS) if word.isalpha()]
    as_piece = np.zeros_like(as_word)
    for spellings in (words, [word.capitalize() for word in words]):
        for word, tokens in zip(words, vocabulary.encode(spellings), strict=True):
            if len(tokens) > 1:
                as_piece[tokens[0]] += frequencies[word]
    return np.where(as_word >= as_piece, as_word, 0)[: vocabulary.size], next(iter(frequencies.values()))
