"""Look-ahead's hyperparameters. It imports no torch, so that the command line can derive its flags quickly."""

from dataclasses import dataclass
from typing import Annotated

from tiltlm_engine.base.fields import Integer, Number, Params, param

MAX_CANDIDATES = 64


@dataclass(frozen=True, kw_only=True)
class LookaheadParams(Params):
    candidates: Annotated[Integer, param("How many of the likeliest tokens are judged", ge=1, le=MAX_CANDIDATES)] = 10
    cutoff: Annotated[Number, param("Drops candidates less likely than this share of the best", ge=0, le=1)] = 0.06
    softness: Annotated[Number, param("Divides the head's logits, so that it is sure later", ge=0.01, le=100)] = 1.8
    pair_penalty: Annotated[Number, param("The cost of each repeat of a pair of tokens", ge=0, le=100)] = 3.0
