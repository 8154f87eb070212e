"""Counting a corpus from Python."""

import os
from collections.abc import Iterable
from typing import Any

from tiltlm_engine.assets.corpus.counting import count_texts
from tiltlm_engine.assets.corpus.index import Corpus
from tiltlm_engine.assets.corpus.opening import count_files
from tiltlm_engine.base.fields import Text, check
from tiltlm_engine.models.loading import load_tokenizer
from tiltlm_engine.text.vocabulary import Vocabulary

__all__ = ["Corpus", "build_corpus", "corpus_from_texts"]


def build_corpus(
    paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]], tokenizer: Any, *, field: str = "text"
) -> Corpus:
    """Count files and folders. `tokenizer` is one, or a model's name; `field` is the text's key or column."""
    return count_files([paths] if isinstance(paths, str | os.PathLike) else paths, _vocabulary(tokenizer), field)


def corpus_from_texts(texts: str | Iterable[str], tokenizer: Any) -> Corpus:
    """Count strings. `tokenizer` is one, or a model's name."""
    texts = [texts] if isinstance(texts, str) else texts
    return count_texts((check("texts", text, Text) for text in texts), _vocabulary(tokenizer))


def _vocabulary(tokenizer: Any) -> Vocabulary:
    return Vocabulary(load_tokenizer(tokenizer) if isinstance(tokenizer, str | os.PathLike) else tokenizer)
