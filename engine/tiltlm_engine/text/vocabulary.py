"""`Vocabulary`: a tokenizer's encoding and decoding, with cached tables of each token's text and word."""

import hashlib
import itertools
import json
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

# Byte-level tokenizers write a printable byte as itself, and the others as the characters from 256 on.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_BYTE_OF = {chr(256 + _UNPRINTABLE.index(byte) if byte in _UNPRINTABLE else byte): byte for byte in range(256)}

ALIGNMENT = 64
CHUNK_CHARACTERS = 1 << 14  # of a long text that are tokenised at a time
CUT_TOKENS = 16  # the most tokens that a cut between two chunks may add
LONGEST_TOKEN = 256  # characters; an upper bound, by which a very long text is refused without tokenising it


def logit_width(vocab_size: int) -> int:
    """Returns the logits' padded width. The padding is -inf, and keeps rows aligned and kernel tiles whole."""
    return vocab_size + -vocab_size % ALIGNMENT


class Vocabulary:
    """The tokens that can be sampled: ids 0 to `size` - 1, which both the tokenizer and the model have."""

    def __init__(self, tokenizer: Any, model_vocab_size: int | None = None) -> None:
        """Wraps a tokenizer. Bias controls also run inside vLLM, so they use only what its tokenizers offer too."""
        self.tokenizer, self.name = tokenizer, getattr(tokenizer, "name_or_path", "")
        self._ids: dict[str, int] = tokenizer.get_vocab()
        self.tokenizer_size = max(self._ids.values()) + 1
        self.size = min(self.tokenizer_size, model_vocab_size or self.tokenizer_size)
        self.has_byte_fallback = "<0x80>" in self._ids
        # The Rust tokenizer decodes several times faster than its wrapper, and with no "clean-up" of spaces.
        self._decoder = getattr(tokenizer, "backend_tokenizer", tokenizer)

    def decode(self, ids: Sequence[int], special: bool = False) -> str:
        return self._decoder.decode(list(ids), skip_special_tokens=not special)

    def encode(self, texts: list[str]) -> list[list[int]]:
        """Tokenises each text as it would be in mid-sentence: after a space, and without special tokens."""
        spaced = [self._space_prefix + text for text in texts]
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        if backend and not (backend.padding or backend.truncation):
            return [encoding.ids for encoding in backend.encode_batch_fast(spaced, add_special_tokens=False)]
        return [self.tokenizer.encode(text, add_special_tokens=False) for text in spaced]

    def encode_prompt(self, text: str, special: bool = True) -> list[int]:
        """Tokenises a prompt. `special` adds the tokenizer's special tokens, but no second BOS if the text has one."""
        ids, bos = self.tokenizer.encode(text, add_special_tokens=special, verbose=False), self.tokenizer.bos_token_id
        return ids[1:] if special and ids[:2] == [bos, bos] and self.tokenizer.encode("")[:1] == [bos] else ids

    def exceeds_tokens(self, text: str, limit: int) -> bool:
        """Returns whether the text certainly has over `limit` tokens. It tokenises in chunks, and stops early."""
        if len(text) > limit * LONGEST_TOKEN:
            return True
        if len(text) <= max(limit, CHUNK_CHARACTERS):
            return False
        chunks = (text[i : i + CHUNK_CHARACTERS] for i in range(0, len(text), CHUNK_CHARACTERS))
        counts = (len(self.encode_prompt(chunk, special=False)) - CUT_TOKENS for chunk in chunks)
        return any(total > limit for total in itertools.accumulate(counts))

    def token_bytes(self, token: int) -> bytes:
        """Returns the bytes that the token adds to a text, even a partial character. A special token gives its name."""
        text, piece = self.texts[token], self.tokenizer.convert_ids_to_tokens([token])[0] or ""
        if "\ufffd" not in text:
            return (text or piece).encode()
        if byte := re.fullmatch("<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(byte[1])
        return bytes(_BYTE_OF[x] for x in piece) if set(piece) <= _BYTE_OF.keys() else text.encode()

    def tokens_with(self, parts: Sequence[str]) -> list[int]:
        """The tokens whose text holds any of `parts`."""
        return sorted({token for part in parts for token, text in enumerate(self.texts) if part in text})

    def with_bos(self, ids: list[int]) -> list[int]:
        """Prepends BOS unless it is there. A model with no BOS gets EOS, which it saw between documents."""
        tokenizer = self.tokenizer
        bos = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        return ids if bos is None or ids[:1] == [bos] else [bos, *ids]

    @cached_property
    def _space_prefix(self) -> str:
        """The space to put before a mid-sentence text, or "" if the tokenizer adds one itself and would double ours."""
        bare, spaced = (self.tokenizer.encode(text, add_special_tokens=False) for text in ("a", " a"))
        return "" if len(spaced) > len(bare) and self.decode(bare + bare) == "a a" else " "

    @cached_property
    def breaks_at_spaces(self) -> bool:
        """Whether tokenising a sentence word by word, split at single spaces, gives the same tokens as in one go."""
        pieces = ["It's", "(e.g.", "3.14)", "1234", "Café,", "no?", "-", "字", "x"]
        whole, *parts = self.encode([" ".join(pieces), *pieces])
        return whole == sum(parts, []) and not any(" " in text.lstrip() for text in self.texts)

    @cached_property
    def texts(self) -> list[str]:
        """Each token's text in the middle of a sentence, with its leading space. Special tokens have none."""
        anchor = self.tokenizer.encode("a", add_special_tokens=False)[-1:]  # decoders strip the first token's space
        start = len(self.decode(anchor))
        return [self.decode([*anchor, token])[start:] for token in range(self.size)]

    @cached_property
    def special_names(self) -> dict[int, str]:
        """The name of each special token, which decodes to no text, by id."""
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        added = backend.get_added_tokens_decoder() if backend else {}
        ids = sorted({token for token in added if added[token].special} | set(self.tokenizer.all_special_ids))
        return dict(zip(ids, self.tokenizer.convert_ids_to_tokens(ids), strict=True))

    @cached_property
    def added_tokens(self) -> dict[str, int]:
        """The id of each token that was added to the tokenizer's own, special or not, by its name."""
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        added = backend.get_added_tokens_decoder() if backend else {}
        return {token.content: x for x, token in added.items()} | {name: x for x, name in self.special_names.items()}

    @cached_property
    def words(self) -> list[str]:
        """Each token's word: its text without case or the leading space."""
        return [text.removeprefix(" ").casefold() for text in self.texts]

    @cached_property
    def tokens_of_word(self) -> dict[str, list[int]]:  # all ids that spell each word: "cat", " cat", " Cat"
        tokens: dict[str, list[int]] = {}
        for token, word in enumerate(self.words):
            tokens.setdefault(word, []).append(token)
        return tokens

    @cached_property
    def word_starts(self) -> list[int]:
        """The tokens that begin a word: a space, then a letter."""
        return [token for token, text in enumerate(self.texts) if text[:1] == " " and text[1:2].isalpha()]

    @cached_property
    def fingerprint(self) -> str:
        """A hash that is equal for tokenizers that give the same tokens the same ids, whatever their names."""
        special = set(self.tokenizer.all_special_ids)  # adding a padding token changes no count
        entries = sorted((token, text) for text, token in self._ids.items() if token not in special)
        return hashlib.sha256(json.dumps(entries).encode()).hexdigest()
