"""The routes."""

import contextlib
import os
import secrets
import time
from importlib.resources import files
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic_core import to_jsonable_python
from starlette.exceptions import HTTPException

from tiltlm.async_engine import AsyncEngine, thread_of
from tiltlm.engine import Engine, core_of
from tiltlm.openai_api.bodies import check_model
from tiltlm.server.access_log import AccessLog, facts_of
from tiltlm.server.exchange import Exchange, Service, error_response, json_response
from tiltlm.server.metrics import Metrics
from tiltlm.server_limits import Limits
from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.controls.builtin import PPLM, Constraint
from tiltlm_engine.requests.chat import has_chat
from tiltlm_engine.requests.request import Request as EngineRequest
from tiltlm_engine.requests.request import all_defaults

PAGE_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
POLICY = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:"
PAGE_HEADERS = {
    "content-security-policy": POLICY,
    "cache-control": "no-cache",  # or after an upgrade, old and new modules might meet
}


def create_app(
    engine: Engine | AsyncEngine,
    *,
    model_name: str | None = None,
    api_key: str | None = None,
    revision: str | None = None,
    ignore_tools: bool = False,
    **limits: Any,
) -> FastAPI:
    """An application to run or to mount. An `Engine` becomes its alone; an `AsyncEngine` can be shared.

    Clients can name only registered corpora, heads and lexicons. The key is by default `TILTLM_API_KEY`'s.
    `revision` is the model's, for the code that the page writes. `limits` are `max_queue`, `max_body`, `max_reply`,
    `max_work`, `timeout` and `stall_timeout`, as the flags of `tiltlm serve`.
    """
    bounds = Limits(**limits)
    shared = engine if isinstance(engine, AsyncEngine) else AsyncEngine(engine)
    core = core_of(thread_of(shared).engine)
    key = os.environ.get("TILTLM_API_KEY", "").strip() if api_key is None else api_key
    with contextlib.suppress(RequestError):  # the first reads the vocabulary, and would hold up the steps meanwhile
        core.prepare(EngineRequest([0], max_tokens=1, controls=[Constraint(regex="a")]))
    capacity = core.config.max_batch + bounds.max_queue
    service = Service(shared, model_name or core.name, bounds, Metrics(shared.stats), capacity, ignore_tools)
    page = {file.name: file.read_bytes() for file in (files("tiltlm.server") / "page").iterdir()}

    app = FastAPI(title="tiltlm", openapi_url=None)
    app.add_middleware(AccessLog)
    app.include_router(_guarded_routes(service, key, revision))

    @app.get("/page/{name}")
    async def page_file(name: str) -> Response:
        """The page needs no key, since its files hold nothing of the server's."""
        if name not in page or not (kind := PAGE_TYPES.get(name.rpartition(".")[2])):
            raise HTTPException(404)
        return Response(page[name], media_type=kind, headers=PAGE_HEADERS)

    @app.get("/")
    async def index() -> Response:
        return await page_file("index.html")

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health(request: Request) -> Response:
        if shared.failure:
            facts_of(request.scope)["outcome"] = shared.failure.code
            return json_response({"status": "failed", "error": shared.failure.message}, 503)
        return json_response({"status": "ok"})

    @app.exception_handler(RequestError)
    async def refused(request: Request, error: RequestError) -> Response:
        facts_of(request.scope)["outcome"] = error.code
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        facts_of(request.scope)["outcome"] = "unknown_route"
        response = error_response(RequestError(None, error.detail, "unknown_route"), error.status_code)
        response.headers.update(error.headers or {})
        return response

    return app


def _guarded_routes(service: Service, api_key: str, revision: str | None) -> APIRouter:
    async def authorise(request: Request) -> None:
        if request.headers.get("sec-fetch-site") == "cross-site":  # or any page that a user visits could post here
            raise RequestError(None, "a page on another site may not use this server", "cross_site")
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        key = given.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
        if api_key and not secrets.compare_digest(key, api_key.encode()):
            raise RequestError(None, "send the API key as 'Authorization: Bearer KEY'", "invalid_api_key")

    routes = APIRouter(dependencies=[Depends(authorise)])
    card = {"id": service.model, "object": "model", "created": int(time.time()), "owned_by": "tiltlm"}

    @routes.post("/v1/completions")
    async def complete() -> Response:
        return Exchange(service, chat=False)

    @routes.post("/v1/chat/completions")
    async def chat() -> Response:
        return Exchange(service, chat=True)

    @routes.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [card]})

    @routes.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        check_model(name, service.model)
        return json_response(card)

    @routes.get("/v1/assets")
    async def assets() -> Response:
        (thread := thread_of(service.engine)).check()
        return json_response({"model": service.model, "revision": revision, **_offers(thread.engine)})

    @routes.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return routes


def _offers(engine: Engine) -> dict[str, Any]:
    assets = core_of(engine).assets
    named = assets.registered()
    return {
        "corpora": [{"name": name, "sentences": corpus.sentences} for name, corpus in named["corpus"].items()],
        "heads": [{"name": name, "labels": list(head.labels)} for name, head in named["head"].items()],
        "lexicons": [{"name": name} for name in named["lexicon"]],
        "vectors": [{"name": name, "layers": vector.layers} for name, vector in named["vector"].items()],
        "defaults": to_jsonable_python(all_defaults(), inf_nan_mode="null"),  # a plug-in's may be infinite
        "request_fields": list(EngineRequest.__dataclass_fields__),
        "pplm_top_k": PPLM(label=0).top_k,
        "source": core_of(engine).name,
        "dtype": str(engine.dtype).removeprefix("torch."),
        "weights": core_of(engine).config.weights,
        "chat": has_chat(engine.tokenizer),
        "fast_path": engine.fast_path,
        "packaged_head": bool(assets.packaged("head")),
        "packaged_vector": bool(assets.packaged("vector")),
    }
