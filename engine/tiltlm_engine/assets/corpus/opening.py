"""Opens an index, or counts text and caches the counts by content."""

import hashlib
import logging
import os
from pathlib import Path

from tiltlm_engine.assets.corpus.counting import count_files
from tiltlm_engine.assets.corpus.index import FORMAT, Corpus
from tiltlm_engine.assets.corpus.reading import corpus_files
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.base.files import format_suffix, is_safetensors
from tiltlm_engine.base.stored import VERSIONS
from tiltlm_engine.text.vocabulary import Vocabulary

COUNTING = 3  # raised whenever the same text would give other counts


def is_index(path: Path) -> bool:
    """Or was one, before it was damaged."""
    return is_safetensors(path) or (path.suffix.lower() == ".safetensors" and path.is_file())


def open_corpus(path: Path, vocabulary: Vocabulary) -> Corpus:
    if is_index(path):
        return Corpus.load(path)
    digest = hashlib.sha256(f"{VERSIONS[FORMAT]} {COUNTING} {vocabulary.fingerprint}".encode())
    for file in corpus_files([path])[0]:
        if not file.is_file():  # a pipe can be read only once
            return count_files([path], vocabulary)
        with file.open("rb") as content:
            digest.update(format_suffix(file).encode() + hashlib.file_digest(content, "sha256").digest())
    cached = _cache_folder() / f"{digest.hexdigest()}.safetensors"
    log = logging.getLogger("tiltlm")
    if cached.exists():
        try:
            return Corpus.load(cached)
        except TiltError as error:
            log.warning("%s", error)
    log.info("counting %s; later runs reuse the counts", path)
    corpus = count_files([path], vocabulary)
    try:
        cached.parent.mkdir(parents=True, exist_ok=True)
        corpus.save(cached)
    except (OSError, TiltError) as error:
        log.warning("the counts of %s were not cached: %s", path, error)
    return corpus


def _cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tiltlm"
    return Path(os.environ.get("TILTLM_CACHE") or default) / "corpora"
