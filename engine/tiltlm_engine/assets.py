"""Finds the corpus that a control names: a loaded one, a registered name, an index, or text to count."""

import hashlib
import logging
import os
import weakref
from collections.abc import Hashable
from functools import lru_cache, partial
from pathlib import Path

from tiltlm_engine import checks
from tiltlm_engine.corpus.counting import count_files, count_texts
from tiltlm_engine.corpus.index import FORMAT_VERSION, Corpus, is_index
from tiltlm_engine.corpus.reading import corpus_files
from tiltlm_engine.errors import RequestError, TiltError
from tiltlm_engine.files import format_suffix
from tiltlm_engine.vocabulary import Vocabulary

CorpusSource = str | os.PathLike[str] | Corpus
Stamps = tuple[tuple[Path, int, int], ...]  # each file with its size and time of change
OPEN_CORPORA = 8


def check_corpus_source(source: object) -> None:
    if not isinstance(source, str | os.PathLike | Corpus) or source == "":
        checks.refuse("corpus", "a path, a registered name or a Corpus", source)


class Assets:
    def __init__(self, vocabulary: Vocabulary, allow_paths: bool = True) -> None:
        self._vocabulary, self._allow_paths = vocabulary, allow_paths
        self._named: dict[str, Corpus] = {}
        self._outcome = lru_cache(OPEN_CORPORA)(partial(_corpus_or_fault, vocabulary))

    def register(self, name: str, asset: CorpusSource) -> None:
        """The host's own call, so a path is read whatever `allow_paths` says."""
        if not isinstance(name, str) or name in ("", "prompt"):
            raise TiltError(f"{name!r} cannot be an asset's name")
        check_corpus_source(asset)
        self._named[name] = self._open(asset)

    def corpus(self, source: CorpusSource, prompt: str | None = None) -> Corpus:
        try:
            if source == "prompt":
                return count_texts([prompt or ""], self._vocabulary)
            return self._open(self._find(source))
        except (OSError, ValueError) as error:
            raise RequestError("corpus", str(error)) from None

    def corpus_key(self, source: CorpusSource, prompt: str | None = None) -> Hashable:
        """Equal for as long as `corpus` would give the same counts. It keeps no corpus alive."""
        if source == "prompt":
            return hashlib.sha256((prompt or "").encode()).digest()
        return weakref.ref(self.corpus(source))

    def _open(self, source: CorpusSource) -> Corpus:
        corpus = source if isinstance(source, Corpus) else self._outcome(*_stamped(source))
        if isinstance(corpus, str):
            raise TiltError(corpus)
        corpus.check_tokenizer(self._vocabulary)
        return corpus

    def _find(self, source: CorpusSource) -> CorpusSource:
        if isinstance(source, str) and source in self._named:
            return self._named[source]
        if not self._allow_paths and not isinstance(source, Corpus):
            raise TiltError(f"no corpus is registered as {str(source)!r}; there are: {sorted(self._named)}")
        return source


def _stamped(source: str | os.PathLike[str]) -> tuple[Path, Stamps]:
    path = Path(os.path.expanduser(source)).absolute()
    return path, tuple((file, (stat := file.stat()).st_size, stat.st_mtime_ns) for file in corpus_files([path])[0])


def _corpus_or_fault(vocabulary: Vocabulary, path: Path, stamps: Stamps) -> Corpus | str:
    """A fault is remembered too: otherwise each request would read a bad file again, as far as its bad line."""
    try:
        return _open_corpus(path, stamps, vocabulary)
    except TiltError as error:
        return str(error)


def _open_corpus(path: Path, stamps: Stamps, vocabulary: Vocabulary) -> Corpus:
    if is_index(path):
        return Corpus.load(path)
    digest = hashlib.sha256(f"{FORMAT_VERSION} {vocabulary.fingerprint}".encode())
    for file, _, _ in stamps:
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
