"""Counts a stream of text into a `Corpus`."""

import itertools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from tiltlm_engine.assets.corpus.index import Corpus, gather
from tiltlm_engine.assets.corpus.sentences import sentences_of, unwrapped
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.text.vocabulary import Vocabulary

BATCH_CHARACTERS = 1 << 20
REMEMBERED_CHARACTERS = 1 << 23  # of distinct pieces; past this, they are forgotten

# Punctuation counts as a word, so that a phrase never spans a comma; a hyphen counts as a space.
# Chinese and Japanese are written without spaces, so each of their characters stands alone.
_WORD = re.compile(r"[^\W\u3040-\u9fff]+|[^\s\-\u2010]")


def split_words(text: str) -> list[str]:
    return _WORD.findall(unicodedata.normalize("NFKC", text).casefold())


def count_texts(texts: Iterable[str], vocabulary: Vocabulary) -> Corpus:
    size = vocabulary.tokenizer_size
    token_counts, token_sentences = np.zeros(size, np.int64), np.zeros(size, np.int64)
    tokens, words = _Ragged(np.uint16 if size <= 1 << 16 else np.int32), _Ragged(np.int32)
    word_ids: defaultdict[str, int] = defaultdict(itertools.count().__next__)
    pieces = _Pieces(vocabulary, word_ids)

    for sentences in _sentence_batches(texts):
        if pieces.characters > REMEMBERED_CHARACTERS:
            pieces = _Pieces(vocabulary, word_ids)
        numbers, firsts = pieces.cut(sentences)

        flat, lengths = gather(*pieces.tokens.arrays(), numbers)
        token_counts += np.bincount(flat, minlength=size)
        pairs = np.sort(np.repeat(np.arange(len(sentences)), np.add.reduceat(lengths, firsts)) * size + flat)
        sentence, token = np.divmod(pairs[np.diff(pairs, prepend=-1) > 0], size)
        token_sentences += np.bincount(token, minlength=size)
        tokens.extend(token, np.bincount(sentence, minlength=len(sentences)))

        flat, lengths = gather(*pieces.words.arrays(), numbers)
        words.extend(flat, np.add.reduceat(lengths, firsts))

    if not token_counts.any():
        raise TiltError("the corpus holds no text")
    word_text = np.frombuffer("\n".join(word_ids).encode(), np.uint8)
    counts = (token_counts, token_sentences, *tokens.arrays(), *words.arrays(), word_text)
    return Corpus(vocabulary.name, vocabulary.fingerprint, *counts)


class _Ragged:
    """Lists of numbers laid end to end. A bytearray grows in place, so the values are never held twice."""

    def __init__(self, dtype: type) -> None:
        self._dtype, self._values, self._lengths = dtype, bytearray(), [np.zeros(1, np.int64)]

    def extend(self, values: np.ndarray, lengths: np.ndarray) -> None:
        self._values += values.astype(self._dtype).tobytes()
        self._lengths.append(lengths)

    def extend_lists(self, lists: Sequence[Sequence[int]]) -> None:
        self.extend(np.fromiter(itertools.chain.from_iterable(lists), np.int64), np.fromiter(map(len, lists), np.int64))

    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        """Values and offsets. Nothing can be added while the values are in use."""
        return np.frombuffer(self._values, self._dtype), np.concatenate(self._lengths).cumsum()


class _Pieces:
    """The stretches between spaces. Most recur, so each is tokenised and split into words only once."""

    def __init__(self, vocabulary: Vocabulary, word_ids: defaultdict[str, int]) -> None:
        self._vocabulary, self._word_ids = vocabulary, word_ids
        self._numbers: defaultdict[str, int] = defaultdict(itertools.count().__next__)
        self.tokens, self.words = _Ragged(np.int32), _Ragged(np.int32)
        self.characters = 0

    def cut(self, sentences: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """The numbers of the sentences' pieces, end to end, and where each sentence starts among them."""
        # Tokenizers differ over tabs and runs of spaces, so a sentence with those stays whole.
        may_cut = self._vocabulary.breaks_at_spaces
        cut = [text.split(" ") if may_cut and "  " not in text and text.isprintable() else [text] for text in sentences]
        known = len(self._numbers)
        numbers = np.fromiter(map(self._numbers.__getitem__, itertools.chain.from_iterable(cut)), np.int64)
        new = list(itertools.islice(self._numbers, known, None))
        self.characters += sum(map(len, new))
        self.tokens.extend_lists(self._vocabulary.encode(new))
        self.words.extend_lists([[self._word_ids[word] for word in split_words(piece)] for piece in new])
        lengths = np.fromiter(map(len, cut), np.int64)
        return numbers, lengths.cumsum() - lengths


def _sentence_batches(texts: Iterable[str]) -> Iterator[list[str]]:
    batch: list[str] = []
    characters = 0
    for line in (line for text in texts for line in unwrapped(text.splitlines())):
        batch += sentences_of(unicodedata.normalize("NFC", line).replace("\xa0", " "))
        characters += len(line)
        if batch and characters >= BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch
