"""The handler of /v1/hidden_states, which returns blocks' outputs in the shape of OpenAI's list of embeddings."""

import asyncio
import base64
import math
from dataclasses import KW_ONLY, dataclass, replace
from typing import Annotated, Any, Literal

from starlette.responses import Response
from torch import Tensor

from tiltlm.async_engine import thread_of
from tiltlm.engine import core_of
from tiltlm.openai_api.parser import TENANT_FIELDS, check_model, parse_json_object, split_prompts, tenant_cache_salt
from tiltlm.server.collector import check_reply_size
from tiltlm.server.handler import Handler, json_response
from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.base.fields import Params, from_mapping, param
from tiltlm_engine.requests.prepared import PreparedRequest
from tiltlm_engine.requests.prompt_states import PromptStates
from tiltlm_engine.requests.request import Request, ServingLimits, hidden_states_request
from tiltlm_engine.requests.sampling_params import MAX_SAMPLES

NUMBER_BYTES = {"float": 22, "base64": 16 / 3}  # of JSON, for each float32


@dataclass(frozen=True)
class _Body(Params):
    _: KW_ONLY
    input: Annotated[Any, param("A text, token ids or a chat's turns, or a list of those")]
    layers: Annotated[Any, param("Blocks, from the end if negative. Left out: all")] = None
    pool: Annotated[Any, param("`mean` or `last`. Left out: each token's states")] = None
    encoding_format: Annotated[Literal["float", "base64"], param("Nested lists, or little-endian float32")] = "float"


class HiddenStatesHandler(Handler):
    async def _respond(self, data: bytearray) -> Response:
        state, (body, requests) = self._state, await self._parse(_parse_body, data, self._state.model)
        thread, states = thread_of(state.engine), list[PromptStates]()

        def admit(prepared: list[PreparedRequest]) -> None:
            states.extend(core_of(thread.engine).read_hidden_states(x, body.layers, body.pool) for x in prepared)
            size = math.ceil(sum(math.prod(x.shape) for x in states) * NUMBER_BYTES[body.encoding_format])
            check_reply_size(size, self._limits.max_reply, "input", "ask for fewer texts or layers, set pool")

        limits = ServingLimits(names_only=True, max_work=self._limits.max_work)
        with state.admit(len(requests)):
            async with thread.submit(requests, limits, admit) as stream:
                num_tokens = self._count_prompts(stream)
                async for chunks in stream:
                    if error := next((chunk.error for chunk in chunks if chunk.error), None):
                        raise error

            def reply() -> Response:
                entries = [_entry(i, x.layers, x.result(), body.encoding_format) for i, x in enumerate(states)]
                usage = {"prompt_tokens": num_tokens, "total_tokens": num_tokens}
                return json_response({"object": "list", "model": state.model, "data": entries, "usage": usage})

            return await asyncio.to_thread(reply)

    def _translate_error(self, error: RequestError) -> RequestError:
        return RequestError("input", error.message, error.code) if error.field in ("prompt", "messages") else error


def _parse_body(data: bytearray, model: str) -> tuple[_Body, list[Request]]:
    fields = parse_json_object(data)
    check_model(fields.pop("model", model), model, {})
    body = from_mapping(_Body, {name: value for name, value in fields.items() if name not in TENANT_FIELDS})
    if len(texts := split_prompts(body.input)) > MAX_SAMPLES:
        raise RequestError("input", f"input takes at most {MAX_SAMPLES:,} texts")
    salt = tenant_cache_salt(fields)
    return body, [replace(hidden_states_request(text), cache_salt=salt) for text in texts]


def _entry(index: int, layers: list[int], states: Tensor, encoding_format: str) -> dict[str, Any]:
    if encoding_format == "base64":
        data: Any = base64.b64encode(states.numpy().astype("<f4").tobytes()).decode()
    elif states.isfinite().all():
        data = states.tolist()
    else:
        raise RequestError("encoding_format", "the states have a number that JSON cannot hold; ask for base64")
    return {"object": "hidden_states", "index": index, "layers": layers, "shape": list(states.shape), "data": data}
