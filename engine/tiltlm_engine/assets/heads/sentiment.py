"""The packaged sentiment heads."""

import functools
import shlex
from pathlib import Path

from tiltlm_engine.assets.heads.head import Head, fits
from tiltlm_engine.assets.heads.identity import ModelIdentity
from tiltlm_engine.base.errors import RequestError

FOLDER = Path(__file__).with_name("packaged")
SENTIMENT_CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


@functools.cache
def _packaged() -> list[Head]:
    return [Head.load(path) for path in sorted(FOLDER.glob("*.safetensors"))]


def packaged_head(model: ModelIdentity) -> Head | None:
    return next((head for head in _packaged() if fits(head, model)), None)


def sentiment_head(model: ModelIdentity) -> Head:
    if head := packaged_head(model):
        return head
    command = f"tiltlm head train --classifier {SENTIMENT_CLASSIFIER} --model {shlex.quote(model.name)}"
    raise RequestError(
        "head",
        f"no sentiment head is packaged for {model.name}, only for {', '.join(str(x.model) for x in _packaged())}; "
        f"train one, and give it as the head: {command} -o head.safetensors",
    )
