"""Steering by a vector, which is added to the residual stream or taken out of it."""

import hashlib
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from tiltlm_engine.assets.registry import VectorSource, check_source
from tiltlm_engine.assets.vectors import sentiment
from tiltlm_engine.assets.vectors.vector import MAX_BLOCKS
from tiltlm_engine.base import checks
from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.controls.base import Scope, VectorControl, register_control
from tiltlm_engine.models.steering import VectorTerm

STRONGEST = 1e6  # far past any use, and short of an overflow in the norm that follows


@register_control("steer")
@dataclass(frozen=True)
class Steer(VectorControl):
    """Adds strength * d to each block's output h, or with `mode="ablate"` takes strength * (d̂ · h) d̂ from it."""

    vector: VectorSource
    strength: float = 1.0
    _: KW_ONLY
    layers: Sequence[int] | None = None  # the vector's own
    positions: str = "output"  # from the prompt's last token on, or "all"
    mode: str = "add"

    def __post_init__(self) -> None:
        check_source("vector", self.vector)
        checks.choice("positions", self.positions, ("output", "all"))
        checks.choice("mode", self.mode, ("add", "ablate"))
        checks.settle(self, strength=checks.number("strength", self.strength, -STRONGEST, STRONGEST))
        if self.layers is not None:
            given = list(self.layers[: MAX_BLOCKS + 1]) if isinstance(self.layers, range) else self.layers
            layers = {checks.integer("layers", layer, 0) for layer in checks.sequence("layers", given, MAX_BLOCKS)}
            if not layers:
                checks.refuse("layers", "a list of at least one block's number", self.layers)
            checks.settle(self, layers=tuple(sorted(layers)))

    @property
    def target(self) -> str | None:
        """The sentiment that it steers toward, if that is known."""
        known = (self.vector, self.mode) == (sentiment.NAME, "add") and self.strength
        return ("positive" if self.strength > 0 else "negative") if known else None

    def term(self, scope: Scope, prompt_tokens: int) -> VectorTerm:
        vector, model = scope.assets.vector(self.vector), scope.assets.identity
        own = vector._directions
        layers = tuple(own) if self.layers is None else self.layers
        if model and layers[-1] >= model.layers:
            raise RequestError("layers", f"layers has {layers[-1]}, but this model's blocks end at {model.layers - 1}")
        if len(own) == 1:  # a lone direction may act anywhere
            own = dict.fromkeys(layers, *own.values())
        if absent := set(layers) - own.keys():
            raise RequestError("layers", f"the vector has no direction for block {min(absent)}, only for {list(own)}")
        key = hashlib.sha256(vector._digest + repr((layers, self.mode)).encode()).digest()
        first = 0 if self.positions == "all" else prompt_tokens - 1
        return VectorTerm(key, {layer: own[layer] for layer in layers}, self.strength, first, self.mode == "ablate")
