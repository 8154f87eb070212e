"""The `Steer` control: adds a steering vector to the residual stream, or ablates its direction."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, Literal

from pydantic import PlainValidator

from tiltlm_engine.assets.registry import VectorSource
from tiltlm_engine.assets.traits import SENTIMENT
from tiltlm_engine.assets.vectors import MAX_LAYERS
from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.base.fields import Index, Integer, Items, Number, from_mapping, param, refuse
from tiltlm_engine.controls.base import Scope, VectorControl, register_control, resolve_layers
from tiltlm_engine.controls.probe import Probe
from tiltlm_engine.models.steering import VectorTerm

MAX_POSITION = 1 << 30  # past any context
MAX_STRENGTH = 1e6  # far past any use, and short of an overflow in the norm that follows


def _check_probe(value: Any) -> Probe:
    if isinstance(value, Mapping) and value.get("type", "probe") == "probe":
        value = from_mapping(Probe, {name: x for name, x in value.items() if name != "type"})
    if not isinstance(value, Probe):
        refuse("when", "a probe", value)
    if value.stop or not value.has_threshold:
        raise RequestError("when", "the probe in when needs a threshold, above or below, and cannot have stop")
    return value


@register_control("steer")
@dataclass(frozen=True)
class Steer(VectorControl):
    """Adds strength * d to each block's output h, or with `mode="ablate"` takes strength * (d̂ · h) d̂ from it."""

    vector: Annotated[VectorSource, param("A trait, a path, a registered name, a `Vector`, or numbers by block")]
    strength: Annotated[Number, param("A negative one steers the other way", ge=-MAX_STRENGTH, le=MAX_STRENGTH)] = 1.0
    _: KW_ONLY
    layers: Annotated[
        Items[Integer] | None,
        param("Blocks, from the end if negative. Left out: the vector's own", min_length=1, max_length=MAX_LAYERS),
    ] = None
    positions: Annotated[Literal["output", "all"], param("From the prompt's last token on, or everywhere")] = "output"
    mode: Annotated[Literal["add", "ablate"], param("Add the vector, or take its direction out")] = "add"
    when: Annotated[
        Probe | None, PlainValidator(_check_probe), param("Act only where this probe's condition holds")
    ] = None
    tokens: Annotated[
        Items[Index] | None,
        param("Act only on the new tokens from the first number up to the second", min_length=2, max_length=2),
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tokens and self.tokens[0] >= self.tokens[1]:
            refuse("tokens", "a start and a greater end, such as [0, 20]", list(self.tokens))
        if self.positions == "all" and (self.when or self.tokens):
            raise RequestError("positions", 'when and tokens choose among the new tokens, so positions cannot be "all"')

    @property
    def target(self) -> str | None:
        """The sentiment that it steers toward, if that is known."""
        known = (self.vector, self.mode) == (SENTIMENT, "add") and self.strength
        return ("positive" if self.strength > 0 else "negative") if known else None

    def term(self, scope: Scope, prompt_tokens: int) -> VectorTerm:
        """Returns the directions by layer, the strength and the first position, for the forward pass to apply."""
        vector, model = scope.assets.vector(self.vector), scope.assets.identity
        assert model  # or there would be no vector
        directions, strength = vector._axis if self.mode == "ablate" else vector._directions, self.strength
        if self.mode == "add" and strength < 0 and vector._opposite:
            directions, strength = vector._opposite, -strength
        layers = (
            tuple(directions) if self.layers is None else tuple(sorted({*resolve_layers(self.layers, model.layers)}))
        )
        if len(directions) == 1:  # a lone direction may act anywhere
            directions = dict.fromkeys(layers, *directions.values())
        if missing := set(layers) - directions.keys():
            message = f"the vector has no direction for block {min(missing)}, only for {list(directions)}"
            raise RequestError("layers", message)
        key = hashlib.sha256(vector._digest + repr((layers, self.mode, strength == self.strength)).encode()).digest()
        start, end = (
            (min(x, MAX_POSITION) + prompt_tokens - 1 for x in self.tokens)
            if self.tokens
            else (prompt_tokens - 1, math.inf)
        )
        span = 0 if self.positions == "all" else int(start), self.mode == "ablate", end
        probe = self.when.resolve(scope, prompt_tokens) if self.when else None
        return VectorTerm(key, {i: directions[i] for i in layers}, strength, *span, probe)
