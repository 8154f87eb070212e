"""The words that the once rule needs on the device. `text/used_words.py` applies the rule on the host."""

from collections.abc import Sequence

import numpy as np
import torch

from tiltlm_engine.text.vocabulary import Vocabulary, logit_width
from tiltlm_kernels.bias_state import Words
from tiltlm_kernels.transfer import upload

BASE = 0x5851F42D4C957F2D  # odd, so that its powers never wrap round to 0


def hashed(words: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Each word's 64-bit hash, and the factor by which it shifts the hash of any text that it is appended to."""
    lengths = np.fromiter(map(len, words), np.int64, len(words))
    codes, ends = np.frombuffer("".join(words).encode("utf-32-le"), "<u4").astype(np.int64) + 1, lengths.cumsum()
    powers = np.concatenate([[1], np.full(lengths.max(), BASE).cumprod()])
    sums = np.concatenate([[0], (codes * powers[ends.repeat(lengths) - 1 - np.arange(len(codes))]).cumsum()])
    return sums[ends] - sums[ends - lengths], powers[lengths]


def word_table(vocabulary: Vocabulary, device: torch.device) -> Words:
    hashes, shifts = hashed(vocabulary.words)
    letters = [np.fromiter(map(str.isalpha, own), np.int64) for own in (vocabulary.texts, vocabulary.words)]
    padding = (0, logit_width(vocabulary.size) - vocabulary.size), (0, 0)
    by_token = np.pad(np.stack([hashes, shifts, *letters], 1), padding)
    order, counts = hashes.argsort(), np.unique(hashes, return_counts=True)[1]
    tables = by_token, hashes[order], counts.repeat(counts), np.pad(order, (0, counts.max())), np.arange(counts.max())
    return Words(*(upload(table, device) for table in tables))
