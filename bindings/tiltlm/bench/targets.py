"""The targets of a load test: an engine in this process, or a running server with OpenAI's API.

Each has `random_prompt`, which returns one that no cache has seen, and `run`, which sends each request at its time.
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
from tiltlm_engine.base.errors import RequestError, TiltError, truncate
from tiltlm_engine.requests.request import Request

# Each is one token in the usual vocabularies, so a prompt needs no tokenizer.
WORDS = "the of and to in is for on with as by at from this that it was be are not one all new time year day way"
TIMEOUT = 600  # seconds of silence
REQUEST_ERRORS = OSError, http.client.HTTPException, ValueError, LookupError, TypeError, AttributeError


@dataclass(frozen=True)
class Arrival:
    seconds: float  # when to send it, from the start of the round
    fields: dict[str, Any]


@dataclass
class Outcome:
    chunk_times: list[float] = field(default_factory=list)  # seconds from the request's scheduled arrival
    prompt_tokens: int = 0
    output_tokens: int = 0
    error: str | None = None


@dataclass(frozen=True)
class Round:
    outcomes: list[Outcome]
    seconds: float


class EngineTarget:
    def __init__(self, engine: Engine) -> None:
        """Wraps an in-process engine for a load test, and lists the non-special tokens to draw prompts from."""
        self._engine, self._rng = engine, np.random.default_rng(0)
        self._token_ids = np.setdiff1d(np.arange(core_of(engine).vocabulary.size), engine.tokenizer.all_special_ids)
        core_of(engine).quota.fraction = 0.5  # as in a server, slow PPLM requests get half the batch, cache and time

    def random_prompt(self, tokens: int) -> list[int]:
        return self._rng.choice(self._token_ids, tokens).tolist()

    def run(self, arrivals: Sequence[Arrival]) -> Round:
        """Steps the engine, submits each request at its arrival time, and records when its chunks come."""
        engine, outcomes = self._engine, [Outcome() for _ in arrivals]
        waiting, running = deque(zip(arrivals, outcomes, strict=True)), dict[int, tuple[Arrival, Outcome]]()
        core_of(engine).reset_prefix_cache()
        started = time.perf_counter()
        while waiting or engine.has_work:
            if not engine.has_work:
                time.sleep(max(started + waiting[0][0].seconds - time.perf_counter(), 0))
            while waiting and started + waiting[0][0].seconds <= time.perf_counter():
                arrival, outcome = waiting.popleft()
                try:
                    running[engine.submit(Request.from_dict(arrival.fields))] = arrival, outcome
                except RequestError as error:
                    outcome.error = error.message
            chunks, now = engine.step(), time.perf_counter() - started
            for chunk in chunks:
                arrival, outcome = running[chunk.handle]
                outcome.chunk_times.append(now - arrival.seconds)
                if completion := chunk.completion:
                    outcome.prompt_tokens, outcome.output_tokens = completion.prompt_tokens, len(completion.token_ids)
                    outcome.error = completion.error.message if completion.error else None
        return Round(outcomes, time.perf_counter() - started)


class ServerTarget:
    def __init__(self, url: str, model: str | None) -> None:
        """Checks the server's `url`, which may end in /v1. With no `model`, uses the first that the server lists."""
        self._url, key = urllib.parse.urlsplit(url), os.environ.get("TILTLM_API_KEY", "").strip()
        if self._url.scheme not in ("http", "https") or not self._url.hostname or self._url.username:
            raise TiltError("--url takes an address such as http://127.0.0.1:8000, and TILTLM_API_KEY any key")
        self._headers = {"content-type": "application/json"} | ({"authorization": f"Bearer {key}"} if key else {})
        self._rng = random.Random()  # unseeded, or a server would know the prompts from the last run
        try:
            self.model = model or self._first_listed_model()
        except REQUEST_ERRORS as error:
            raise TiltError(f"cannot get a model's name from {url}: {error}") from None

    def random_prompt(self, tokens: int) -> str:
        return " ".join(self._rng.choices(WORDS.split(), k=tokens))

    def run(self, arrivals: Sequence[Arrival]) -> Round:
        """Sends each request at its arrival time, with a thread and a connection each, so none waits for another."""
        outcomes, threads, started = [Outcome() for _ in arrivals], [], time.perf_counter()
        for arrival, outcome in zip(arrivals, outcomes, strict=True):
            time.sleep(max(started + arrival.seconds - time.perf_counter(), 0))
            args = arrival.fields, started + arrival.seconds, outcome
            threads.append(threading.Thread(target=self._send, args=args, daemon=True))
            threads[-1].start()
        for thread in threads:
            thread.join()
        return Round(outcomes, time.perf_counter() - started)

    def _first_listed_model(self) -> str:
        with self._request("models", None) as reply:
            return json.load(reply)["data"][0]["id"]

    def _send(self, fields: dict[str, Any], scheduled: float, outcome: Outcome) -> None:
        """Streams one request, and fills `outcome` with its chunks' times and its token counts, or with its error."""
        body = fields | {"model": self.model, "stream": True, "stream_options": {"include_usage": True}}
        usage, finished = dict[str, int](), False
        try:
            with self._request("chat/completions" if "messages" in body else "completions", body) as reply:
                for line in (line[5:].strip() for line in reply if line.startswith(b"data:")):
                    now, event = time.perf_counter(), {} if line == b"[DONE]" else json.loads(line)
                    if event.get("error"):
                        raise ValueError(event["error"])
                    usage, [choice, *_] = event.get("usage") or usage, event.get("choices") or [None]
                    finished |= line == b"[DONE]" or bool(choice and choice.get("finish_reason"))
                    delta = (choice or {}).get("delta") or {}
                    if choice and not (delta.get("role") and not delta.get("content")):  # a role alone is no token
                        outcome.chunk_times.append(now - scheduled)
            if not (finished and outcome.chunk_times):
                raise ValueError("the stream broke off")
            outcome.prompt_tokens = usage.get("prompt_tokens", 0)
            outcome.output_tokens = usage.get("completion_tokens", len(outcome.chunk_times))
        except REQUEST_ERRORS as error:
            outcome.error = truncate(str(error) or type(error).__name__, 300)

    @contextlib.contextmanager
    def _request(self, route: str, body: Any) -> Iterator[http.client.HTTPResponse]:
        """Yields the response to a POST of `body` to /v1/`route`, or to a GET if there is no body."""
        connection_class = http.client.HTTPSConnection if self._url.scheme == "https" else http.client.HTTPConnection
        path = f"{self._url.path.rstrip('/').removesuffix('/v1')}/v1/{route}"
        with contextlib.closing(connection_class(self._url.netloc, timeout=TIMEOUT)) as connection:
            connection.request("POST" if body else "GET", path, body and json.dumps(body), self._headers)
            if (reply := connection.getresponse()).status != 200:
                raise ValueError(f"status {reply.status}: {reply.read(1000).decode(errors='replace')}")
            yield reply
