"""How rare a text's words are, and how many are on a topic."""

import math
import os
import statistics
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from tiltlm.bench.random_models import made_up_tokenizer
from tiltlm_engine.assets.corpus.context import match_context
from tiltlm_engine.assets.corpus.counting import split_words
from tiltlm_engine.assets.corpus.index import Corpus
from tiltlm_engine.assets.corpus.opening import open_corpus
from tiltlm_engine.text.vocabulary import Vocabulary

COMMONEST, LEAST_ZIPF = 100, 1.0  # English words that carry no content; and that of a word that is not listed
LEAST_PPMI, LEAST_SENTENCES = 1.0, 3  # of a topical word


def rarities(texts: Sequence[str]) -> list[float]:
    """The mean -log10 frequency of each text's content words."""
    import wordfreq

    common = set(wordfreq.top_n_list("en", COMMONEST))
    content = ([x for x in wordfreq.tokenize(text, "en") if x.isalpha() and x not in common] for text in texts)
    return [_mean([9 - wordfreq.zipf_frequency(word, "en", minimum=LEAST_ZIPF) for word in own]) for own in content]


def topic_shares(texts: Sequence[str], topic: Collection[str]) -> list[float]:
    return [_mean([word in topic for word in split_words(text) if word.isalnum()]) for text in texts]


def topic_words(corpus: str | os.PathLike[str] | Corpus | None, context: Sequence[str], bag: Sequence[str]) -> set[str]:
    """The bag's, and those whose PPMI with the context is above 1. It counts words, so any index will do."""
    words = {word for entry in bag for word in split_words(entry)}
    if corpus is None:
        return words
    index = corpus if isinstance(corpus, Corpus) else open_corpus(Path(corpus), Vocabulary(made_up_tokenizer(1000)))
    size, matched = len(index.word_ids), match_context(index, context, True).sentences
    owners = np.arange(index.sentences).repeat(np.diff(index.word_offsets))
    sentences, held = np.divmod(np.unique(owners * size + index.words), size)
    everywhere, together = (np.bincount(own, minlength=size) for own in (held, held[np.isin(sentences, matched)]))
    lifts = together / len(matched) * index.sentences / everywhere
    chosen = (together >= LEAST_SENTENCES) & (lifts > math.exp(LEAST_PPMI))
    return words | {word for word, number in index.word_ids.items() if chosen[number]}


def _mean(values: Sequence[float]) -> float:
    return statistics.fmean(values) if values else math.nan
