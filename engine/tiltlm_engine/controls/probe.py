"""The `Probe` control: reads a block's output along one direction, or the text through a classifier head."""

import hashlib
import math
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Literal

from tiltlm_engine.assets.registry import HeadSource, VectorSource
from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.base.fields import Flag, Integer, Number, param
from tiltlm_engine.controls.base import Label, Scope, VectorControl, register_control, resolve_layers
from tiltlm_engine.models.steering import ProbeTerm, VectorTerm


@register_control("probe")
@dataclass(frozen=True)
class Probe(VectorControl):
    """Reads d̂ · h for each new token, where h is a block's output at the position from which it is drawn."""

    vector: Annotated[VectorSource | None, param("As `Steer`'s. Only its direction counts, and not its length")] = None
    _: KW_ONLY
    layer: Annotated[Integer | None, param("A block, from the end if negative. Left out: the vector's only one")] = None
    head: Annotated[HeadSource | None, param("In place of `vector`. With only a `label`: the packaged one")] = None
    label: Annotated[Label, param("The head's class, whose probability is the reading")] = None
    pool: Annotated[Literal["token", "mean", "prompt"], param("What `above` and `below` are compared with")] = "token"
    above: Annotated[Number | None, param("The condition holds above this")] = None
    below: Annotated[Number | None, param("The condition holds below this")] = None
    stop: Annotated[Flag, param("End the sample where the condition holds")] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.vector is None) == (self.head is None and self.label is None):
            raise RequestError("vector", "Probe takes either a vector, or a head and its label")
        if self.vector is None and self.layer is not None:
            raise RequestError("layer", "a head reads the final hidden states, so its probe takes no layer")
        if self.stop and not self.has_threshold:
            raise RequestError("stop", "stop needs a threshold: above or below")
        if self.above is not None and self.below is not None and self.above >= self.below:
            raise RequestError("below", f"no reading is both above {self.above:g} and below {self.below:g}")

    @property
    def has_threshold(self) -> bool:
        return self.above is not None or self.below is not None

    def term(self, scope: Scope, prompt_tokens: int) -> VectorTerm:
        return VectorTerm(b"", {}, 0, prompt_tokens - 1, False, probe=self.resolve(scope, prompt_tokens))

    def resolve(self, scope: Scope, prompt_tokens: int) -> ProbeTerm:
        bounds = -math.inf if self.above is None else self.above, math.inf if self.below is None else self.below
        settings = self.pool, *bounds, self.stop, prompt_tokens, prompt_tokens - 1
        if self.vector is None:
            if not (model := scope.assets.native_model):
                raise RequestError("head", "a probe can read through a head only on the fast path; give it a vector")
            target = scope.assets.head_target(self.head, self.label)
            key = hashlib.sha256(target.head.weight.numpy().tobytes() + target.head.bias.numpy().tobytes()).digest()
            return ProbeTerm(key + repr(target.index).encode(), model.layers, None, target, *settings)
        vector, model = scope.assets.vector(self.vector), scope.assets.identity
        assert model  # or there would be no vector
        if self.layer is None and len(vector.layers) > 1:
            raise RequestError("layer", f"Probe needs a layer, as the vector has directions for blocks {vector.layers}")
        [layer] = vector.layers if self.layer is None else resolve_layers([self.layer], model.layers, "layer")
        if (direction := vector._axis.get(layer if vector.layers[1:] else vector.layers[0])) is None:
            raise RequestError("layer", f"the vector has no direction for block {layer}, only for {vector.layers}")
        if not direction.any():
            raise RequestError("vector", f"the vector is all zeros at block {layer}, so it has no direction to read")
        return ProbeTerm(b"probe" + vector._digest + repr(layer).encode(), layer, direction, None, *settings)
