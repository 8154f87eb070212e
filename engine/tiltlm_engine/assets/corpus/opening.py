"""A corpus from what a user has: an index, strings, or files of text, whose counts are cached by content."""

import hashlib
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from tiltlm_engine.assets.corpus.counting import count_texts
from tiltlm_engine.assets.corpus.index import FORMAT, Corpus
from tiltlm_engine.assets.corpus.sentences import unwrapped
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.base.fields import Text, check
from tiltlm_engine.base.files import format_suffix, is_safetensors, text_lines
from tiltlm_engine.base.stored import VERSIONS
from tiltlm_engine.base.tables import BY_SUFFIX, as_string, open_table, tell_guess
from tiltlm_engine.models.loader.pretrained import load_tokenizer
from tiltlm_engine.text.vocabulary import Vocabulary

COUNTING = 3  # raised whenever the same text would give other counts
FOLDER_SUFFIXES = (".txt", ".text", ".md", ".rst", "", ".jsonl", ".ndjson", ".csv", ".tsv")


def build_corpus(
    paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]], tokenizer: Any, *, field: str = "text"
) -> Corpus:
    """Count files and folders. `tokenizer` is one, or a model's name; `field` is the text's key or column."""
    return count_files([paths] if isinstance(paths, str | os.PathLike) else paths, _vocabulary(tokenizer), field)


def corpus_from_texts(texts: str | Iterable[str], tokenizer: Any) -> Corpus:
    """Count strings. `tokenizer` is one, or a model's name."""
    texts = [texts] if isinstance(texts, str) else texts
    return count_texts((check("texts", text, Text) for text in texts), _vocabulary(tokenizer))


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


def count_files(
    paths: Iterable[str | os.PathLike[str]],
    vocabulary: Vocabulary,
    field: str = "text",
    advance: Callable[[int], object] = lambda read: None,
) -> Corpus:
    files, skipped = corpus_files(map(Path, paths))
    if skipped:
        logging.getLogger("tiltlm").warning("left out %d files of unknown format, such as %s", len(skipped), skipped[0])
    return count_texts((text for file in files for text in read_texts(file, field, advance)), vocabulary)


def corpus_files(paths: Iterable[Path]) -> tuple[list[Path], list[Path]]:
    """The files to read, with folders opened in name order; and the folders' files that are of no known format."""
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


def read_texts(path: Path, field: str, advance: Callable[[int], object]) -> Iterator[str]:
    """The file's lines, or its records' `field`. `advance` is told how many more of its bytes have been read."""
    if format_suffix(path) not in BY_SUFFIX:
        with text_lines(path, advance) as lines:
            yield from unwrapped(lines)
        return
    with open_table(path, advance) as table:
        if table.find_header([field]) and not table.has_names:
            tell_guess(path, "its first row as text, and not as a header")
        is_array_of_texts = table.unit == "row" and not table.has_names
        for place, [cell] in table.select(table.column([field], "--field", or_only=is_array_of_texts)):
            yield as_string(place, cell)


def _vocabulary(tokenizer: Any) -> Vocabulary:
    return Vocabulary(load_tokenizer(tokenizer) if isinstance(tokenizer, str | os.PathLike) else tokenizer)


def _cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tiltlm"
    return Path(os.environ.get("TILTLM_CACHE") or default) / "corpora"
