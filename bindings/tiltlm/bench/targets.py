"""What load is put on: an engine in this process, or a running server that speaks OpenAI's API.

Each has `prompt`, which gives a random one that no cache has seen, and `run`, which sends requests as they fall due.
"""

import contextlib
import http.client
import json
import os
import random
import threading
import time
import urllib.parse
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tiltlm.engine import Engine, core_of
from tiltlm_engine.base.errors import RequestError, TiltError, shortened
from tiltlm_engine.requests.request import Request

# Each is one token in the usual vocabularies, so a prompt needs no tokenizer.
WORDS = "the of and to in is for on with as by at from this that it was be are not one all new time year day way"
TIMEOUT = 600  # seconds of silence
FAULTS = OSError, http.client.HTTPException, ValueError, LookupError, TypeError, AttributeError


@dataclass(frozen=True)
class Arrival:
    due: float  # seconds from the start
    fields: dict[str, Any]


@dataclass
class Outcome:
    chunks: list[float] = field(default_factory=list)  # when each came, in seconds from when its request was due
    prompt_tokens: int = 0
    output_tokens: int = 0
    error: str | None = None


@dataclass(frozen=True)
class Round:
    outcomes: list[Outcome]
    seconds: float


class EngineTarget:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._draw = engine, np.random.default_rng(0)
        self._ordinary = np.setdiff1d(np.arange(core_of(engine).vocabulary.size), engine.tokenizer.all_special_ids)
        core_of(engine).quota.fraction = 0.5  # PPLM's, as in a server

    def prompt(self, tokens: int) -> list[int]:
        return self._draw.choice(self._ordinary, tokens).tolist()

    def run(self, arrivals: Sequence[Arrival]) -> Round:
        engine, outcomes = self._engine, [Outcome() for _ in arrivals]
        waiting, running = deque(zip(arrivals, outcomes, strict=True)), dict[int, tuple[Arrival, Outcome]]()
        core_of(engine).reset_prefix_cache()
        started = time.perf_counter()
        while waiting or engine.has_work:
            if not engine.has_work:
                time.sleep(max(started + waiting[0][0].due - time.perf_counter(), 0))
            while waiting and started + waiting[0][0].due <= time.perf_counter():
                arrival, outcome = waiting.popleft()
                try:
                    running[engine.submit(Request.from_dict(arrival.fields))] = arrival, outcome
                except RequestError as error:
                    outcome.error = error.message
            chunks, now = engine.step(), time.perf_counter() - started
            for chunk in chunks:
                arrival, outcome = running[chunk.handle]
                outcome.chunks.append(now - arrival.due)
                if ended := chunk.completion:
                    outcome.prompt_tokens, outcome.output_tokens = ended.prompt_tokens, len(ended.token_ids)
                    outcome.error = ended.error.message if ended.error else None
        return Round(outcomes, time.perf_counter() - started)


class ServerTarget:
    def __init__(self, url: str, model: str | None) -> None:
        """`url` may end in /v1. With no `model`, it is the first that the server lists."""
        self._url, key = urllib.parse.urlsplit(url), os.environ.get("TILTLM_API_KEY", "").strip()
        if self._url.scheme not in ("http", "https") or not self._url.hostname or self._url.username:
            raise TiltError("--url takes an address such as http://127.0.0.1:8000, and TILTLM_API_KEY any key")
        self._headers = {"content-type": "application/json"} | ({"authorization": f"Bearer {key}"} if key else {})
        self._draw = random.Random()  # unseeded, or a server would know the prompts from the last run
        try:
            self.model = model or self._listed_model()
        except FAULTS as error:
            raise TiltError(f"cannot get a model's name from {url}: {error}") from None

    def prompt(self, tokens: int) -> str:
        return " ".join(self._draw.choices(WORDS.split(), k=tokens))

    def run(self, arrivals: Sequence[Arrival]) -> Round:
        """Each request has a thread and a connection, so none waits for another's answer."""
        outcomes, threads, started = [Outcome() for _ in arrivals], [], time.perf_counter()
        for arrival, outcome in zip(arrivals, outcomes, strict=True):
            time.sleep(max(started + arrival.due - time.perf_counter(), 0))
            given = arrival.fields, started + arrival.due, outcome
            threads.append(threading.Thread(target=self._send, args=given, daemon=True))
            threads[-1].start()
        for thread in threads:
            thread.join()
        return Round(outcomes, time.perf_counter() - started)

    def _listed_model(self) -> str:
        with self._asking("models", None) as reply:
            return json.load(reply)["data"][0]["id"]

    def _send(self, fields: dict[str, Any], due: float, outcome: Outcome) -> None:
        body = fields | {"model": self.model, "stream": True, "stream_options": {"include_usage": True}}
        usage, ended = dict[str, int](), False
        try:
            with self._asking("chat/completions" if "messages" in body else "completions", body) as reply:
                for line in (line[5:].strip() for line in reply if line.startswith(b"data:")):
                    now, event = time.perf_counter(), {} if line == b"[DONE]" else json.loads(line)
                    if event.get("error"):
                        raise ValueError(event["error"])
                    usage, [choice, *_] = event.get("usage") or usage, event.get("choices") or [None]
                    ended |= line == b"[DONE]" or bool(choice and choice.get("finish_reason"))
                    delta = (choice or {}).get("delta") or {}
                    if choice and not (delta.get("role") and not delta.get("content")):  # a role alone is no token
                        outcome.chunks.append(now - due)
            if not (ended and outcome.chunks):
                raise ValueError("the stream broke off")
            outcome.prompt_tokens = usage.get("prompt_tokens", 0)
            outcome.output_tokens = usage.get("completion_tokens", len(outcome.chunks))
        except FAULTS as error:
            outcome.error = shortened(str(error) or type(error).__name__, 300)

    @contextlib.contextmanager
    def _asking(self, route: str, body: Any) -> Iterator[http.client.HTTPResponse]:
        kind = http.client.HTTPSConnection if self._url.scheme == "https" else http.client.HTTPConnection
        path = f"{self._url.path.rstrip('/').removesuffix('/v1')}/v1/{route}"
        with contextlib.closing(kind(self._url.netloc, timeout=TIMEOUT)) as connection:
            connection.request("POST" if body else "GET", path, body and json.dumps(body), self._headers)
            if (reply := connection.getresponse()).status != 200:
                raise ValueError(f"status {reply.status}: {reply.read(1000).decode(errors='replace')}")
            yield reply
