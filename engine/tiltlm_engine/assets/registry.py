"""Finds the corpus, head, lexicon or vector that a control names: a loaded one, a registered name, or a path."""

import copy
import hashlib
import os
import shlex
import weakref
from collections.abc import Hashable, Mapping
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import PlainValidator
from torch import Tensor

from tiltlm_engine.assets.corpus.counting import count_texts
from tiltlm_engine.assets.corpus.index import Corpus
from tiltlm_engine.assets.corpus.opening import corpus_files, open_corpus
from tiltlm_engine.assets.heads.head import Head, HeadTarget
from tiltlm_engine.assets.identity import ModelIdentity
from tiltlm_engine.assets.lexicons.lexicon import Lexicon, embedded_lexicon
from tiltlm_engine.assets.lexicons.valences import token_valences
from tiltlm_engine.assets.vectors.gguf_file import is_gguf
from tiltlm_engine.assets.vectors.vector import Vector
from tiltlm_engine.base.errors import RequestError, TiltError, shortened
from tiltlm_engine.base.fields import check, refuse
from tiltlm_engine.base.files import is_safetensors, split_column
from tiltlm_engine.text.vocabulary import Vocabulary

Location = str | os.PathLike[str]  # a path, or a registered name
Stamps = tuple[tuple[Path, int, int], ...]  # each file with its size and time of change
KINDS: dict[str, Any] = {"corpus": Corpus, "head": Head, "lexicon": Lexicon, "vector": Vector}
OPEN_FILES = 8  # of each kind
SENTIMENT = "sentiment"  # the name of the packaged vector, which points toward positive
SENTIMENT_CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SENTIMENT_DATA = {"head": f"--classifier {SENTIMENT_CLASSIFIER}", "vector": "toward=positive.txt away=negative.txt"}


def _source(kind: str, source: Any) -> Any:
    if not isinstance(source, (str, os.PathLike, KINDS[kind])) or source == "":
        refuse(kind, f"a path, a registered name or a {KINDS[kind].__name__}", source)
    return source


CorpusSource = Annotated[Location | Corpus, PlainValidator(partial(_source, "corpus"))]
HeadSource = Annotated[Location | Head, PlainValidator(partial(_source, "head"))]
LexiconSource = Annotated[Location | Lexicon, PlainValidator(partial(_source, "lexicon"))]
VectorSource = Annotated[Location | Vector, PlainValidator(partial(_source, "vector"))]


class Assets:
    def __init__(
        self,
        vocabulary: Vocabulary,
        allow_paths: bool = True,
        identity: ModelIdentity | None = None,
        takes_heads: bool = False,
    ) -> None:
        self.vocabulary, self._allow_paths, self.identity = vocabulary, allow_paths, identity
        self.model = identity if takes_heads else None
        self._named: dict[str, dict[str, Any]] = {kind: {} for kind in KINDS}
        readers = {kind: KINDS[kind].load for kind in KINDS} | {"corpus": partial(open_corpus, vocabulary=vocabulary)}
        self._outcomes = {kind: lru_cache(OPEN_FILES)(partial(_asset_or_fault, readers[kind])) for kind in KINDS}
        self._valences = lru_cache(OPEN_FILES)(partial(token_valences, vocabulary))

    def register(self, name: str, asset: Location | Corpus | Head | Lexicon | Vector, kind: str | None = None) -> None:
        """The host's own call, so a path is read whatever `allow_paths` says. It serves as each kind that it is."""
        if not isinstance(name, str) or name in ("", "prompt"):
            raise TiltError(f"{name!r} cannot be an asset's name")
        opened, faults = {}, []
        for tried in _possible_kinds(asset) if kind is None else [check("kind", kind, Literal[*KINDS])]:
            _source(tried, asset)
            try:
                opened[tried] = self._open(tried, asset)
            except TiltError as error:
                faults.append(str(error))
        if not opened:
            raise TiltError("; ".join(dict.fromkeys(faults)))
        for tried, loaded in opened.items():
            self._named[tried][name] = loaded

    def register_all(self, paths: Mapping[str, Mapping[str, Location]]) -> None:
        """By kind and name: all in one step, or none if one fails. A request under way keeps what it found."""
        staged = copy.copy(self)
        staged._named = self.registered()
        for kind, named in paths.items():
            for name, path in named.items():
                staged.register(name, path, kind)
                if kind == "lexicon":
                    staged.valences(name)  # which finds one that would steer nothing
        self._named = staged._named

    def names_only(self) -> "Assets":
        """The same assets, for requests that may name no path."""
        view = copy.copy(self)
        view._allow_paths = False
        return view

    def registered(self) -> dict[str, dict[str, Any]]:
        """For each kind, the assets by name."""
        return {kind: dict(named) for kind, named in self._named.items()}

    def corpus(self, source: CorpusSource, prompt: str | None = None) -> Corpus:
        if source != "prompt":
            return self.find("corpus", source)
        try:
            return count_texts([prompt or ""], self.vocabulary)
        except ValueError as error:
            raise RequestError("corpus", str(error)) from None

    def corpus_key(self, source: CorpusSource, prompt: str | None = None) -> Hashable:
        """Equal for as long as `corpus` would give the same counts. It keeps no corpus alive."""
        if source == "prompt":
            return hashlib.sha256((prompt or "").encode()).digest()
        return weakref.ref(self.corpus(source))

    def head_target(self, head: HeadSource | None, label: str | int | None) -> HeadTarget:
        """With no head, the packaged sentiment head."""
        return HeadTarget.at(self._sentiment("head") if head is None else self.find("head", head), label)

    def vector(self, source: VectorSource) -> Vector:
        if not self.identity:
            raise RequestError("vector", "this model has no list of blocks that a vector could steer")
        if source == SENTIMENT and source not in self._named["vector"]:
            return self._sentiment("vector")
        return self.find("vector", source)

    def packaged(self, kind: str) -> Any:
        """The sentiment head or vector that was trained for this model, or None."""
        model = self._model_for(kind)
        return model and next((asset for asset in _packaged(kind) if asset._identity.matches(model)), None)

    def valences(self, source: LexiconSource | None) -> Tensor:
        """Of each token. With no lexicon, the embedded one."""
        return self._valences(embedded_lexicon() if source is None else self.find("lexicon", source))

    def find(self, kind: str, source: Any) -> Any:
        named = self._named[kind]
        try:
            if isinstance(source, str) and source in named:
                return named[source]
            if not self._allow_paths and not isinstance(source, KINDS[kind]):
                raise TiltError(
                    f"no {kind} is registered as {shortened(str(source), 100)!r}; there are: {sorted(named)}"
                )
            return self._open(kind, source)
        except (OSError, ValueError) as error:
            raise RequestError(kind, str(error)) from None

    def _model_for(self, kind: str) -> ModelIdentity | None:
        """The model that an asset of this kind must fit, if it can take one."""
        return {"head": self.model, "vector": self.identity}.get(kind)

    def _sentiment(self, kind: str) -> Any:
        if asset := self.packaged(kind):
            return asset
        name = self.identity.name if self.identity else "this model"
        command = f"tiltlm {kind} train {SENTIMENT_DATA[kind]} --model {shlex.quote(name)} -o sentiment.safetensors"
        raise RequestError(
            kind,
            f"no sentiment {kind} is packaged for {name}, only for {', '.join(x.model for x in _packaged(kind))}; "
            f"train one, and give it as the {kind}: {command}",
        )

    def _open(self, kind: str, source: Any) -> Any:
        asset = source if isinstance(source, KINDS[kind]) else self._outcomes[kind](*_stamped(source))
        if isinstance(asset, str):
            raise TiltError(asset)
        if isinstance(asset, Corpus):
            asset.check_tokenizer(self.vocabulary)
        elif model := self._model_for(kind):
            asset._check_fit(model)
        return asset


def packaged_folder(kind: str) -> Path:
    return Path(__file__).parent / f"{kind}s" / "packaged"


@cache
def _packaged(kind: str) -> list[Any]:
    return [KINDS[kind].load(path) for path in sorted(packaged_folder(kind).glob("*.safetensors"))]


def _possible_kinds(asset: Any) -> list[str]:
    if not isinstance(asset, str | os.PathLike):
        return [kind for kind, loaded in KINDS.items() if isinstance(asset, loaded)] or ["corpus"]
    path = Path(os.path.expanduser(asset))
    if path.suffix.lower() in (".pt", ".pth"):
        return ["head"]
    if split_column(path)[1]:
        return ["lexicon"]
    if is_safetensors(path):
        return ["corpus", "head", "vector"]
    return ["corpus"] if not path.is_file() else ["vector"] if is_gguf(path) else ["corpus", "lexicon"]


def _stamped(source: Location) -> tuple[Path, Stamps]:
    path = Path(os.path.expanduser(source)).absolute()
    files = corpus_files([split_column(path)[0]])[0]
    return path, tuple((file, (stat := file.stat()).st_size, stat.st_mtime_ns) for file in files)


def _asset_or_fault(read: Any, path: Path, stamps: Stamps) -> Any:
    """A fault is remembered too: otherwise each request would read a bad file again, as far as its bad line."""
    try:
        return read(path)
    except TiltError as error:
        return str(error)
