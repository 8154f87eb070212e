"""The tokenizer and the generation settings in a GGUF file's metadata.

transformers' own conversion depends on its version, and splits text wrongly for a pre-tokenizer that it does not know.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from tiltlm_engine.base.errors import TiltError

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED = 1, 2, 3, 4, 5  # types of tokens
SPECIAL_TOKENS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# A file names one end-of-text token, and seldom the others that end a turn.
END_OF_TURN = {"<|endoftext|>", "<|end_of_text|>", "<eos>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>"}
END_OF_TURN |= {"<end_of_turn>", "<turn|>", "<|tool_response>", "<|return|>", "<|call|>"}

_CONTRACTION, _LEAD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER, _SPACES = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_CASED_WORD = rf"{_LEAD}(?:{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*)"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = _CONTRACTION + "|" + _LEAD + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES
_QWEN2 = _LLAMA3.replace("{1,3}", "")
_QWEN35 = _CONTRACTION + "|" + _LEAD + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|" + _SPACES
_TEKKEN = _CASED_WORD + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _SPACES
_GPT4O = _CASED_WORD + _CONTRACTION + r"?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _SPACES
SPLIT_PATTERNS = {  # by tokenizer.ggml.pre: the patterns that cut a text into words, one after the other
    **dict.fromkeys(("gpt-2", "olmo", "mpt"), [_GPT2]),
    **dict.fromkeys(("smollm", "starcoder", "refact"), [r"\p{N}", _GPT2]),
    **dict.fromkeys(("llama3", "llama-v3", "llama-bpe", "dbrx", "smaug-bpe"), [_LLAMA3]),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), [_QWEN2]),
    "qwen35": [_QWEN35],
    **dict.fromkeys(("tekken", "pixtral"), [_TEKKEN]),
    "gpt-4o": [_GPT4O],
}
COMPOSES_ACCENTS = "olmo", "mpt", "qwen2", "deepseek-r1-qwen", "qwen35"  # they normalise a text to NFC
KEEPS_WHOLE_WORDS = "llama3", "llama-v3", "llama-bpe", "tekken", "pixtral", "gpt-4o"  # a word that is a token stays one
STARTS_WITH_BOS = "llama3", "llama-v3", "llama-bpe", "tekken", "pixtral"  # unless the file says otherwise


def read_tokenizer(metadata: Mapping[str, Any], name: str) -> Any:
    from transformers import PreTrainedTokenizerFast

    settings, tokens, types = _settings(metadata)
    if (kind := settings.get("model")) not in ("gpt2", "llama", "gemma4"):
        raise TiltError(f"its tokenizer is of the kind {kind!r}, and only gpt2, llama and gemma4 can be read")
    if not tokens:
        raise TiltError("it lacks the setting tokenizer.ggml.tokens")
    vocab = {token: i for i, token in reversed(list(enumerate(tokens)))}  # a repeated token keeps its first id
    special = {
        key: tokens[i]
        for key, x in SPECIAL_TOKENS.items()
        if (i := settings.get(f"{x}_token_id", -1)) in range(len(tokens))
    }
    if kind == "gpt2":
        backend = _byte_level(vocab, _stored_merges(settings), settings.get("pre"))
    else:
        merges = _stored_merges(settings) if kind == "gemma4" else _implied_merges(vocab, types, settings.get("scores"))
        backend = _sentencepiece(
            vocab, merges, special.get("unk_token"), settings.get("add_space_prefix", kind == "llama")
        )
    added = [(token, x) for token, x in zip(tokens, types, strict=True) if x in (UNKNOWN, CONTROL, USER_DEFINED)]
    backend.add_tokens([AddedToken(token, normalized=False, special=x != USER_DEFINED) for token, x in added])
    adds_bos = settings.get("add_bos_token", kind != "gpt2" or settings.get("pre") in STARTS_WITH_BOS)
    ends = {"bos_token": adds_bos, "eos_token": settings.get("add_eos_token")}
    bos, eos = ([key] if is_added and key in special else [] for key, is_added in ends.items())
    ids = [(key, vocab[special[key]]) for key in bos + eos]
    backend.post_processor = processors.TemplateProcessing([*bos, "$A", *eos], special_tokens=ids)
    template = metadata.get("tokenizer.chat_template")
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, name_or_path=name, **special)


def read_generation_config(metadata: Mapping[str, Any]) -> Any:
    from transformers import GenerationConfig

    settings, tokens, types = _settings(metadata)
    named = {token: i for i, token in enumerate(tokens) if token in END_OF_TURN and types[i] != NORMAL}
    if "<|return|>" in named:  # in gpt-oss, <|end|> only ends a message within the turn
        named.pop("<|end|>", None)
    ids = {*named.values(), *(settings[key] for x in ("eos", "eot", "eom") if (key := f"{x}_token_id") in settings)}
    return GenerationConfig(eos_token_id=sorted(ids) or None, suppress_tokens=settings.get("suppress_tokens"))


def _settings(metadata: Mapping[str, Any]) -> tuple[dict[str, Any], list[str], list[int]]:
    """Returns the tokenizer's keys, its tokens and their types. Tokens that only pad the embedding are left out."""
    prefix = "tokenizer.ggml."
    settings = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    tokens = settings.get("tokens", [])
    types, size = settings.get("token_type") or [NORMAL] * len(tokens), len(tokens)
    while size and tokens[size - 1] == f"[PAD{size - 1}]":
        size -= 1
    return settings, tokens[:size], types[:size]


def _stored_merges(settings: Mapping[str, Any]) -> list[tuple[str, str]]:
    if "merges" not in settings:
        raise TiltError("it lacks the setting tokenizer.ggml.merges")
    return [(merge[: (space := merge.index(" ", 1))], merge[space + 1 :]) for merge in settings["merges"]]


def _implied_merges(
    vocab: Mapping[str, int], types: Sequence[int], scores: list[float] | None
) -> list[tuple[str, str]]:
    """SentencePiece merges whichever pair makes the token with the best score. So every split of a token is a merge."""
    tokens = [token for token, i in vocab.items() if types[i] == NORMAL]
    tokens.sort(key=lambda token: (-scores[vocab[token]] if scores else 0, vocab[token]))
    splits = ((token[:cut], token[cut:]) for token in tokens for cut in range(1, len(token)))
    return [(left, right) for left, right in splits if left in vocab and right in vocab]


def _byte_level(vocab: dict[str, int], merges: list[tuple[str, str]], pre: str | None) -> Tokenizer:
    if pre not in SPLIT_PATTERNS:
        raise TiltError(f"its pre-tokenizer is {pre!r}, and tiltlm knows only {', '.join(SPLIT_PATTERNS)}")
    backend = Tokenizer(models.BPE(vocab, merges, ignore_merges=pre in KEEPS_WHOLE_WORDS))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in SPLIT_PATTERNS[pre]]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence([*splits, to_bytes]), decoders.ByteLevel()
    if pre in COMPOSES_ACCENTS:
        backend.normalizer = normalizers.NFC()
    return backend


def _sentencepiece(
    vocab: dict[str, int], merges: list[tuple[str, str]], unk: str | None, adds_space: bool
) -> Tokenizer:
    backend = Tokenizer(models.BPE(vocab, merges, unk_token=unk, fuse_unk=True, byte_fallback=True))
    prefix, strip = ([normalizers.Prepend("▁")], [decoders.Strip(" ", 1, 0)]) if adds_space else ([], [])
    backend.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), *strip])
    return backend
