"""The packaged sentiment vectors, which point toward positive."""

import functools
import shlex
from pathlib import Path

from tiltlm_engine.assets.heads.identity import ModelIdentity
from tiltlm_engine.assets.vectors.vector import Vector
from tiltlm_engine.base.errors import RequestError

FOLDER, NAME = Path(__file__).with_name("packaged"), "sentiment"


@functools.cache
def _packaged() -> list[Vector]:
    return [Vector.load(path) for path in sorted(FOLDER.glob("*.safetensors"))]


def packaged_vector(model: ModelIdentity) -> Vector | None:
    return next((own for own in _packaged() if own._identity and own._identity.matches(model)), None)


def sentiment_vector(model: ModelIdentity) -> Vector:
    if vector := packaged_vector(model):
        return vector
    command = f"tiltlm vector train toward=positive.txt away=negative.txt --model {shlex.quote(model.name)}"
    raise RequestError(
        "vector",
        f"no sentiment vector is packaged for {model.name}, only for {', '.join(str(x.model) for x in _packaged())}; "
        f"train one, and give it as the vector: {command} -o sentiment.safetensors",
    )
