"""Runs a real server on loopback, on a thread of this process, with controls that a test can block."""

import contextlib
import json
import socket
import threading
import urllib.error
import urllib.request
from dataclasses import dataclass, field

import openai
import uvicorn

import tiny
from http_load import until
from tiltlm import AsyncEngine, BiasControl, StepControl, corpus_from_texts, register_control
from tiltlm.server import create_app

GATES = {name: threading.Event() for name in ("step", "prepare", "reached")}


@register_control("held_step")
@dataclass(frozen=True)
class HeldStep(StepControl):
    """Takes 10 ms a step until the gate opens, so that its request outlasts whatever a test does meanwhile."""

    def adjust(self, logits, rows):
        GATES["step"].wait(0.01)
        return logits


@register_control("held_bias")
@dataclass(frozen=True)
class HeldBias(BiasControl):
    def bias_row(self, scope):
        GATES["reached"].set()
        assert GATES["prepare"].wait(60)
        return [0.0] * scope.vocabulary.size


LONG_REQUEST = {"prompt": "The", "max_tokens": 1000, "ignore_eos": True, "controls": [{"type": "held_step"}]}


def engine_with_assets(**options):
    return register_assets(tiny.engine(**options))


def register_assets(engine):
    engine.register("notes", corpus_from_texts([tiny.TEXT], tiny.tokenizer()))
    engine.register("mood", tiny.head())
    engine.register("calm", tiny.vector())
    engine.register("words", tiny.lexicon()[0])
    return engine


@dataclass
class LiveServer:
    port: int
    engine: AsyncEngine
    prefix: str = ""
    connections: set = field(default_factory=set)  # that the server holds open
    client: openai.OpenAI = field(init=False)

    def __post_init__(self):
        self.url = f"http://127.0.0.1:{self.port}{self.prefix}"
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)

    def fetch(self, path, body=None, headers=None):
        """Sends a GET, or a POST with `body`. Returns the status and the body, parsed if it is a JSON object."""
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        try:
            response = urllib.request.urlopen(urllib.request.Request(self.url + path, data, headers or {}))
        except urllib.error.HTTPError as error:
            response = error
        with response:
            text = response.read()
        return response.status, json.loads(text) if text.startswith(b"{") else text

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port))

    def wait_until_idle(self):
        until(lambda: not (self.engine.stats().running or self.engine.stats().waiting))
        assert self.engine.stats().cache_bytes_used == 0


@contextlib.contextmanager
def run_server(engine=None, parent_app=None, **options):
    """Runs a server during the block, and yields a `LiveServer`. With `parent_app`, it is mounted at /llm."""
    for gate in GATES.values():
        gate.clear()
    async_engine = AsyncEngine(engine or engine_with_assets())
    app = create_app(async_engine, model_name="tiny", **options)
    if parent_app:
        parent_app.mount("/llm", app)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(
            socket.SOL_SOCKET, socket.SO_SNDBUF, 4096
        )  # small, so that a stalled reader soon blocks writes
        server = uvicorn.Server(uvicorn.Config(parent_app or app, log_level="critical", timeout_graceful_shutdown=1))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield LiveServer(
                listener.getsockname()[1], async_engine, "/llm" if parent_app else "", server.server_state.connections
            )
        finally:
            GATES["step"].set()
            GATES["prepare"].set()
            server.should_exit = True
            thread.join()
            async_engine._stop()
