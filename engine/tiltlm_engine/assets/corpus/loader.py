"""Loads a corpus from an index file, strings, or text files. The counts of text files are cached on disk by content."""

import hashlib
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from tiltlm_engine.assets.corpus.builder import count_texts
from tiltlm_engine.assets.corpus.index import FORMAT, Corpus
from tiltlm_engine.assets.corpus.sentences import unwrap_lines
from tiltlm_engine.base.asset_file import VERSIONS
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.base.fields import Text, check
from tiltlm_engine.base.files import cache_folder, format_suffix, is_safetensors, open_lines
from tiltlm_engine.base.tables import BY_SUFFIX, log_guess, open_table, parse_text
from tiltlm_engine.models.loader.pretrained import load_tokenizer
from tiltlm_engine.text.vocabulary import Vocabulary

COUNTS_VERSION = 3  # part of the cache key: increment it whenever the same text would give other counts
FOLDER_SUFFIXES = (".txt", ".text", ".md", ".rst", "", ".jsonl", ".ndjson", ".csv", ".tsv")


def build_corpus(
    paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]], tokenizer: Any, *, field: str = "text"
) -> Corpus:
    """Count files and folders. `tokenizer` is one, or a model's name; `field` is the text's key or column."""
    return count_files([paths] if isinstance(paths, str | os.PathLike) else paths, _load_vocabulary(tokenizer), field)


def corpus_from_texts(texts: str | Iterable[str], tokenizer: Any) -> Corpus:
    """Count strings. `tokenizer` is one, or a model's name."""
    texts = [texts] if isinstance(texts, str) else texts
    return count_texts((check("texts", text, Text) for text in texts), _load_vocabulary(tokenizer))


def is_index(path: Path) -> bool:
    """Returns whether the file is a corpus index, even a damaged one."""
    return is_safetensors(path) or (path.suffix.lower() == ".safetensors" and path.is_file())


def open_corpus(path: Path, vocabulary: Vocabulary) -> Corpus:
    """Loads an index, or counts a text file or folder unless the disk cache has its counts."""
    if is_index(path):
        return Corpus.load(path)
    digest = hashlib.sha256(f"{VERSIONS[FORMAT][-1]} {COUNTS_VERSION} {vocabulary.fingerprint}".encode())
    for file in corpus_files([path])[0]:
        if not file.is_file():  # a pipe can be read only once
            return count_files([path], vocabulary)
        with file.open("rb") as content:
            digest.update(format_suffix(file).encode() + hashlib.file_digest(content, "sha256").digest())
    cached = cache_folder() / "corpora" / f"{digest.hexdigest()}.safetensors"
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


def count_files(
    paths: Iterable[str | os.PathLike[str]],
    vocabulary: Vocabulary,
    field: str = "text",
    on_read: Callable[[int], object] = lambda num_bytes: None,
) -> Corpus:
    files, skipped = corpus_files(map(Path, paths))
    if skipped:
        logging.getLogger("tiltlm").warning("left out %d files of unknown format, such as %s", len(skipped), skipped[0])
    return count_texts((text for file in files for text in read_texts(file, field, on_read)), vocabulary)


def corpus_files(paths: Iterable[Path]) -> tuple[list[Path], list[Path]]:
    """Expands folders, in name order. Returns the files to read, and those skipped for their unknown format."""
    files, skipped = [], []
    for path in paths:
        if path.is_dir():
            inside = (file for file in sorted(path.rglob("*")) if file.is_file())
            visible = [file for file in inside if not any(part[0] == "." for part in file.relative_to(path).parts)]
            known = [file for file in visible if format_suffix(file) in FOLDER_SUFFIXES]
            if not known:
                raise TiltError(f"{path} holds no text, JSON Lines or CSV file")
            files += known
            skipped += [file for file in visible if format_suffix(file) not in FOLDER_SUFFIXES]
        elif path.exists():
            files.append(path)
        else:
            raise TiltError(f"{path} does not exist")
    return files, skipped


def read_texts(path: Path, field: str, on_read: Callable[[int], object]) -> Iterator[str]:
    """Yields the file's lines, or its records' `field`. `on_read` is called with the size of each read in bytes."""
    if format_suffix(path) not in BY_SUFFIX:
        with open_lines(path, on_read) as lines:
            yield from unwrap_lines(lines)
        return
    with open_table(path, on_read) as table:
        if table.find_header([field]) and not table.has_column_names:
            log_guess(path, "its first row as text, and not as a header")
        is_array_of_texts = table.unit == "row" and not table.has_column_names
        for location, [cell] in table.select(table.column([field], "--field", allow_single=is_array_of_texts)):
            yield parse_text(location, cell)


def _load_vocabulary(tokenizer: Any) -> Vocabulary:
    return Vocabulary(load_tokenizer(tokenizer) if isinstance(tokenizer, str | os.PathLike) else tokenizer)
