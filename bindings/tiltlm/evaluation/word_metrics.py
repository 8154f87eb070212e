"""Word-level metrics: how rare a text's words are, and how many are on a topic."""

import math
import os
import statistics
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from tiltlm.bench.random_models import synthetic_tokenizer
from tiltlm_engine.assets.corpus.builder import split_words
from tiltlm_engine.assets.corpus.context import match_context
from tiltlm_engine.assets.corpus.index import Corpus
from tiltlm_engine.assets.corpus.loader import open_corpus
from tiltlm_engine.text.vocabulary import Vocabulary

NUM_STOP_WORDS = 100  # the commonest English words, which carry no content
MIN_ZIPF = 1.0  # the Zipf frequency of an unlisted word
MIN_PPMI, MIN_SENTENCES = 1.0, 3  # for a word to be on the topic


def rarities(texts: Sequence[str]) -> list[float]:
    """Returns the mean -log10 frequency of each text's content words."""
    import wordfreq

    stop_words = set(wordfreq.top_n_list("en", NUM_STOP_WORDS))
    content = ([x for x in wordfreq.tokenize(text, "en") if x.isalpha() and x not in stop_words] for text in texts)
    return [_mean([9 - wordfreq.zipf_frequency(word, "en", minimum=MIN_ZIPF) for word in words]) for words in content]


def topic_fractions(texts: Sequence[str], topic: Collection[str]) -> list[float]:
    return [_mean([word in topic for word in split_words(text) if word.isalnum()]) for text in texts]


def topic_words(corpus: str | os.PathLike[str] | Corpus | None, context: Sequence[str], bag: Sequence[str]) -> set[str]:
    """Returns a topic's words: those in `bag`, and those that share sentences with `context` unusually often."""
    words = {word for entry in bag for word in split_words(entry)}
    if corpus is None:
        return words
    # Only the index's words are read, and not its tokens, so a stand-in tokenizer will do.
    index = corpus if isinstance(corpus, Corpus) else open_corpus(Path(corpus), Vocabulary(synthetic_tokenizer(1000)))
    size, matched = len(index.word_ids), match_context(index, context, True).sentences
    sentence_of_word = np.arange(index.sentences).repeat(np.diff(index.word_offsets))
    sentence_ids, word_ids = np.divmod(np.unique(sentence_of_word * size + index.words), size)  # distinct pairs
    counts = np.bincount(word_ids, minlength=size)
    context_counts = np.bincount(word_ids[np.isin(sentence_ids, matched)], minlength=size)
    lifts = context_counts / len(matched) * index.sentences / counts  # P(word | context) / P(word)
    chosen = (context_counts >= MIN_SENTENCES) & (lifts > math.exp(MIN_PPMI))
    return words | {word for word, number in index.word_ids.items() if chosen[number]}


def _mean(values: Sequence[float]) -> float:
    return statistics.fmean(values) if values else math.nan
