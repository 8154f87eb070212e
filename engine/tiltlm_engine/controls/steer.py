"""The `Steer` control: adds a steering vector to the residual stream, or ablates its direction."""

import hashlib
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Literal

from tiltlm_engine.assets.registry import SENTIMENT, VectorSource
from tiltlm_engine.assets.vectors import MAX_LAYERS
from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.base.fields import Integer, Items, Number, param
from tiltlm_engine.controls.base import Scope, VectorControl, register_control
from tiltlm_engine.models.steering import VectorTerm

MAX_STRENGTH = 1e6  # far past any use, and short of an overflow in the norm that follows


@register_control("steer")
@dataclass(frozen=True)
class Steer(VectorControl):
    """Adds strength * d to each block's output h, or with `mode="ablate"` takes strength * (d̂ · h) d̂ from it."""

    vector: Annotated[VectorSource, param('A path, a registered name, a `Vector`, or `"sentiment"`')]
    strength: Annotated[Number, param("A negative one steers the other way", ge=-MAX_STRENGTH, le=MAX_STRENGTH)] = 1.0
    _: KW_ONLY
    layers: Annotated[
        Items[Integer] | None,
        param("Blocks, from the end if negative. Left out: the vector's own", min_length=1, max_length=MAX_LAYERS),
    ] = None
    positions: Annotated[Literal["output", "all"], param("From the prompt's last token on, or everywhere")] = "output"
    mode: Annotated[Literal["add", "ablate"], param("Add the vector, or take its direction out")] = "add"

    @property
    def target(self) -> str | None:
        """The sentiment that it steers toward, if that is known."""
        known = (self.vector, self.mode) == (SENTIMENT, "add") and self.strength
        return ("positive" if self.strength > 0 else "negative") if known else None

    def term(self, scope: Scope, prompt_tokens: int) -> VectorTerm:
        """Returns the directions by layer, the strength and the first position, for the forward pass to apply."""
        vector, model = scope.assets.vector(self.vector), scope.assets.identity
        assert model  # or there would be no vector
        directions = vector._directions
        layers = tuple(directions) if self.layers is None else _resolve_layers(self.layers, model.layers)
        if len(directions) == 1:  # a lone direction may act anywhere
            directions = dict.fromkeys(layers, *directions.values())
        if missing := set(layers) - directions.keys():
            message = f"the vector has no direction for block {min(missing)}, only for {list(directions)}"
            raise RequestError("layers", message)
        key = hashlib.sha256(vector._digest + repr((layers, self.mode)).encode()).digest()
        start = 0 if self.positions == "all" else prompt_tokens - 1
        return VectorTerm(key, {i: directions[i] for i in layers}, self.strength, start, self.mode == "ablate")


def _resolve_layers(layers: Items[int], num_layers: int) -> tuple[int, ...]:
    if outside := [layer for layer in layers if not -num_layers <= layer < num_layers]:
        raise RequestError("layers", f"layers has {outside[0]}, but this model's blocks end at {num_layers - 1}")
    return tuple(sorted({layer % num_layers for layer in layers}))
