"""The server's FastAPI application and its routes."""

import contextlib
import os
import secrets
import time
from collections.abc import Mapping
from importlib.resources import files
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic_core import to_jsonable_python
from starlette.exceptions import HTTPException

from tiltlm.args import ServerLimits
from tiltlm.async_engine import AsyncEngine, thread_of
from tiltlm.engine import Engine, core_of
from tiltlm.openai_api.parser import check_model
from tiltlm.presets import Preset, Presets
from tiltlm.server.access_log import AccessLogMiddleware, log_fields
from tiltlm.server.handler import CompletionHandler, ServerState, error_response, json_response
from tiltlm.server.hidden_states import HiddenStatesHandler
from tiltlm.server.metrics import Metrics
from tiltlm_engine.assets.traits import SENTIMENT
from tiltlm_engine.base.errors import RequestError, TiltError
from tiltlm_engine.chat.template import has_chat
from tiltlm_engine.controls.builtin import PPLM, Constraint
from tiltlm_engine.requests.request import Request as EngineRequest
from tiltlm_engine.requests.request import all_defaults

PAGE_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
CONTENT_POLICY = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:"
PAGE_HEADERS = {
    "content-security-policy": CONTENT_POLICY,
    "cache-control": "no-cache",  # or after an upgrade, old and new modules might meet
}


def create_app(
    engine: Engine | AsyncEngine,
    *,
    model_name: str | None = None,
    api_key: str | None = None,
    revision: str | None = None,
    ignore_tools: bool = False,
    hidden_states: bool = False,
    presets: Mapping[str, Preset | str | os.PathLike[str]] | None = None,
    **limits: Any,
) -> FastAPI:
    """Returns an application to run or to mount. It takes over an `Engine`, and can share an `AsyncEngine`.

    Clients can name only registered assets and classifiers. The key is by default `TILTLM_API_KEY`'s.
    `hidden_states` adds /v1/hidden_states.
    `presets` has a `Preset` or its file for each name that clients can choose as their model.
    `revision` is the model's Hugging Face revision, which the web page puts in its code examples. `limits` are
    `max_queue`, `max_body`, `max_reply`, `max_work` (the tokens that one request may run through the model),
    `timeout` and `stall_timeout`, as the flags of `tiltlm serve`.
    """
    server_limits = ServerLimits(**limits)
    async_engine = engine if isinstance(engine, AsyncEngine) else AsyncEngine(engine)
    core = core_of(thread_of(async_engine).engine)
    key = os.environ.get("TILTLM_API_KEY", "").strip() if api_key is None else api_key
    with contextlib.suppress(RequestError):  # the first constraint indexes the vocabulary, which would stall steps
        core.prepare(EngineRequest([0], max_tokens=1, controls=[Constraint(regex="a")]))
    capacity = core.config.max_batch + server_limits.max_queue
    metrics = Metrics(async_engine.stats)
    if not isinstance(presets, Presets):
        presets = Presets(presets or {}, thread_of(async_engine).engine)
    if (model := model_name or core.name) in presets:
        raise TiltError(f"a preset and the model are both named {model!r}; give one of them another name")
    state = ServerState(async_engine, model, presets, server_limits, metrics, capacity, ignore_tools)
    page = {file.name: file.read_bytes() for file in (files("tiltlm.server") / "page").iterdir()}

    app = FastAPI(title="tiltlm", openapi_url=None)
    app.add_middleware(AccessLogMiddleware)
    app.include_router(_authenticated_routes(state, key, revision, hidden_states))

    @app.get("/page/{name}")
    async def page_file(name: str) -> Response:
        """Serves one of the web page's static files. They need no API key, since they hold no server data."""
        if name not in page or not (media_type := PAGE_TYPES.get(name.rpartition(".")[2])):
            raise HTTPException(404)
        return Response(page[name], media_type=media_type, headers=PAGE_HEADERS)

    @app.get("/")
    async def index() -> Response:
        return await page_file("index.html")

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health(request: Request) -> Response:
        if async_engine.failure:
            log_fields(request.scope)["outcome"] = async_engine.failure.code
            return json_response({"status": "failed", "error": async_engine.failure.message}, 503)
        return json_response({"status": "ok"})

    @app.exception_handler(RequestError)
    async def handle_request_error(request: Request, error: RequestError) -> Response:
        log_fields(request.scope)["outcome"] = error.code
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def handle_unknown_route(request: Request, error: HTTPException) -> Response:
        log_fields(request.scope)["outcome"] = "unknown_route"
        response = error_response(RequestError(None, error.detail, "unknown_route"), error.status_code)
        response.headers.update(error.headers or {})
        return response

    return app


def _authenticated_routes(state: ServerState, api_key: str, revision: str | None, hidden_states: bool) -> APIRouter:
    async def authorise(request: Request) -> None:
        if request.headers.get("sec-fetch-site") == "cross-site":  # or any page that a user visits could post here
            raise RequestError(None, "a page on another site may not use this server", "cross_site")
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        key = token.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
        if api_key and not secrets.compare_digest(key, api_key.encode()):
            raise RequestError(None, "send the API key as 'Authorization: Bearer KEY'", "invalid_api_key")

    routes = APIRouter(dependencies=[Depends(authorise)])
    created = int(time.time())

    def model_card(name: str) -> dict[str, Any]:
        card = {"id": name, "object": "model", "created": created, "owned_by": "tiltlm"}
        return card if name == state.model else card | {"parent": state.model}  # as vLLM marks an adapter

    @routes.post("/v1/completions")
    async def create_completion() -> Response:
        return CompletionHandler(state, "/v1/completions")

    @routes.post("/v1/chat/completions")
    async def create_chat_completion() -> Response:
        return CompletionHandler(state, "/v1/chat/completions")

    @routes.post("/v1/responses")
    async def create_response() -> Response:
        return CompletionHandler(state, "/v1/responses")

    @routes.post("/v1/hidden_states")
    async def read_hidden_states() -> Response:
        if not hidden_states:  # from which a client could copy the model's embeddings
            raise HTTPException(404, "this server gives hidden states only if it is started with --hidden-states")
        return HiddenStatesHandler(state)

    @routes.api_route("/v1/responses/{rest:path}", methods=["GET", "POST", "DELETE"])
    @routes.api_route("/v1/conversations{rest:path}", methods=["GET", "POST", "DELETE"])
    async def refuse_stored_state(request: Request) -> Response:
        route = f"{request.method} {request.url.path}"
        raise HTTPException(404, f"{route} is not supported by this server, which stores no response or conversation")

    @routes.get("/v1/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": list(map(model_card, [state.model, *state.presets]))})

    @routes.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> Response:
        check_model(name, state.model, state.presets)
        return json_response(model_card(name))

    @routes.get("/v1/assets")
    async def list_assets() -> Response:
        (thread := thread_of(state.engine)).raise_if_stopped()
        served = {"model": state.model, "revision": revision, "presets": [{"name": name} for name in state.presets]}
        return json_response({**served, **_describe_engine(thread.engine)})

    @routes.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(state.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return routes


def _describe_engine(engine: Engine) -> dict[str, Any]:
    """Returns what /v1/assets reports: the registered assets, the defaults and the model's capabilities."""
    core = core_of(engine)
    registered = core.assets.registered()
    return {
        "corpora": [{"name": name, "sentences": corpus.sentences} for name, corpus in registered["corpus"].items()],
        "heads": [{"name": name, "labels": list(head.labels)} for name, head in registered["head"].items()],
        "lexicons": [{"name": name} for name in registered["lexicon"]],
        "vectors": [{"name": name, "layers": vector.layers} for name, vector in registered["vector"].items()],
        "classifiers": [{"name": name, "labels": x.labels} for name, x in core.classifiers.registered.items()],
        "defaults": to_jsonable_python(all_defaults(), inf_nan_mode="null"),  # a plug-in's may be infinite
        "request_fields": list(EngineRequest.__dataclass_fields__),
        "pplm_top_k": PPLM(label=0).top_k,
        "source": core.name,
        "dtype": str(engine.dtype).removeprefix("torch."),
        "weights": core.config.weights,
        "chat": has_chat(engine.tokenizer),
        "fast_path": engine.fast_path,
        "packaged_head": bool(core.assets.packaged("head")),
        "packaged_vector": bool(core.assets.traits and core.assets.traits.ready(SENTIMENT)),
    }
