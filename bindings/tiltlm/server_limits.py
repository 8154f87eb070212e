"""The server's size and time limits. The CLI reads them too, so this imports nothing from the `serve` extra."""

from dataclasses import dataclass
from typing import Annotated

from tiltlm_engine.base.fields import Index, Integer, Number, Params, param
from tiltlm_engine.base.files import MAX_LINE


@dataclass(frozen=True, kw_only=True)
class Limits(Params):
    max_queue: Annotated[Index, param("Samples that may wait beyond a full batch. More get 429")] = 1024
    max_body: Annotated[Integer, param("Bytes in a body. More get 413", ge=1, le=MAX_LINE)] = MAX_LINE
    max_reply: Annotated[Integer, param("Bytes that a reply may come to, by an estimate", ge=1)] = 1 << 25
    max_work: Annotated[Integer | None, param("Token passes that one request may need. Left out: any", ge=1)] = None
    timeout: Annotated[Number, param("Seconds for a request, its wait included", gt=0, le=1e9)] = 600.0
    stall_timeout: Annotated[Number, param("Seconds for which a reader may take nothing", gt=0, le=1e9)] = 30.0
