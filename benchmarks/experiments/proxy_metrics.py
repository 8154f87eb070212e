"""Automatic measures that stand in for people's ratings of specificity. They are not those ratings."""

import math
import statistics
from collections import Counter

import torch
import wordfreq
from transformers import AutoModel, AutoTokenizer

from noun_phrases import words

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"


def rarity(text):
    """The words' mean -log10 frequency in English, at most 8. The embedded NIWF steers by the same list."""
    return statistics.fmean(-math.log10(wordfreq.word_frequency(word, "en", minimum=1e-8)) for word in words(text))


def rarity_in(text):
    """A measure like `rarity`, by counts in this text alone."""
    counts = Counter(words(text))
    total = counts.total()
    return lambda phrase: statistics.fmean(math.log10(total / (counts[word] + 1)) for word in words(phrase))


class Similarity:
    def __init__(self, name=EMBEDDER):
        self._tokenizer, self._model = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name)

    def __call__(self, texts, topics):
        """Cosines of mean-pooled embeddings."""
        return torch.cosine_similarity(self._embedded(texts), self._embedded(topics)).tolist()

    @torch.inference_mode()
    def _embedded(self, texts):
        inputs = self._tokenizer(list(texts), padding=True, truncation=True, return_tensors="pt")
        return (self._model(**inputs).last_hidden_state * inputs["attention_mask"][..., None]).sum(1)
