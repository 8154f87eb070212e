"""The `PPMI` control (positive pointwise mutual information): a bonus for words that share sentences with a context."""

from collections.abc import Hashable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from tiltlm_engine.assets.corpus.context import Match, match_context
from tiltlm_engine.assets.corpus.index import Corpus
from tiltlm_engine.assets.registry import CorpusSource
from tiltlm_engine.base.errors import preview
from tiltlm_engine.base.fields import UNSET, Flag, Index, OneOrMore, Phrase, param
from tiltlm_engine.controls.base import BiasControl, Scope, register_control
from tiltlm_engine.text.detokenizer import REPLACEMENT_CHAR
from tiltlm_engine.text.vocabulary import Vocabulary

MAX_CONTEXTS, MAX_LENGTH = 256, 256
MIN_SENTENCES = 20  # with fewer, chance decides which words share them
CORPUS_DEFAULTS, PROMPT_DEFAULTS = {"min_count": 3, "include_context": False}, {"min_count": 1, "include_context": True}
Context = OneOrMore[Annotated[Phrase, Field(max_length=MAX_LENGTH)]]


@register_control("ppmi")
@dataclass(frozen=True)
class PPMI(BiasControl):
    """The bias is max(0, log(n_ct * N / (n_c * n_t))), counted over the corpus's N sentences."""

    corpus: Annotated[CorpusSource, param('A corpus, or `"prompt"` to count on the request\'s own text')]
    context: Annotated[Context, param("Words and phrases. A sentence needs one", min_length=1, max_length=MAX_CONTEXTS)]
    _: KW_ONLY
    variants: Annotated[Flag, param("Also match related forms that the corpus has")] = True
    min_count: Annotated[Index, param("b is 0 where n_ct is smaller", le=2**62)] = UNSET
    include_context: Annotated[Flag, param("The context's words, their variants and pieces get a bonus")] = UNSET
    once: bool = True
    _skips_reply_start = True
    _defaults_by_variant = {"corpus": CORPUS_DEFAULTS, "prompt": PROMPT_DEFAULTS}

    @classmethod
    def _defaults_variant(cls, values: Mapping[str, Any]) -> str:  # names the set of field defaults that applies
        return "prompt" if values.get("corpus") == "prompt" else "corpus"  # "prompt": it counts in the request's text

    @property
    def reads_prompt(self) -> bool:  # whether co-occurrences are counted in the request's own text
        return self.corpus == "prompt"

    def bias_key(self, scope: Scope) -> Hashable:  # controls with equal keys share one cached bias vector
        corpus = scope.assets.corpus_key(self.corpus, scope.prompt)
        return corpus, frozenset(self.context), self.variants, self.min_count, self.include_context

    def bias_row(self, scope: Scope) -> Tensor:
        corpus = scope.assets.corpus(self.corpus, scope.prompt)
        match = match_context(corpus, self.context, self.variants)
        return torch.from_numpy(ppmi_scores(self, corpus, match, scope.vocabulary)).float()

    def _warnings(self, scope: Scope, has_effect: bool) -> list[str]:
        corpus = scope.assets.corpus(self.corpus, scope.prompt)
        return ppmi_warnings(self, match_context(corpus, self.context, self.variants), has_effect)


def ppmi_warnings(control: PPMI, match: Match, has_effect: bool) -> list[str]:
    count, advice = len(match.sentences), "add context words, or give a larger corpus"
    found = f"the context occurs in {count:,} sentence{'s' * (count != 1)}"
    messages = [f"part of the context occurs nowhere in the corpus: {preview(match.missing)}"] if match.missing else []
    if not has_effect:
        messages.append(f"PPMI has no effect: {found}, and no word stands out there; lower min_count, {advice}")
    elif count < MIN_SENTENCES and not control.reads_prompt:
        messages.append(f"PPMI's evidence is thin: {found}; {advice}")
    return messages


def ppmi_scores(control: PPMI, corpus: Corpus, match: Match, vocabulary: Vocabulary) -> np.ndarray:
    """Returns [V]: each token's PPMI with the sentences in `match`."""
    cooccurrences = corpus.sentence_counts(match.sentences)[: vocabulary.size]
    tokens = np.flatnonzero(cooccurrences >= max(control.min_count, 1))
    if not control.reads_prompt:  # on a prompt, the bias helps to copy the prompt's sentences, with their punctuation
        tokens = tokens[np.array([_is_wordlike(vocabulary.texts[token]) for token in tokens.tolist()], bool)]
    lift = cooccurrences[tokens] / len(match.sentences) * corpus.sentences / corpus.token_sentences[tokens]
    scores = np.zeros(vocabulary.size)
    scores[tokens] = np.log(lift).clip(min=0)
    if not control.include_context:
        # A word of several tokens would get its bonus through its pieces.
        words = sorted({word for form in match.forms for word in form.split()})
        excluded = {token for ids in vocabulary.encode(words + [word.capitalize() for word in words]) for token in ids}
        excluded.update(token for word in words for token in vocabulary.tokens_of_word.get(word, ()))
        scores[[token for token in excluded if token < vocabulary.size]] = 0
    return scores


def _is_wordlike(text: str) -> bool:
    """Returns False for punctuation and markup, which have no topic. A lone space is some words' first token."""
    return text == " " or REPLACEMENT_CHAR in text or any(map(str.isalnum, text))  # U+FFFD: part of a UTF-8 character
