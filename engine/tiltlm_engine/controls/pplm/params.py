"""PPLM's hyperparameters. It imports no torch, so that the command line can derive its flags quickly."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from tiltlm_engine.base.fields import UNSET, Flag, Index, Integer, Number, Params, param

MAX_ITERATIONS, MAX_HORIZON = 100, 8
WITH_HEAD = {"iterations": 10, "step_size": 0.04, "gamma": 1.0, "gm_scale": 0.95, "window": 0, "window_side": "recent"}
BAG_ALONE = {"iterations": 3, "step_size": 0.03, "gamma": 1.5, "gm_scale": 0.99, "window": 5, "window_side": "oldest"}


@dataclass(frozen=True, kw_only=True)
class PPLMParams(Params):
    step_size: Annotated[Number, param("How far each iteration moves the cache. The main strength", ge=0)] = UNSET
    iterations: Annotated[Index, param("The gradient steps for each token", le=MAX_ITERATIONS)] = UNSET
    gamma: Annotated[Number, param("The gradient is divided by its norm to this power", ge=0)] = UNSET
    gm_scale: Annotated[Number, param("The steered logits' share in the draw", ge=0, le=1)] = UNSET
    kl_scale: Annotated[Number, param("The weight of the pull toward the unsteered distribution", ge=0)] = 0.01
    window: Annotated[Index, param("How many cached positions move; 0 is all")] = UNSET
    window_side: Annotated[Literal["recent", "oldest"], param("Which positions those are")] = UNSET
    decay: Annotated[Flag, param("Weight the window from 1/w, at its oldest position, to 1")] = False
    horizon: Annotated[Integer, param("How many soft tokens the head sees ahead", ge=1, le=MAX_HORIZON)] = 1
    grad_length: Annotated[Index | None, param("After this many tokens the steps stop; their changes stay")] = None
    min_valence_change: Annotated[Number, param("The gain in valence for which a threshold keeps a token")] = 0.01
    valence_weight: Annotated[Number, param("The weight of the dynamic threshold's term", ge=0)] = 2.0
    _defaults_by_variant = {"head": WITH_HEAD, "bag": BAG_ALONE}

    @classmethod
    def _defaults_variant(cls, values: Mapping[str, Any]) -> str:
        """Names the set of default hyperparameters: those for a bag of words alone, or for a classifier head."""
        return "bag" if values.get("head") is None and values.get("label") is None else "head"
