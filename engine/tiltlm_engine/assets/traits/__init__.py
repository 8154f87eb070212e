"""Traits: steering vectors that a name gives on any model, fitted on first use to the pairs in this package."""

import csv
import hashlib
import logging
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from tiltlm_engine.assets.identity import ModelIdentity
from tiltlm_engine.assets.vectors import Vector
from tiltlm_engine.assets.vectors.sae import sae_files
from tiltlm_engine.base.errors import RequestError, TiltError
from tiltlm_engine.base.files import cache_lock, model_cache_path

SENTIMENT = "sentiment"
TRAITS = {  # what each gives at a positive strength, and at a negative one
    SENTIMENT: ("positive", "negative"),
    "formal": ("formal", "casual"),
    "warm": ("warm", "detached"),
    "concise": ("concise", "long-winded"),
    "simple": ("simple", "technical"),
    "confident": ("confident", "hesitant"),
    "playful": ("playful", "serious"),
    "civil": ("civil", "rude"),
}
PAIRS_FOLDER = Path(__file__).parent / "pairs"
FITTING_VERSION = 1  # raised when the fitting changes, so that cached vectors are fitted again
logger = logging.getLogger("tiltlm")


class Pair(NamedTuple):
    prompt: str
    toward: str
    away: str


def read_pairs(trait: str) -> list[Pair]:
    with (PAIRS_FOLDER / f"{trait}.tsv").open(encoding="utf-8", newline="") as file:
        return [Pair(**row) for row in csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)]


def is_trait(source: Any) -> bool:
    """Returns whether a vector's source names a trait. A file of that name wins."""
    return isinstance(source, str) and source in TRAITS and not (os.path.isfile(source) or sae_files(Path(source)))


def is_trait_in_request(source: Any) -> bool:
    """As `is_trait`, but no file displaces `sentiment`, which --sentiment and a result's target rely on."""
    return isinstance(source, str) and (source == SENTIMENT or is_trait(source))


class TraitVectors:
    """One model's trait vectors: packaged, cached on disk, or fitted by `fit`. Thread-safe."""

    def __init__(self, model: ModelIdentity, packaged_sentiment: Callable[[], Vector | None]) -> None:
        self.fit: Callable[[str], Vector] | None = None  # set by the front end, since fitting generates text
        self._model, self._packaged_sentiment = model, packaged_sentiment
        self._loaded: dict[str, Vector] = {}
        self._locks = {trait: threading.Lock() for trait in TRAITS}

    def ready(self, trait: str) -> Vector | None:
        """Returns the vector if it is packaged or has been loaded, and so costs nothing."""
        return self._loaded.get(trait) or (self._packaged_sentiment() if trait == SENTIMENT else None)

    def load(self, trait: str) -> Vector:
        """Returns the vector, after fitting it if need be. Other threads and processes wait for that fitting."""
        with self._locks[trait]:
            if not (vector := self.ready(trait)):
                with cache_lock(self.path(trait), f"waiting for another process that is fitting {trait!r}"):
                    vector = self._loaded[trait] = self.cached(trait) or self._fit_and_save(trait)
            return vector

    def path(self, trait: str) -> Path:
        """Returns its file in the cache. All precisions of a model share that."""
        pairs = hashlib.sha256((PAIRS_FOLDER / f"{trait}.tsv").read_bytes()).hexdigest()
        return model_cache_path(f"traits/{trait}", self._model.name, [FITTING_VERSION, pairs])

    def cached(self, trait: str) -> Vector | None:
        """Returns the vector in the cache, unless there is none, it is damaged, or the model has changed."""
        if not os.path.isfile(path := self.path(trait)):
            return None
        try:
            (vector := Vector.load(path))._check_compatible(self._model)
        except TiltError as error:
            logger.warning("the cached vector for %r must be fitted again: %s", trait, error)
            return None
        return vector

    def _fit_and_save(self, trait: str) -> Vector:
        if not self.fit:
            raise RequestError("vector", f"the trait {trait!r} is not fitted to {self._model.name}")
        logger.info("fitting the trait %r to %s; later runs find it in the cache", trait, self._model.name)
        vector = self.fit(trait)
        try:
            vector.save(self.path(trait))
        except TiltError as error:
            logger.warning("the vector for %r was not cached: %s", trait, error)
        return vector
