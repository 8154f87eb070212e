"""Counts a stream of text into a `Corpus`."""

import itertools
import logging
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from tiltlm_engine.corpus.index import Corpus
from tiltlm_engine.corpus.reading import corpus_files, read_texts
from tiltlm_engine.errors import TiltError
from tiltlm_engine.vocabulary import Vocabulary

BATCH_CHARACTERS = 1 << 20

# Punctuation counts as a word, so that a phrase never spans a comma; a hyphen counts as a space.
# Chinese and Japanese are written without spaces, so each of their characters stands alone.
_WORD = re.compile(r"[a-z0-9]+(?![^\W\u3040-\u9fff])|[^\W\u3040-\u9fff]+|[^\s\-\u2010]")


def split_words(text: str) -> list[str]:
    return _WORD.findall(unicodedata.normalize("NFKC", text).casefold())


def count_files(
    paths: Iterable[str | os.PathLike[str]],
    vocabulary: Vocabulary,
    field: str = "text",
    advance: Callable[[int], object] = lambda read: None,
) -> Corpus:
    files, skipped = corpus_files(map(Path, paths))
    if skipped:
        logging.getLogger("tiltlm").warning("left out %d files of unknown format, such as %s", len(skipped), skipped[0])
    return count_texts((text for file in files for text in read_texts(file, field, advance)), vocabulary)


def count_texts(texts: Iterable[str], vocabulary: Vocabulary) -> Corpus:
    size = vocabulary.tokenizer_size
    token_counts, token_sentences = np.zeros(size, np.int64), np.zeros(size, np.int64)
    tokens, words = _Ragged(np.uint16 if size <= 1 << 16 else np.int32), _Ragged(np.int32)
    word_ids: defaultdict[str, int] = defaultdict(itertools.count().__next__)

    for sentences, encoded in _tokenised(_sentence_batches(texts), vocabulary):
        flat = np.fromiter(itertools.chain.from_iterable(encoded), np.int64)
        token_counts += np.bincount(flat, minlength=size)
        pairs = np.sort(np.repeat(np.arange(len(encoded)), list(map(len, encoded))) * size + flat)
        sentence, token = np.divmod(pairs[np.diff(pairs, prepend=-1) > 0], size)
        token_sentences += np.bincount(token, minlength=size)
        tokens.extend(token, np.bincount(sentence, minlength=len(encoded)))

        split = list(map(split_words, sentences))
        numbers = np.fromiter(map(word_ids.__getitem__, itertools.chain.from_iterable(split)), np.int32)
        words.extend(numbers, np.fromiter(map(len, split), np.int64))

    if not token_counts.any():
        raise TiltError("the corpus holds no text")
    word_text = np.frombuffer("\n".join(word_ids).encode(), np.uint8)
    counts = (token_counts, token_sentences, *tokens.arrays(), *words.arrays(), word_text)
    return Corpus(vocabulary.tokenizer.name_or_path, vocabulary.fingerprint, *counts)


class _Ragged:
    """Lists of numbers, end to end. A bytearray grows in place, so the index is never held twice."""

    def __init__(self, dtype: type) -> None:
        self._dtype, self._values, self._lengths = dtype, bytearray(), [np.zeros(1, np.int64)]

    def extend(self, values: np.ndarray, lengths: np.ndarray) -> None:
        self._values += values.astype(self._dtype).tobytes()
        self._lengths.append(lengths)

    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        return np.frombuffer(self._values, self._dtype), np.concatenate(self._lengths).cumsum()


def _sentence_batches(texts: Iterable[str]) -> Iterator[list[str]]:
    import sentencex

    batch: list[str] = []
    characters = 0
    for line in (line for text in texts for line in text.splitlines()):
        batch += filter(None, map(str.strip, sentencex.segment("en", line.replace("\xa0", " "))))
        characters += len(line)
        if characters >= BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    yield batch


def _tokenised(batches: Iterator[list[str]], vocabulary: Vocabulary) -> Iterator[tuple[list[str], list[list[int]]]]:
    """Each batch with its ids. The tokenizer frees the GIL, so it works on the next batch while this one is counted."""
    with ThreadPoolExecutor(1) as pool:
        started = ((batch, pool.submit(vocabulary.encode, batch)) for batch in batches)
        for current, _ in itertools.pairwise(itertools.chain(started, [None])):
            if current:
                yield current[0], current[1].result()
