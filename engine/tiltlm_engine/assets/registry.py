"""The asset registry: resolves a control's corpus, head, lexicon or vector from an object, a name or a path."""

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

from tiltlm_engine.assets.corpus.builder import count_texts
from tiltlm_engine.assets.corpus.index import Corpus
from tiltlm_engine.assets.corpus.loader import corpus_files, open_corpus
from tiltlm_engine.assets.heads import Head, HeadTarget
from tiltlm_engine.assets.identity import ModelIdentity
from tiltlm_engine.assets.lexicon import Lexicon, embedded_lexicon, token_valences
from tiltlm_engine.assets.traits import TRAITS, TraitVectors, is_trait, is_trait_in_request
from tiltlm_engine.assets.vectors import Vector, as_vector, is_gguf
from tiltlm_engine.assets.vectors.directions import Values
from tiltlm_engine.assets.vectors.sae import sae_files
from tiltlm_engine.base.errors import RequestError, TiltError, truncate
from tiltlm_engine.base.fields import check, refuse
from tiltlm_engine.base.files import is_safetensors, split_column
from tiltlm_engine.text.vocabulary import Vocabulary

Location = str | os.PathLike[str]  # a path, or a registered name
Stamps = tuple[tuple[Path, int, int], ...]  # each file with its size and mtime
KINDS: dict[str, Any] = {"corpus": Corpus, "head": Head, "lexicon": Lexicon, "vector": Vector}
CACHE_SIZE = 8  # loaded files of each kind
SENTIMENT_CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def _check_source(kind: str, source: Any) -> Any:
    if kind == "vector" and isinstance(source, Mapping | Values):  # only the request holds it, and no cache
        try:
            return as_vector(source)
        except TiltError as error:
            raise RequestError(kind, f"the inline vector cannot be used: {error}") from None
    if not isinstance(source, (str, os.PathLike, KINDS[kind])) or source == "":
        refuse(kind, f"a path, a registered name or a {KINDS[kind].__name__}", source)
    return source


CorpusSource = Annotated[Location | Corpus, PlainValidator(partial(_check_source, "corpus"))]
HeadSource = Annotated[Location | Head, PlainValidator(partial(_check_source, "head"))]
LexiconSource = Annotated[Location | Lexicon, PlainValidator(partial(_check_source, "lexicon"))]
VectorSource = Annotated[
    Location | Vector | Mapping[Any, Any] | Values, PlainValidator(partial(_check_source, "vector"))
]


class Assets:
    def __init__(
        self,
        vocabulary: Vocabulary,
        allow_paths: bool = True,
        identity: ModelIdentity | None = None,
        is_native: bool = False,
    ) -> None:
        self.vocabulary, self._allow_paths, self.identity = vocabulary, allow_paths, identity
        self.native_model = identity if is_native else None  # None in transformers, where no classifier head can run
        self._models = {"head": self.native_model, "vector": identity}  # which such an asset must have been trained for
        self._registered: dict[str, dict[str, Any]] = {kind: {} for kind in KINDS}
        loaders = {kind: KINDS[kind].load for kind in KINDS} | {"corpus": partial(open_corpus, vocabulary=vocabulary)}
        self._cached_loaders = {kind: lru_cache(CACHE_SIZE)(partial(_load_or_error, loaders[kind])) for kind in KINDS}
        self.traits = TraitVectors(identity, cache(partial(_find_packaged, "vector", identity))) if identity else None
        self._valences = lru_cache(CACHE_SIZE)(partial(token_valences, vocabulary))

    def register(self, name: str, asset: VectorSource | Corpus | Head | Lexicon, kind: str | None = None) -> None:
        """Registers the asset under every kind that it loads as. The caller is trusted, so `allow_paths` is ignored."""
        if not isinstance(name, str) or name in ("", "prompt"):
            raise TiltError(f"{name!r} cannot be an asset's name")
        opened, errors = {}, []
        for candidate in _possible_kinds(asset) if kind is None else [check("kind", kind, Literal[*KINDS])]:
            source = _check_source(candidate, asset)
            try:
                opened[candidate] = self._open(candidate, source)
            except TiltError as error:
                errors.append(str(error))
        if not opened:
            raise TiltError("; ".join(dict.fromkeys(errors)))
        for candidate, loaded in opened.items():
            self._registered[candidate][name] = loaded

    def register_all(self, paths: Mapping[str, Mapping[str, Location]]) -> None:
        """Registers `paths[kind][name]` atomically: all or none. Running requests keep the assets that they have."""
        staged = copy.copy(self)
        staged._registered = self.registered()
        for kind, named in paths.items():
            for name, path in named.items():
                staged.register(name, path, kind)
                if kind == "lexicon":
                    staged.valences(name)  # raises if it would steer nothing
        self._registered = staged._registered

    def without_paths(self) -> "Assets":
        """Returns a view of the same assets that refuses paths."""
        view = copy.copy(self)
        view._allow_paths = False
        return view

    def registered(self) -> dict[str, dict[str, Any]]:
        """Returns a copy of the registered assets, by kind and name."""
        return {kind: dict(named) for kind, named in self._registered.items()}

    def corpus(self, source: CorpusSource, prompt: str | None = None) -> Corpus:
        if source != "prompt":  # that name makes the request's own text the corpus
            return self.find("corpus", source)
        try:
            return count_texts([prompt or ""], self.vocabulary)
        except ValueError as error:
            raise RequestError("corpus", str(error)) from None

    def corpus_key(self, source: CorpusSource, prompt: str | None = None) -> Hashable:
        """Returns a cache key that changes whenever `corpus` would give other counts. It keeps no corpus alive."""
        if source == "prompt":
            return hashlib.sha256((prompt or "").encode()).digest()
        return weakref.ref(self.corpus(source))

    def head_target(self, head: HeadSource | None, label: str | int | None) -> HeadTarget:
        """Resolves a head and its label. The default is the packaged sentiment head."""
        return HeadTarget.from_label(self._packaged_head() if head is None else self.find("head", head), label)

    def vector(self, source: VectorSource) -> Vector:
        if not self.traits:  # the model's description is None if its decoder layers (blocks) could not be found
            raise RequestError("vector", "this model has no list of blocks that a vector could steer")
        if not is_trait_in_request(source) or source in self._registered["vector"]:
            return self.find("vector", source)
        trait = str(source)
        if self._allow_paths:
            return self.trait(trait)
        if vector := self.traits.ready(trait):  # an untrusted request never starts a fitting
            return vector
        hint = f"the operator adds it with `serve --vector {trait}`, or `engine.register({trait!r}, {trait!r})`"
        raise RequestError("vector", f"the trait {trait!r} is not loaded; {hint}")

    def trait(self, name: str) -> Vector:
        """Returns a trait's vector, which any request may then name. The caller is trusted, since this may fit it."""
        if name in self._registered["vector"] or not self.traits:
            return self.vector(name)
        try:
            return self.traits.load(name)
        except TiltError as error:
            raise RequestError("vector", f"cannot fit the trait {name!r}: {error}") from None

    def packaged(self, kind: str) -> Any:
        """Returns the packaged sentiment head or vector that was trained for this model, or None."""
        model = self._models.get(kind)
        return model and _find_packaged(kind, model)

    def valences(self, source: LexiconSource | None) -> Tensor:
        """Returns each token's valence, cached. The default is the embedded lexicon."""
        return self._valences(embedded_lexicon() if source is None else self.find("lexicon", source))

    def find(self, kind: str, source: Any) -> Any:
        """Returns the asset that a request's `source` names, loading it if that is an allowed path."""
        named = self._registered[kind]
        try:
            if isinstance(source, str) and source in named:
                return named[source]
            if not self._allow_paths and not isinstance(source, KINDS[kind]):
                raise TiltError(
                    f"no {kind} is registered as {truncate(str(source), 100)!r}; there are: {sorted(named)}"
                )
            return self._open(kind, source)
        except (OSError, ValueError) as error:
            raise RequestError(kind, str(error)) from None

    def _packaged_head(self) -> Head:
        if head := self.packaged("head"):
            return head
        name = self.identity.name if self.identity else "this model"
        flags = f"--classifier {SENTIMENT_CLASSIFIER} --model {shlex.quote(name)} -o sentiment.safetensors"
        raise RequestError(
            "head",
            f"no sentiment head is packaged for {name}, only for {', '.join(x.model for x in _packaged('head'))}; "
            f"train one, and give it as the head: tiltlm head train {flags}",
        )

    def _open(self, kind: str, source: Any) -> Any:
        """Loads `source` if it is a path or a trait, and checks the asset against the tokenizer or the model."""
        if kind == "vector" and self.traits and is_trait(source):
            return self.traits.load(source)
        is_loaded = isinstance(source, KINDS[kind])
        asset = source if is_loaded else self._cached_loaders[kind](*_path_and_stamps(kind, source))
        if isinstance(asset, str):
            raise TiltError(asset)
        if isinstance(asset, Corpus):
            asset.check_tokenizer(self.vocabulary)
        elif model := self._models.get(kind):
            asset._check_compatible(model)
            return asset._for_model(model) if isinstance(asset, Vector) else asset
        return asset


def packaged_folder(kind: str) -> Path:  # of the heads or vectors that ship with tiltlm
    return Path(__file__).parent / f"{kind}s" / "packaged"


@cache
def _packaged(kind: str) -> list[Any]:
    return [KINDS[kind].load(path) for path in sorted(packaged_folder(kind).glob("*.safetensors"))]


def _find_packaged(kind: str, model: ModelIdentity) -> Any:
    return next((asset for asset in _packaged(kind) if asset._identity.matches(model)), None)


def _possible_kinds(asset: Any) -> list[str]:
    """Returns the kinds that an object or a file might be, from its type, suffix or first bytes."""
    if not isinstance(asset, str | os.PathLike):
        other = "vector" if isinstance(asset, Mapping | Values) else "corpus"
        return [kind for kind, loaded in KINDS.items() if isinstance(asset, loaded)] or [other]
    path, column = split_column(Path(os.path.expanduser(asset)))
    if asset in TRAITS and not path.exists():
        return ["vector"]
    if path.suffix.lower() in (".pt", ".pth"):
        return ["vector"] if column else ["head", "vector"]
    if path.suffix.lower() == ".npy" or sae_files(path) or (path.is_file() and is_gguf(path)):
        return ["vector"]
    if column:
        return ["vector" if is_safetensors(path) else "lexicon"]
    if is_safetensors(path):
        return ["corpus", "head", "vector"]
    return ["corpus", "lexicon"] if path.is_file() else ["corpus"]


def asset_files(kind: str, path: Path) -> list[Path]:
    """Returns the files that an asset is read from. A path may be a folder, and may end in `#column` or `#number`."""
    path = split_column(path)[0]
    if kind == "vector" and path.is_dir() and not sae_files(path):
        raise TiltError(f"{path} is a folder with no sae_weights.safetensors, and so no vector")
    return [x for x in sae_files(path) if kind == "vector" and x.exists()] or corpus_files([path])[0]


def _path_and_stamps(kind: str, source: Location) -> tuple[Path, Stamps]:
    """Returns a loaded file's cache key: its absolute path, and the size and mtime of each file under it."""
    path = Path(os.path.expanduser(source)).absolute()
    files = asset_files(kind, path)
    return path, tuple((file, (stat := file.stat()).st_size, stat.st_mtime_ns) for file in files)


def _load_or_error(load: Any, path: Path, stamps: Stamps) -> Any:
    """Returns an error as its message, so that a bad file is cached too. `stamps` is only part of the cache key."""
    try:
        return load(path)
    except TiltError as error:
        return str(error)
