"""A counted corpus, and its file. docs/corpora.md describes the format."""

import contextlib
import os
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.base.stored import DAMAGED, loading, read_stored, save_stored
from tiltlm_engine.text.vocabulary import Vocabulary

FORMAT = "tiltlm-corpus"
ARRAYS = ("token_counts", "token_sentences", "tokens", "token_offsets", "words", "word_offsets", "word_text")
BLOCK = 1 << 14  # sentences gathered at a time


@dataclass(frozen=True, eq=False, repr=False)
class Corpus:
    """Counts over sentences, for one tokenizer. It answers any context without the text."""

    tokenizer_name: str
    tokenizer_fingerprint: str
    token_counts: np.ndarray  # [V] occurrences
    token_sentences: np.ndarray  # [V] sentences that hold the token
    tokens: np.ndarray  # each sentence's distinct tokens, end to end
    token_offsets: np.ndarray  # [sentences + 1]
    words: np.ndarray  # each sentence's words in order, end to end
    word_offsets: np.ndarray  # [sentences + 1]
    word_text: np.ndarray  # UTF-8, a line for each word id

    def __repr__(self) -> str:
        return f"Corpus({self.sentences:,} sentences, for {self.tokenizer_name})"

    @property
    def sentences(self) -> int:
        return len(self.token_offsets) - 1

    @cached_property
    def word_ids(self) -> dict[str, int]:
        return {word: number for number, word in enumerate(self.word_text.tobytes().decode().split("\n"))}

    def sentences_holding_tokens(self, sentences: np.ndarray) -> np.ndarray:
        """[V]: how many of these sentences hold each token."""
        counts = np.zeros(len(self.token_counts), np.int64)
        for first in range(0, len(sentences), BLOCK):
            held, _ = gather(self.tokens, self.token_offsets, sentences[first : first + BLOCK])
            counts += np.bincount(held, minlength=len(counts))
        return counts

    def check_tokenizer(self, vocabulary: Vocabulary) -> None:
        if self.tokenizer_fingerprint != vocabulary.fingerprint:
            raise TiltError(
                f"the corpus was counted with the tokenizer of {self.tokenizer_name or 'another model'}, which is not "
                f"that of {vocabulary.name or 'this model'}; build it again with this --model"
            )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the index atomically."""
        tokenizer = {"tokenizer_name": self.tokenizer_name, "tokenizer_fingerprint": self.tokenizer_fingerprint}
        save_stored(path, FORMAT, {name: getattr(self, name) for name in ARRAYS}, **tokenizer)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Corpus":
        """Open an index that `save` or `tiltlm corpus build` wrote."""
        with loading(path, "corpus index") as file:
            arrays, metadata = read_stored(file, FORMAT, "numpy")
            corpus = cls(metadata["tokenizer_name"], metadata["tokenizer_fingerprint"], *(arrays[x] for x in ARRAYS))
            with contextlib.suppress(ValueError, TypeError):  # damaged arrays may fail inside numpy
                if "crc32" in metadata or _agrees(corpus):
                    return corpus
            raise TiltError(DAMAGED)


def gather(values: np.ndarray, offsets: np.ndarray, lists: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of lists that start at `offsets` in `values`: the chosen ones end to end, and their lengths."""
    starts = offsets[lists]
    lengths = offsets[lists + 1] - starts
    return values[np.arange(lengths.sum()) + np.repeat(starts - (lengths.cumsum() - lengths), lengths)], lengths


def _agrees(corpus: Corpus) -> bool:
    """Whether its arrays fit each other. That finds most damage to a file with no checksum."""
    for values, offsets in ((corpus.tokens, corpus.token_offsets), (corpus.words, corpus.word_offsets)):
        spans_values = (offsets[0], offsets[-1], len(offsets)) == (0, len(values), corpus.sentences + 1)
        if not spans_values or (np.diff(offsets) < 0).any():
            return False
    if corpus.words.min() < 0 or corpus.words.max() + 1 != len(corpus.word_ids):
        return False
    seen, holding = np.zeros(len(corpus.word_ids), bool), corpus.token_sentences
    seen[corpus.words] = True
    counted = corpus.sentences_holding_tokens(np.arange(corpus.sentences))
    return bool(seen.all() and np.array_equal(counted, holding) and (corpus.token_counts >= holding).all())
