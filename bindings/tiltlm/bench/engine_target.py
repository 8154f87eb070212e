"""Puts load on an engine in this process."""

import time
from collections import deque
from collections.abc import Sequence

import numpy as np

from tiltlm.bench.serving import Outcome, Round
from tiltlm.bench.traffic import Arrival
from tiltlm.engine import Engine, core_of
from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.requests.request import Request


class EngineTarget:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._draw = engine, np.random.default_rng(0)
        self._ordinary = np.setdiff1d(np.arange(core_of(engine).vocabulary.size), engine.tokenizer.all_special_ids)
        core_of(engine).share.fraction = 0.5  # PPLM's, as in a server

    def prompt(self, tokens: int) -> list[int]:
        return self._draw.choice(self._ordinary, tokens).tolist()

    def run(self, arrivals: Sequence[Arrival]) -> Round:
        engine, outcomes = self._engine, [Outcome() for _ in arrivals]
        waiting, running = deque(zip(arrivals, outcomes, strict=True)), dict[int, tuple[Arrival, Outcome]]()
        core_of(engine).clear_cache()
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
