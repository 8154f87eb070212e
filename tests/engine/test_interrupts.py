"""Ctrl-C at any point, concurrent threads, and re-entrant calls from within a step."""

import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
import torch

import tiny
from faults import check_blocks, interrupted_after
from tiltlm import PPLM, LogitBias, Lookahead, Request, StepControl

SLOW = pytest.mark.slow
FIELDS = {"max_tokens": 4, "ignore_eos": True, "seed": 1}
REQUESTS = [
    Request(tiny.random_prompt(31), n=2, controls=[LogitBias({5: 3}, once=True)], **FIELDS),
    Request(tiny.random_prompt(31) + [4], stop="zz", repetition_penalty=1.5, **FIELDS),
    Request("The lake", num_beams=2, **FIELDS),
    Request("The road", controls=[Lookahead(head=tiny.head(), label=0)], **FIELDS),
    Request("The key", controls=[PPLM(token_ids=[5], iterations=1)], **FIELDS),
]


@pytest.mark.parametrize(
    ("family", "tries"),
    [("gpt2", 8), ("gemma", 3), pytest.param("gpt2", 80, marks=SLOW), pytest.param("gemma", 20, marks=SLOW)],
)
def test_an_engine_still_works_after_an_interrupt_inside_generate(family, tries):
    engine, threads = tiny.engine(family, cache_memory="1MB"), threading.active_count()
    requests = REQUESTS if engine.fast_path else REQUESTS[:3]
    engine.generate(requests)  # a shape is recorded at its second use, which makes many more calls
    expected = engine.generate(requests)
    with interrupted_after(10**9) as remaining:
        engine.generate(requests)
    for point in random.Random(0).sample(range(int(0.95 * (10**9 - remaining[0]))), tries):
        with interrupted_after(point):
            engine.generate(requests)
            pytest.fail("it was not interrupted")
        assert not torch.is_inference_mode_enabled()
        check_blocks(engine)
        assert not engine.has_work and engine.stats().cache_bytes_used == 0 and threading.active_count() == threads
        with ThreadPoolExecutor(1) as pool:  # which would hang on a lock that was left held
            assert pool.submit(engine.generate, requests).result(60) == expected


def test_concurrent_threads_get_the_same_text_as_serial_calls():
    engine = tiny.engine(cache_memory=40 * tiny.BLOCK_BYTES)
    requests = [Request(tiny.random_prompt(20)[: 5 + k % 16], seed=k, max_tokens=9 + k, n=1 + k % 2) for k in range(40)]

    def texts(request):
        if request.seed % 4:
            return [completion.text for completion in engine.generate(request)]
        return ["".join(chunk.text for chunk in engine.stream(request))]

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(texts, requests))
    assert together == list(map(texts, requests)) and engine.stats().cache_bytes_used == 0


@dataclass(frozen=True)
class CallbackControl(StepControl):
    callback: object

    def adjust(self, logits, rows):
        self.callback()
        return logits


def test_a_stream_that_is_closed_within_a_step_is_cancelled_after_it():
    """The garbage collector may close one at any moment."""
    engine = tiny.engine()
    stream = engine.stream("The road", max_tokens=500, ignore_eos=True)
    next(stream)
    [completion] = engine.generate("The lake", controls=[CallbackControl(stream.close)], **FIELDS)
    assert completion.token_ids == engine.generate("The lake", **FIELDS)[0].token_ids and not engine.has_work


def test_a_control_that_reenters_its_engine_fails_only_its_request():
    engine = tiny.engine()
    bad, good = engine.generate([Request("A", controls=[CallbackControl(lambda: engine.generate("B"))]), Request("C")])
    assert "engine that is running it" in bad.error.message and not good.error
    assert not engine.has_work


@pytest.fixture
def set_sigint_handler():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda handler: signal.signal(signal.SIGINT, handler)
    signal.signal(signal.SIGINT, before)


def send_sigint():
    signal.raise_signal(signal.SIGINT)


def test_ctrl_c_ends_generate_after_the_running_step_and_keeps_the_prefix_cache(set_sigint_handler):
    engine, prompt = tiny.engine(), tiny.random_prompt(40)
    with pytest.raises(KeyboardInterrupt):
        engine.generate(prompt, max_tokens=500, ignore_eos=True, controls=[CallbackControl(send_sigint)])
    assert engine.stats().generated_tokens == 1 and not engine.has_work
    assert engine.generate(prompt)[0].cached_tokens == 32


def test_a_users_handler_runs_once_for_each_signal_and_between_steps(set_sigint_handler):
    engine, seen = tiny.engine(), []

    def handler(number, frame):
        seen.append((number, engine.stats().generated_tokens))

    set_sigint_handler(handler)
    [completion] = engine.generate("The lake", controls=[CallbackControl(send_sigint)], **FIELDS)
    assert seen == [(signal.SIGINT, count) for count in (1, 2, 3, 4)] and len(completion.token_ids) == 4
    assert signal.getsignal(signal.SIGINT) is handler


def test_an_ignored_sigint_stays_ignored(set_sigint_handler):
    set_sigint_handler(signal.SIG_IGN)
    assert len(tiny.engine().generate("The lake", controls=[CallbackControl(send_sigint)], **FIELDS)[0].token_ids) == 4
    assert signal.getsignal(signal.SIGINT) is signal.SIG_IGN


def test_a_second_ctrl_c_interrupts_a_control_that_hangs(set_sigint_handler):
    engine, sent = tiny.engine(), []

    def hang():
        for _ in range(100):
            sent.append(1)
            send_sigint()

    with pytest.raises(KeyboardInterrupt):
        engine.generate("The lake", controls=[CallbackControl(hang)])
    assert len(sent) == 2 and not engine.has_work and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert engine.generate(REQUESTS) == tiny.engine().generate(REQUESTS)


def test_a_step_sets_the_handler_twice_on_the_main_thread_and_never_on_another(set_sigint_handler, monkeypatch):
    engine, calls, install = tiny.engine(), [], signal.signal
    engine.submit(Request("The lake", **FIELDS))
    monkeypatch.setattr(signal, "signal", lambda *args: calls.append(1) or install(*args))
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(engine.step).result() and not calls
    assert engine.step() and len(calls) == 2


@dataclass(frozen=True)
class RaisesOnce(StepControl):
    method: str
    errors: list

    def adjust(self, logits, rows):
        self._maybe_raise("adjust", len(rows[0].output_ids))
        return logits

    def start(self, scope):
        return 0

    def advance(self, count, token):
        self._maybe_raise("advance", count)
        return count + 1

    def _maybe_raise(self, method, count):
        """Raises the queued error, once, when the configured method runs after two output tokens."""
        if (method, count) == (self.method, 2) and self.errors:
            raise self.errors.pop()


@pytest.mark.parametrize("family", ["gpt2", "gemma"])
@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize("method", ["adjust", "advance"])
@pytest.mark.parametrize("error", [KeyboardInterrupt, SystemExit])
def test_other_requests_survive_a_control_that_raises_an_exit(error, method, beams, family):
    engine, chunks, interrupts = tiny.engine(family), [], 0
    others = [Request("The road", **FIELDS | {"max_tokens": count}, logprobs=0) for count in (3, 9)]
    raising = engine.submit(Request("A", num_beams=beams, controls=[RaisesOnce(method, [error()])], **FIELDS))
    handles = list(map(engine.submit, others))
    while engine.has_work:
        try:
            chunks += engine.step()
        except KeyboardInterrupt:
            interrupts += 1
    last = {chunk.handle: chunk for chunk in chunks}
    assert (interrupts, last[raising].finish_reason) == ((1, "length") if error is KeyboardInterrupt else (0, "error"))
    for handle, expected in zip(handles, engine.generate(others), strict=True):
        assert [token for chunk in chunks if chunk.handle == handle for token in chunk.token_ids] == expected.token_ids
        assert last[handle].completion.text == expected.text
        assert last[handle].completion.token_logprobs == pytest.approx(expected.token_logprobs, abs=1e-4)
    check_blocks(engine)


def test_a_stream_may_be_collected_on_a_thread_that_the_step_waits_for():
    """The transformers runner runs the model on a separate thread, where the garbage collector may run too."""
    model, streams, finished = tiny.model("gemma"), [], threading.Event()

    def collect(*_):
        if len(streams) == 2:
            streams.clear()

    model.lm_head.register_forward_hook(collect)
    engine = tiny.engine_for(model)
    streams.append(engine.stream("The road", max_tokens=500, ignore_eos=True))
    next(streams[0])
    streams.append(None)
    threading.Thread(target=lambda: (engine.step(), finished.set()), daemon=True).start()
    assert finished.wait(20) and not engine.has_work
