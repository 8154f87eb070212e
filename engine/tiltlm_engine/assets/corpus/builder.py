"""Builds a `Corpus` from a stream of text: splits it into sentences, and counts their tokens and words."""

import itertools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from tiltlm_engine.assets.corpus.index import Corpus, gather_ragged
from tiltlm_engine.assets.corpus.sentences import split_sentences, unwrap_lines
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.text.vocabulary import Vocabulary

BATCH_CHARACTERS = 1 << 20
MAX_CACHED_CHARACTERS = 1 << 23  # of distinct pieces; past this, the piece cache is cleared

# Punctuation counts as a word, so that a phrase never spans a comma; a hyphen counts as a space.
# Chinese and Japanese are written without spaces, so each of their characters stands alone.
_WORD = re.compile(r"[^\W\u3040-\u9fff]+|[^\s\-\u2010]")


def split_words(text: str) -> list[str]:
    return _WORD.findall(unicodedata.normalize("NFKC", text).casefold())


def count_texts(texts: Iterable[str], vocabulary: Vocabulary) -> Corpus:
    vocab_size = vocabulary.tokenizer_size
    token_counts, token_sentences = np.zeros(vocab_size, np.int64), np.zeros(vocab_size, np.int64)
    tokens, words = _RaggedArray(np.uint16 if vocab_size <= 1 << 16 else np.int32), _RaggedArray(np.int32)
    word_ids: defaultdict[str, int] = defaultdict(itertools.count().__next__)
    pieces = _PieceCache(vocabulary, word_ids)

    for sentences in _sentence_batches(texts):
        if pieces.num_characters > MAX_CACHED_CHARACTERS:
            pieces = _PieceCache(vocabulary, word_ids)
        piece_ids, offsets = pieces.split(sentences)

        flat, lengths = gather_ragged(*pieces.tokens.arrays(), piece_ids)
        token_counts += np.bincount(flat, minlength=vocab_size)
        sentence_ids = np.repeat(np.arange(len(sentences)), np.add.reduceat(lengths, offsets))
        pairs = np.sort(sentence_ids * vocab_size + flat)  # each (sentence, token) as one integer
        sentence, token = np.divmod(pairs[np.diff(pairs, prepend=-1) > 0], vocab_size)
        token_sentences += np.bincount(token, minlength=vocab_size)  # how many sentences hold each token
        tokens.extend(token, np.bincount(sentence, minlength=len(sentences)))

        flat, lengths = gather_ragged(*pieces.words.arrays(), piece_ids)
        words.extend(flat, np.add.reduceat(lengths, offsets))

    if not token_counts.any():
        raise TiltError("the corpus holds no text")
    word_text = np.frombuffer("\n".join(word_ids).encode(), np.uint8)
    counts = (token_counts, token_sentences, *tokens.arrays(), *words.arrays(), word_text)
    return Corpus(vocabulary.name, vocabulary.fingerprint, *counts)


class _RaggedArray:
    def __init__(self, dtype: type) -> None:
        self._dtype, self._flat_values = dtype, bytearray()  # integer lists, end to end; it grows without a copy
        self._list_lengths = [np.zeros(1, np.int64)]  # the leading 0 makes their cumulative sum the lists' offsets

    def extend(self, values: np.ndarray, lengths: np.ndarray) -> None:  # appends lists to the ragged array
        self._flat_values += values.astype(self._dtype).tobytes()
        self._list_lengths.append(lengths)

    def extend_lists(self, lists: Sequence[Sequence[int]]) -> None:  # flattens them into the ragged array
        self.extend(np.fromiter(itertools.chain.from_iterable(lists), np.int64), np.fromiter(map(len, lists), np.int64))

    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the flat values and the lists' offsets. `extend` fails while the values are referenced."""
        return np.frombuffer(self._flat_values, self._dtype), np.concatenate(self._list_lengths).cumsum()


class _PieceCache:
    def __init__(self, vocabulary: Vocabulary, word_ids: defaultdict[str, int]) -> None:
        """Caches the tokens and words of each piece (text between spaces). Most recur, so each is tokenised once."""
        self._vocabulary, self._word_ids = vocabulary, word_ids
        self._piece_ids: defaultdict[str, int] = defaultdict(itertools.count().__next__)
        self.tokens, self.words = _RaggedArray(np.int32), _RaggedArray(np.int32)  # their ids, for each piece
        self.num_characters = 0

    def split(self, sentences: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """Splits at spaces and tokenises unseen pieces. Returns all piece ids, flat, and where each sentence starts."""
        # Tokenizers differ over tabs and runs of spaces, so a sentence with those stays whole.
        splits = self._vocabulary.breaks_at_spaces
        pieces = [s.split(" ") if splits and "  " not in s and s.isprintable() else [s] for s in sentences]
        num_cached = len(self._piece_ids)
        piece_ids = np.fromiter(map(self._piece_ids.__getitem__, itertools.chain.from_iterable(pieces)), np.int64)
        new = list(itertools.islice(self._piece_ids, num_cached, None))
        self.num_characters += sum(map(len, new))
        self.tokens.extend_lists(self._vocabulary.encode(new))
        self.words.extend_lists([[self._word_ids[word] for word in split_words(piece)] for piece in new])
        lengths = np.fromiter(map(len, pieces), np.int64)
        return piece_ids, lengths.cumsum() - lengths


def _sentence_batches(texts: Iterable[str]) -> Iterator[list[str]]:
    batch: list[str] = []
    characters = 0
    for line in (line for text in texts for line in unwrap_lines(text.splitlines())):
        batch += split_sentences(unicodedata.normalize("NFC", line).replace("\xa0", " "))
        characters += len(line)
        if batch and characters >= BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch
