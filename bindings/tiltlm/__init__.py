"""A decoding engine that steers a frozen language model."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tiltlm.async_engine import AsyncEngine
    from tiltlm.corpus import Corpus, build_corpus, corpus_from_texts
    from tiltlm.engine import Engine
    from tiltlm.evaluation import evaluate, score_ratings, write_rating_sheet
    from tiltlm.heads import Head, train_head
    from tiltlm.vectors import Vector, train_vector
    from tiltlm_engine.assets.lexicons.lexicon import Lexicon
    from tiltlm_engine.base.drawn import Choice
    from tiltlm_engine.base.errors import RequestError, TiltError
    from tiltlm_engine.controls.builtin import (
        NIWF,
        PPLM,
        PPMI,
        Ban,
        BiasControl,
        Constraint,
        Grounded,
        Guidance,
        LogitBias,
        Lookahead,
        RowView,
        Scope,
        Steer,
        StepControl,
        Valence,
        register_control,
    )
    from tiltlm_engine.requests.request import Request
    from tiltlm_engine.requests.results import Chunk, Completion, Stats

__all__ = [
    "NIWF",
    "PPLM",
    "PPMI",
    "AsyncEngine",
    "Ban",
    "BiasControl",
    "Choice",
    "Chunk",
    "Completion",
    "Constraint",
    "Corpus",
    "Engine",
    "Grounded",
    "Guidance",
    "Head",
    "Lexicon",
    "LogitBias",
    "Lookahead",
    "Request",
    "RequestError",
    "RowView",
    "Scope",
    "Stats",
    "Steer",
    "StepControl",
    "TiltError",
    "Valence",
    "Vector",
    "build_corpus",
    "corpus_from_texts",
    "evaluate",
    "register_control",
    "score_ratings",
    "train_head",
    "train_vector",
    "write_rating_sheet",
]

# Searched on first use, so that `tiltlm --help` need not import torch.
_HOMES = (
    "tiltlm_engine.base.errors",
    "tiltlm_engine.requests.results",
    "tiltlm_engine.controls.builtin",
    "tiltlm_engine.requests.request",
    "tiltlm_engine.assets.lexicons.lexicon",
    "tiltlm.corpus",
    "tiltlm.engine",
    "tiltlm.async_engine",
    "tiltlm.heads",
    "tiltlm.vectors",
    "tiltlm.evaluation",
)


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'tiltlm' has no attribute {name!r}")
    return next(getattr(home, name) for home in map(importlib.import_module, _HOMES) if hasattr(home, name))


def __dir__() -> list[str]:
    return __all__
