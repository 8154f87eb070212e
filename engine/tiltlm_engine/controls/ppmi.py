"""Positive pointwise mutual information: a bonus for words that share sentences with a context."""

from collections.abc import Hashable, Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np
import torch
from torch import Tensor

from tiltlm_engine.assets.corpus.context import Match, match_context
from tiltlm_engine.assets.corpus.index import Corpus
from tiltlm_engine.assets.registry import CorpusSource, check_source
from tiltlm_engine.base import checks
from tiltlm_engine.base.errors import few
from tiltlm_engine.controls.base import BiasControl, Scope, register_control
from tiltlm_engine.text.stream import HALF_CHARACTER
from tiltlm_engine.text.vocabulary import Vocabulary

MAX_CONTEXTS, MAX_LENGTH = 256, 256
THIN = 20  # sentences; with fewer, chance decides which words share them


@register_control("ppmi")
@dataclass(frozen=True)
class PPMI(BiasControl):
    """The bias is max(0, log(n_ct * N / (n_c * n_t))), counted over the corpus's N sentences."""

    corpus: CorpusSource
    context: str | Sequence[str]
    _: KW_ONLY
    variants: bool = True
    min_count: int | None = None  # 3, or 1 on the prompt
    include_context: bool | None = None  # false, or true on the prompt
    once: bool = True
    _favours_words = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_source("corpus", self.corpus)
        checks.settle(self, context=checks.texts("context", self.context, MAX_CONTEXTS, MAX_LENGTH))
        if not self.context:
            checks.refuse("context", "at least one word or phrase", [])
        checks.flag("variants", self.variants)
        if self.min_count is not None:
            checks.settle(self, min_count=checks.integer("min_count", self.min_count, 0, 2**62))
        if self.include_context is not None:
            checks.flag("include_context", self.include_context)

    @property
    def reads_prompt(self) -> bool:
        return self.corpus == "prompt"

    def bias_key(self, scope: Scope) -> Hashable:
        corpus = scope.assets.corpus_key(self.corpus, scope.prompt)
        return corpus, frozenset(self.context), self.variants, self.min_count, self.include_context

    def bias_row(self, scope: Scope) -> Tensor:
        corpus = scope.assets.corpus(self.corpus, scope.prompt)
        match = match_context(corpus, self.context, self.variants)
        return torch.from_numpy(ppmi_scores(self, corpus, match, scope.vocabulary)).float()

    def _cautions(self, scope: Scope, moves: bool) -> list[str]:
        corpus = scope.assets.corpus(self.corpus, scope.prompt)
        return cautions(self, match_context(corpus, self.context, self.variants), moves)


def cautions(control: PPMI, match: Match, moves: bool) -> list[str]:
    count, advice = len(match.sentences), "add context words, or give a larger corpus"
    found = f"the context occurs in {count:,} sentence{'s' * (count != 1)}"
    said = [f"part of the context occurs nowhere in the corpus: {few(match.missing)}"] if match.missing else []
    if not moves:
        said.append(f"PPMI has no effect: {found}, and no word stands out there; lower min_count, {advice}")
    elif count < THIN and not control.reads_prompt:
        said.append(f"PPMI's evidence is thin: {found}; {advice}")
    return said


def ppmi_scores(control: PPMI, corpus: Corpus, match: Match, vocabulary: Vocabulary) -> np.ndarray:
    on_prompt = control.reads_prompt
    min_count = (1 if on_prompt else 3) if control.min_count is None else control.min_count
    include_context = on_prompt if control.include_context is None else control.include_context

    together = corpus.sentences_holding_tokens(match.sentences)[: vocabulary.size]
    tokens = np.flatnonzero(together >= max(min_count, 1))
    if not on_prompt:  # there the bias helps to copy the prompt's sentences, with their punctuation
        tokens = tokens[np.array([_is_wordlike(vocabulary.texts[token]) for token in tokens.tolist()], bool)]
    lift = together[tokens] / len(match.sentences) * corpus.sentences / corpus.token_sentences[tokens]
    scores = np.zeros(vocabulary.size)
    scores[tokens] = np.log(lift).clip(min=0)
    if not include_context:
        # A word of several tokens would get its bonus through its pieces.
        words = sorted({word for form in match.forms for word in form.split()})
        own = {token for ids in vocabulary.encode(words + [word.capitalize() for word in words]) for token in ids}
        own.update(token for word in words for token in vocabulary.tokens_of_word.get(word, ()))
        scores[[token for token in own if token < vocabulary.size]] = 0
    return scores


def _is_wordlike(text: str) -> bool:
    """Punctuation and markup belong to no topic. A lone space is the first piece of some words."""
    return text == " " or HALF_CHARACTER in text or any(map(str.isalnum, text))
