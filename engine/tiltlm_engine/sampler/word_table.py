"""The once rule on the device. `text/used_words.py` is its twin on the host, and says what it does."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tiltlm_engine.text.vocabulary import Vocabulary, logit_width
from tiltlm_kernels.sampling.bias import MASK_BITS
from tiltlm_kernels.transfer import upload

BASE = 0x5851F42D4C957F2D  # odd, so that its powers never wrap round to 0


def hashed(words: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Each word's 64-bit hash, and the factor by which it shifts the hash of any text that it is appended to."""
    lengths = np.fromiter(map(len, words), np.int64, len(words))
    codes, ends = np.frombuffer("".join(words).encode("utf-32-le"), "<u4").astype(np.int64) + 1, lengths.cumsum()
    powers = np.concatenate([[1], np.full(lengths.max(), BASE).cumprod()])
    sums = np.concatenate([[0], (codes * powers[ends.repeat(lengths) - 1 - np.arange(len(codes))]).cumsum()])
    return sums[ends] - sums[ends - lengths], powers[lengths]


class WordTable:
    """A row's spelling is the hash of the word that its latest tokens spell, and whether that is all letters."""

    def __init__(self, vocabulary: Vocabulary, device: torch.device) -> None:
        hashes, shifts = hashed(vocabulary.words)
        letters = [np.fromiter(map(str.isalpha, own), np.int64) for own in (vocabulary.texts, vocabulary.words)]
        padding = (0, logit_width(vocabulary.size) - vocabulary.size), (0, 0)
        self._by_token = upload(np.pad(np.stack([hashes, shifts, *letters], 1), padding), device)
        # The tokens of one word lie side by side, and a window of one width covers any word's.
        order, counts = hashes.argsort(), np.unique(hashes, return_counts=True)[1]
        most, self._counts = int(counts.max()), upload(counts.repeat(counts), device)
        self._hashes, self._window = upload(hashes[order], device), torch.arange(most, device=device)
        order = np.pad(order, (0, most))
        self._words = upload(order // MASK_BITS, device)
        self._bits = upload((1 << order % MASK_BITS).astype(np.int32), device)

    def add_(self, used: Tensor, spellings: Tensor, at: Tensor, tokens: Tensor) -> None:
        """Update the masks [slots, words] and spellings [slots, 2] of the slots `at`."""
        (own, shift, joins, letters), (spelled, open_word) = (
            self._by_token.index_select(0, tokens).T,
            spellings.index_select(0, at).T,
        )
        spelled = spelled * shift * (joins & open_word) + own
        spellings.index_copy_(0, at, torch.stack([spelled, letters], 1))
        wanted = torch.stack([own, spelled], 1)
        firsts = torch.searchsorted(self._hashes, wanted).clamp_(max=len(self._hashes) - 1)
        counts = self._counts.take(firsts) * (self._hashes.take(firsts) == wanted)
        starts, flat = at[:, None] * used.shape[1], used.view(-1)
        # A word's bits are set together and only once, so adding them is as good as an OR.
        counts *= flat.take(starts + self._words.take(firsts)) & self._bits.take(firsts) == 0
        counts[:, 1] *= spelled != own
        # Most words have two or three tokens, but only a CPU can look without a wait.
        window = self._window[: int(counts.max())] if used.is_cpu else self._window
        places = firsts[:, :, None] + window
        bits = self._bits.take(places) * (window < counts[:, :, None])
        flat.scatter_add_(0, (starts[:, :, None] + self._words.take(places)).flatten(), bits.flatten())
