"""Serves the page's files. They need no key, since they hold nothing of the server's."""

from importlib.resources import files

from fastapi import APIRouter, HTTPException, Response

TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
POLICY = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:"
HEADERS = {
    "content-security-policy": POLICY,
    "cache-control": "no-cache",  # or after an upgrade, old and new modules might meet
}


def page_routes() -> APIRouter:
    routes, held = APIRouter(), {own.name: own.read_bytes() for own in (files("tiltlm.server") / "page").iterdir()}

    @routes.get("/page/{name}")
    async def part(name: str) -> Response:
        if name not in held or not (kind := TYPES.get(name.rpartition(".")[2])):
            raise HTTPException(404)
        return Response(held[name], media_type=kind, headers=HEADERS)

    @routes.get("/")
    async def index() -> Response:
        return await part("index.html")

    return routes
