"""A tokenizer's tokens seen as words."""

import hashlib
import itertools
import json
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

# Byte-level tokenizers write a visible byte as itself, and the others as the characters from 256 on.
_UNSEEN = [*range(33), *range(127, 161), 173]
_BYTE_OF = {chr(256 + _UNSEEN.index(byte) if byte in _UNSEEN else byte): byte for byte in range(256)}

ALIGNMENT = 64
PIECE, CUT_TOKENS = 1 << 14, 16  # characters; and the most tokens that cutting a text there may add
LONGEST_TOKEN = 256  # characters; a text longer than this many a position need not be tokenised to know it is too long


def logit_width(vocab: int) -> int:
    """The engine's logits are padded with -inf to this, so that rows are aligned and groups are whole."""
    return vocab + -vocab % ALIGNMENT


class Vocabulary:
    """The tokens that can be drawn: ids 0 to `size` - 1, which both the tokenizer and the model have."""

    def __init__(self, tokenizer: Any, logits: int | None = None) -> None:
        """For a host's sake, the bias controls use no more of `tokenizer` than vLLM's protocol offers."""
        self.tokenizer, self.name = tokenizer, getattr(tokenizer, "name_or_path", "")
        self._ids: dict[str, int] = tokenizer.get_vocab()
        self.tokenizer_size = max(self._ids.values()) + 1
        self.size = min(self.tokenizer_size, logits or self.tokenizer_size)
        self.has_byte_fallback = "<0x80>" in self._ids
        # The Rust tokenizer decodes several times faster than its wrapper, and with no "clean-up" of spaces.
        self._decoder = getattr(tokenizer, "backend_tokenizer", tokenizer)

    def decode(self, ids: Sequence[int], special: bool = False) -> str:
        return self._decoder.decode(list(ids), skip_special_tokens=not special)

    def encode(self, texts: list[str]) -> list[list[int]]:
        """Each text's ids as it would stand in running text: after a space, without special tokens."""
        spaced = [self._space + text for text in texts]
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        if backend and not (backend.padding or backend.truncation):
            return [encoding.ids for encoding in backend.encode_batch_fast(spaced, add_special_tokens=False)]
        return [self.tokenizer.encode(text, add_special_tokens=False) for text in spaced]

    def encode_prompt(self, text: str, special: bool = True) -> list[int]:
        """With the tokenizer's own special tokens, if asked; but not a second BOS before one that the text spells."""
        ids, bos = self.tokenizer.encode(text, add_special_tokens=special, verbose=False), self.tokenizer.bos_token_id
        return ids[1:] if special and ids[:2] == [bos, bos] and self.tokenizer.encode("")[:1] == [bos] else ids

    def has_more(self, text: str, tokens: int) -> bool:
        """Whether it surely has more than so many. It is tokenised piece by piece, and no further than need be."""
        if len(text) > tokens * LONGEST_TOKEN:
            return True
        pieces = (
            text[start : start + PIECE] for start in range(0, len(text) if len(text) > max(tokens, PIECE) else 0, PIECE)
        )
        counts = (len(self.encode_prompt(piece, special=False)) - CUT_TOKENS for piece in pieces)
        return any(total > tokens for total in itertools.accumulate(counts))

    def token_bytes(self, token: int) -> bytes:
        """What it adds to running text, even if that is part of a character. A special token gives its name."""
        text, piece = self.texts[token], self.tokenizer.convert_ids_to_tokens([token])[0] or ""
        if "\ufffd" not in text:
            return (text or piece).encode()
        if byte := re.fullmatch("<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(byte[1])
        return bytes(_BYTE_OF[x] for x in piece) if set(piece) <= _BYTE_OF.keys() else text.encode()

    def after_bos(self, ids: list[int]) -> list[int]:
        """With BOS in front, if it is not there. A model with no BOS saw its EOS between documents."""
        tokenizer = self.tokenizer
        bos = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        return ids if bos is None or ids[:1] == [bos] else [bos, *ids]

    @cached_property
    def _space(self) -> str:
        """Empty for a tokenizer that puts the space there itself and would double ours."""
        bare, spaced = (self.tokenizer.encode(text, add_special_tokens=False) for text in ("a", " a"))
        return "" if len(spaced) > len(bare) and self.decode(bare + bare) == "a a" else " "

    @cached_property
    def breaks_at_spaces(self) -> bool:
        """Whether a sentence's tokens are those of its stretches between single spaces, one after another."""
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
        """Of the tokens that leave no text."""
        added = getattr(self.tokenizer, "backend_tokenizer", None)
        marked = [token for token, own in added.get_added_tokens_decoder().items() if own.special] if added else []
        ids = sorted({*marked, *self.tokenizer.all_special_ids})
        return dict(zip(ids, self.tokenizer.convert_ids_to_tokens(ids), strict=True))

    @cached_property
    def words(self) -> list[str]:
        """Each token's word: its text without case or the leading space."""
        return [text.removeprefix(" ").casefold() for text in self.texts]

    @cached_property
    def tokens_of_word(self) -> dict[str, list[int]]:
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
        """Equal for tokenizers that give the same tokens the same ids, whatever their names."""
        special = set(self.tokenizer.all_special_ids)  # adding a padding token changes no count
        entries = sorted((token, text) for text, token in self._ids.items() if token not in special)
        return hashlib.sha256(json.dumps(entries).encode()).hexdigest()
