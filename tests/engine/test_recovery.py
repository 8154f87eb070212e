"""What follows when a pass of the model raises, in each front end."""

import asyncio

import pytest

import tiny
from faults import failing, run_out_of_memory
from tiltlm import AsyncEngine, Request, RequestError
from tiltlm_engine.models.decoder import CausalLM

REQUESTS = [
    Request(tiny.random_prompt(9, k), id=k, seed=k, max_tokens=6, ignore_eos=True, num_beams=1 + (k == 4))
    for k in range(8)
]


def generated(engine):
    return engine.generate(REQUESTS)


def stepped(engine):
    for request in REQUESTS:
        engine.submit(request)
    return sorted((chunk.completion for chunk in tiny.drain(engine) if chunk.completion), key=lambda own: own.id)


def awaited(engine):
    async def main():
        async with AsyncEngine(engine) as shared:
            return await shared.generate(REQUESTS)

    return asyncio.run(main())


def texts(completions):
    return [(own.id, own.token_ids, own.text) for own in completions]


everywhere = pytest.mark.parametrize(
    ("family", "front_end"), [("gpt2", generated), ("gpt2", stepped), ("gpt2", awaited), ("gemma", generated)]
)


@everywhere
def test_running_out_of_memory_shrinks_the_batch(family, front_end, caplog):
    engine = tiny.engine(family)
    with failing(engine, lambda rows: len(rows) > 2 and run_out_of_memory()):
        assert texts(front_end(engine)) == texts(generated(tiny.engine(family)))
    assert "memory ran out; going on with" in caplog.text


@everywhere
@pytest.mark.parametrize(("fault", "code"), [(lambda: 1 / 0, "model_failed"), (run_out_of_memory, "out_of_memory")])
def test_only_the_requests_that_fail_alone_are_failed(family, front_end, fault, code):
    engine, right = tiny.engine(family), generated(tiny.engine(family))

    def spoil(rows):
        ids = [request.id for request in rows]
        if 1 in ids or ids.count(4) > 1:  # a search, and not at its first step
            fault()

    with failing(engine, spoil):
        results = front_end(engine)
    assert [(own.id, own.error.code) for own in results if own.error] == [(1, code), (4, code)]
    assert texts(own for own in results if not own.error) == texts(own for own in right if own.id not in (1, 4))


def test_a_fault_that_passes_fails_nobody():
    engine, passes = tiny.engine(), iter(range(99))
    with failing(engine, lambda rows: 1 / (next(passes) - 3)):
        assert engine.generate(REQUESTS[0]) == tiny.engine().generate(REQUESTS[0])


def test_a_long_prompt_that_runs_out_of_memory_is_run_in_smaller_pieces(monkeypatch):
    engine, request = tiny.engine(), Request(tiny.random_prompt(600), seed=0)
    right, run = tiny.engine().generate(request), CausalLM.forward
    most = [100]
    monkeypatch.setattr(
        CausalLM, "forward", lambda model, x: run_out_of_memory() if len(x.input_ids) > most[0] else run(model, x)
    )
    assert engine.generate(request) == right
    most[0] = 0
    with pytest.raises(RequestError, match="memory ran out"):
        engine.generate(request)


def test_the_batch_grows_again():
    engine, widths = tiny.engine(max_batch=4), []
    with failing(engine, lambda rows: widths.append(len(rows)) or len(widths) > 1 or run_out_of_memory()):
        engine.generate([[5]] * 40, max_tokens=1)
    assert widths == [4] + [2] * 16 + [4] * 2


def test_a_suspect_that_is_cancelled_does_not_run_again():
    engine = tiny.engine()
    first, second = (engine.submit(request) for request in REQUESTS[:2])
    with failing(engine, lambda rows: 1 / 0):
        engine.step()
    engine.cancel(first)
    engine.cancel(second)
    assert [chunk.finish_reason for chunk in engine.step() + engine.step()] == ["cancelled"] * 2
