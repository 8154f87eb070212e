"""`Corpus`, the token and word counts of a text corpus, and its index file. docs/corpora.md describes the format."""

import contextlib
import os
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tiltlm_engine.base.asset_file import DAMAGED, load_errors, read_asset_file, save_asset_file
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.text.vocabulary import Vocabulary

FORMAT = "tiltlm-corpus"
ARRAYS = ("token_counts", "token_sentences", "tokens", "token_offsets", "words", "word_offsets", "word_text")
CHUNK_SENTENCES = 1 << 14  # sentences gathered at a time


@dataclass(frozen=True, eq=False, repr=False)
class Corpus:
    """Token and word counts by sentence, for one tokenizer. It serves any PPMI context without the text."""

    tokenizer_name: str
    tokenizer_fingerprint: str
    token_counts: np.ndarray  # [V] occurrences
    token_sentences: np.ndarray  # [V] sentences that contain the token
    tokens: np.ndarray  # each sentence's distinct tokens, concatenated
    token_offsets: np.ndarray  # [sentences + 1]
    words: np.ndarray  # each sentence's words in order, concatenated
    word_offsets: np.ndarray  # [sentences + 1]
    word_text: np.ndarray  # UTF-8, a line for each word id

    def __repr__(self) -> str:
        return f"Corpus({self.sentences:,} sentences, for {self.tokenizer_name})"

    @property
    def sentences(self) -> int:
        return len(self.token_offsets) - 1

    @cached_property
    def word_ids(self) -> dict[str, int]:
        return {word: word_id for word_id, word in enumerate(self.word_text.tobytes().decode().split("\n"))}

    def sentence_counts(self, sentences: np.ndarray) -> np.ndarray:
        """Returns [V]: for each token, how many of these sentences contain it."""
        counts = np.zeros(len(self.token_counts), np.int64)
        for start in range(0, len(sentences), CHUNK_SENTENCES):
            tokens, _ = gather_ragged(self.tokens, self.token_offsets, sentences[start : start + CHUNK_SENTENCES])
            counts += np.bincount(tokens, minlength=len(counts))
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
        save_asset_file(path, FORMAT, {name: getattr(self, name) for name in ARRAYS}, **tokenizer)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Corpus":
        """Open an index that `save` or `tiltlm corpus build` wrote."""
        with load_errors(path, "corpus index") as file:
            arrays, metadata = read_asset_file(file, FORMAT, "numpy")
            corpus = cls(metadata["tokenizer_name"], metadata["tokenizer_fingerprint"], *(arrays[x] for x in ARRAYS))
            with contextlib.suppress(ValueError, TypeError):  # damaged arrays may fail inside numpy
                if "crc32" in metadata or _is_consistent(corpus):
                    return corpus
            raise TiltError(DAMAGED)


def gather_ragged(values: np.ndarray, offsets: np.ndarray, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the lists at `indices` of a ragged array, concatenated, and their lengths."""
    starts = offsets[indices]
    lengths = offsets[indices + 1] - starts
    return values[np.arange(lengths.sum()) + np.repeat(starts - (lengths.cumsum() - lengths), lengths)], lengths


def _is_consistent(corpus: Corpus) -> bool:
    """Returns whether the arrays agree with each other, which detects most damage to a file with no checksum."""
    for values, offsets in ((corpus.tokens, corpus.token_offsets), (corpus.words, corpus.word_offsets)):
        spans_values = (offsets[0], offsets[-1], len(offsets)) == (0, len(values), corpus.sentences + 1)
        if not spans_values or (np.diff(offsets) < 0).any():
            return False
    if corpus.words.min() < 0 or corpus.words.max() + 1 != len(corpus.word_ids):
        return False
    seen = np.zeros(len(corpus.word_ids), bool)
    seen[corpus.words] = True
    counts = corpus.sentence_counts(np.arange(corpus.sentences))
    return bool(seen.all() and np.array_equal(counts, corpus.token_sentences) and (corpus.token_counts >= counts).all())
