"""Ctrl-C at any point, several threads, and calls from within a step."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest

import tiny
from faults import check_pages, interrupted_after
from tiltlm import PPLM, LogitBias, Lookahead, Request, StepControl

SHARED = {"max_tokens": 4, "ignore_eos": True, "seed": 1}
REQUESTS = [
    Request(tiny.random_prompt(31), n=2, controls=[LogitBias({5: 3}, once=True)], **SHARED),
    Request(tiny.random_prompt(31) + [4], stop="zz", repetition_penalty=1.5, **SHARED),
    Request("The lake", num_beams=2, **SHARED),
    Request("The road", controls=[Lookahead(head=tiny.head(), label=0)], **SHARED),
    Request("The key", controls=[PPLM(token_ids=[5], iterations=1)], **SHARED),
]


@pytest.mark.parametrize(("family", "tries"), [("gpt2", 80), ("gemma", 20)])
def test_an_engine_is_whole_after_an_interrupt_inside_generate(family, tries):
    engine, threads = tiny.engine(family, cache_memory="1MB"), threading.active_count()
    requests = REQUESTS if engine.fast_path else REQUESTS[:3]
    right = engine.generate(requests)
    with interrupted_after(10**9) as left:
        engine.generate(requests)
    for point in random.Random(0).sample(range(int(0.95 * (10**9 - left[0]))), tries):
        with interrupted_after(point):
            engine.generate(requests)
            pytest.fail("it was not interrupted")
        check_pages(engine)
        assert not engine.has_work and engine.stats().cache_bytes_used == 0 and threading.active_count() == threads
        with ThreadPoolExecutor(1) as other:  # which would hang on a lock that was left held
            assert other.submit(engine.generate, requests).result(60) == right


def test_threads_take_turns_at_one_engine():
    engine = tiny.engine(cache_memory=40 * tiny.PAGE_BYTES)
    requests = [Request(tiny.random_prompt(20)[: 5 + k % 16], seed=k, max_tokens=9 + k, n=1 + k % 2) for k in range(40)]

    def texts(request):
        if request.seed % 4:
            return [completion.text for completion in engine.generate(request)]
        return ["".join(chunk.text for chunk in engine.stream(request))]

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(texts, requests))
    assert together == list(map(texts, requests)) and engine.stats().cache_bytes_used == 0


@dataclass(frozen=True)
class Calls(StepControl):
    work: object

    def adjust(self, logits, rows):
        self.work()
        return logits


def test_a_stream_that_is_closed_within_a_step_is_cancelled_after_it():
    """The garbage collector may close one at any moment."""
    engine = tiny.engine()
    stream = engine.stream("The road", max_tokens=500, ignore_eos=True)
    next(stream)
    [completion] = engine.generate("The lake", controls=[Calls(stream.close)], **SHARED)
    assert completion.token_ids == engine.generate("The lake", **SHARED)[0].token_ids and not engine.has_work


def test_a_control_that_generates_with_its_own_engine_fails_alone():
    engine = tiny.engine()
    bad, good = engine.generate([Request("A", controls=[Calls(lambda: engine.generate("B"))]), Request("C")])
    assert "engine that is running it" in bad.error.message and not good.error
    assert not engine.has_work
