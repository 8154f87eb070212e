"""Finds near-duplicate texts by MinHash with banding (Broder 1997), in SQLite on disk so that memory stays flat."""

import hashlib
import re
import sqlite3
import unicodedata
import zlib

import numpy as np

SHINGLE_LEN = 5  # characters, since not every script puts spaces between words
MIN_SIMILARITY = 0.7  # of near-duplicates: the Jaccard index of their shingles
NUM_BANDS, BAND_LEN = 24, 5  # a pair at that similarity shares a band with probability 0.99
SCHEMA = """
PRAGMA journal_mode = OFF;
CREATE TABLE texts (id INTEGER PRIMARY KEY, text BLOB);
CREATE TABLE buckets (key INTEGER PRIMARY KEY, text_id INTEGER);
BEGIN;
"""
# Multiply-add-shift hashing of 32-bit values: one function for each row of the signature.
_MULTIPLIERS, _OFFSETS = np.random.default_rng(0).integers(2**64, size=(2, NUM_BANDS * BAND_LEN, 1), dtype=np.uint64)


class TextSet:
    """A bucket keeps only its first text, so a look-up compares with a few texts however alike the job's are."""

    def __init__(self) -> None:
        self._db = sqlite3.connect("", isolation_level=None)
        self._db.executescript(SCHEMA)

    def close(self) -> None:
        self._db.close()

    def add(self, text: str) -> bool:
        """Adds the text, unless the set has a near-duplicate of it. Returns whether it was added."""
        shingles = _shingles(words := _normalise(text))
        keys = _bucket_keys(words, shingles)
        marks = ", ".join("?" * len(keys))
        query = f"SELECT text FROM texts WHERE id IN (SELECT text_id FROM buckets WHERE key IN ({marks}))"
        for other in (_shingles(found.decode()) for (found,) in self._db.execute(query, keys)):
            if (common := len(shingles & other)) >= MIN_SIMILARITY * (len(shingles) + len(other) - common):
                return False
        text_id = self._db.execute("INSERT INTO texts (text) VALUES (?)", [words.encode()]).lastrowid
        self._db.executemany("INSERT OR IGNORE INTO buckets VALUES (?, ?)", [(key, text_id) for key in keys])
        return True


def _normalise(text: str) -> str:
    """Drops letter case, and makes one space of each run of punctuation and white space, unless that is all it has."""
    folded = unicodedata.normalize("NFKC", text).casefold()
    return re.sub(r"[\W_]+", " ", folded).strip() or ascii(folded.strip())


def _shingles(words: str) -> set[str]:
    return {words[start : start + SHINGLE_LEN] for start in range(max(len(words) - SHINGLE_LEN + 1, 1))}


def _bucket_keys(words: str, shingles: set[str]) -> list[int]:
    """A key for each band of the signature, and one for the whole text, so that an exact copy is always found."""
    hashes = np.fromiter((zlib.crc32(x.encode()) for x in shingles), np.uint64, len(shingles))
    bands = ((_MULTIPLIERS * hashes + _OFFSETS).min(1) >> np.uint64(32)).reshape(NUM_BANDS, BAND_LEN)
    parts = [words.encode(), *(band.tobytes() for band in bands)]
    return [int.from_bytes(hashlib.blake2b(part, digest_size=8).digest(), signed=True) for part in parts]
