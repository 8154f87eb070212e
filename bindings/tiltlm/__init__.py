"""The public names of tiltlm, a decoding engine that steers a frozen language model."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # the public names; `as` tells a type checker that they are exported
    from tiltlm.async_engine import AsyncEngine as AsyncEngine
    from tiltlm.engine import Engine as Engine
    from tiltlm.evaluation import evaluate as evaluate
    from tiltlm.evaluation import score_ratings as score_ratings
    from tiltlm.evaluation import write_rating_sheet as write_rating_sheet
    from tiltlm.presets import Preset as Preset
    from tiltlm.training.heads import train_head as train_head
    from tiltlm.training.vectors import train_vector as train_vector
    from tiltlm_engine.assets.corpus.index import Corpus as Corpus
    from tiltlm_engine.assets.corpus.loader import build_corpus as build_corpus
    from tiltlm_engine.assets.corpus.loader import corpus_from_texts as corpus_from_texts
    from tiltlm_engine.assets.heads import Head as Head
    from tiltlm_engine.assets.lexicon import Lexicon as Lexicon
    from tiltlm_engine.assets.vectors import Vector as Vector
    from tiltlm_engine.base.errors import RequestError as RequestError
    from tiltlm_engine.base.errors import TiltError as TiltError
    from tiltlm_engine.controls.builtin import NIWF as NIWF
    from tiltlm_engine.controls.builtin import PPLM as PPLM
    from tiltlm_engine.controls.builtin import PPMI as PPMI
    from tiltlm_engine.controls.builtin import Ban as Ban
    from tiltlm_engine.controls.builtin import BiasControl as BiasControl
    from tiltlm_engine.controls.builtin import Constraint as Constraint
    from tiltlm_engine.controls.builtin import Grounded as Grounded
    from tiltlm_engine.controls.builtin import Guidance as Guidance
    from tiltlm_engine.controls.builtin import LogitBias as LogitBias
    from tiltlm_engine.controls.builtin import Lookahead as Lookahead
    from tiltlm_engine.controls.builtin import Probe as Probe
    from tiltlm_engine.controls.builtin import RowView as RowView
    from tiltlm_engine.controls.builtin import Scope as Scope
    from tiltlm_engine.controls.builtin import Steer as Steer
    from tiltlm_engine.controls.builtin import StepControl as StepControl
    from tiltlm_engine.controls.builtin import Valence as Valence
    from tiltlm_engine.controls.builtin import Verify as Verify
    from tiltlm_engine.controls.builtin import register_control as register_control
    from tiltlm_engine.outputs import Choice as Choice
    from tiltlm_engine.outputs import Chunk as Chunk
    from tiltlm_engine.outputs import Completion as Completion
    from tiltlm_engine.outputs import Stats as Stats
    from tiltlm_engine.requests.request import Request as Request
else:
    # Each is imported on first use, so that `tiltlm --help` need not import torch.
    _NAMES_BY_MODULE = {
        "tiltlm.async_engine": "AsyncEngine",
        "tiltlm.engine": "Engine",
        "tiltlm.evaluation": "evaluate score_ratings write_rating_sheet",
        "tiltlm.presets": "Preset",
        "tiltlm.training.heads": "train_head",
        "tiltlm.training.vectors": "train_vector",
        "tiltlm_engine.assets.corpus.loader": "Corpus build_corpus corpus_from_texts",
        "tiltlm_engine.assets.registry": "Head Lexicon Vector",
        "tiltlm_engine.base.errors": "RequestError TiltError",
        "tiltlm_engine.controls.base": "RowView Scope",
        "tiltlm_engine.controls.builtin": "NIWF PPLM PPMI Ban BiasControl Constraint Grounded Guidance LogitBias "
        "Lookahead Probe Steer StepControl Valence Verify register_control",
        "tiltlm_engine.requests.request": "Request",
        "tiltlm_engine.outputs": "Choice Chunk Completion Stats",
    }
    _MODULE_BY_NAME = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names.split()}
    __all__ = sorted(_MODULE_BY_NAME)

    def __getattr__(name: str) -> Any:
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module 'tiltlm' has no attribute {name!r}")
        return getattr(importlib.import_module(_MODULE_BY_NAME[name]), name)

    def __dir__() -> list[str]:
        return __all__
