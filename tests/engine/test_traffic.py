"""Random traffic in a small cache, with cancellations, faults and interrupts, against each request run alone."""

import functools
import random
from collections import Counter, defaultdict

import pytest

import tiny
from faults import check_blocks, failing, interrupted_after, run_out_of_memory
from tiltlm import PPLM, Guidance, LogitBias, Lookahead, Request, Steer, Valence
from tiltlm.engine import core_of

AIM = {"head": tiny.head(), "label": "positive"}
VALENCE = Valence("positive", lexicon=tiny.lexicon()[0])
KINDS = [
    {},
    {"n": 3, "ignore_eos": True},
    {"n": 4, "ignore_eos": True, "temperature": 0},
    {"n": 2, "stop": "e", "logprobs": 1},
    {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "top_k": 5},
    {"controls": [VALENCE, LogitBias({0: 2})], "n": 2},
    {"controls": [tiny.NoTokenTwice()], "top_k": 3},
    {"controls": [Steer(tiny.vector(0))], "n": 2},
    {"controls": [Steer(tiny.vector(1), positions="all"), Steer(tiny.vector(0), mode="ablate")]},
    {"num_beams": 3, "n": 2, "controls": [VALENCE, Steer(tiny.vector(2))]},
    {"unique_first_token": True, "n": 3},
    {"controls": [Guidance("A cipher hides a message, and a key opens it again for us")], "n": 2},
    {"controls": [Lookahead(**AIM, candidates=3)], "n": 2},
    {"controls": [PPLM(**AIM, iterations=1, threshold="dynamic", lexicon=tiny.lexicon()[0])], "n": 2},
]
MEMORY = {"gpt2": 16 * tiny.BLOCK_BYTES, "opt": 12 * tiny.BLOCK_BYTES}


@functools.cache
def roomy(family):
    return tiny.engine(family, prefix_cache=False)


def random_request(draw, family):
    kind = draw.choice(KINDS if family == "gpt2" else KINDS[:-3])
    prompt = tiny.random_prompt(40, draw.randrange(2))[: draw.choice([3, 16, 17, 33, 40])]
    prompt += [draw.randrange(1, 400)] * draw.randrange(2)
    tokens = draw.choice([1, 7, 20] if kind in KINDS[-5:] else [1, 30, 70, 90])
    salt, doomed = draw.choice([None, None, "salt"]), draw.random() < 0.08
    return Request(prompt, seed=draw.randrange(99), max_tokens=tokens, cache_salt=salt, metadata=doomed, **kind)


def run_traffic(family, seed, async_scheduling):
    draw, engine = random.Random(seed), tiny.engine(family, cache_memory=MEMORY[family], max_batch=8)
    core_of(engine).async_scheduling = async_scheduling
    requests, chunks, cancelled, seen = {}, defaultdict(list), set(), Counter()
    trouble = [1, 0.1][seed % 2]  # each fault empties the cache, which then never runs short

    def fault(rows):
        """Doomed requests always fail. Other faults come only while several requests run together."""
        if any(request.metadata for request in rows):
            raise ZeroDivisionError
        if len(set(map(id, rows))) > 1 and draw.random() < 0.05 * trouble:
            seen["faults"] += 1
            run_out_of_memory() if len(rows) > 5 else 1 / 0

    with failing(engine, fault):
        for step in range(5000):
            while step < 12 and draw.random() < 0.5:
                request = random_request(draw, family)
                requests[engine.submit(request)] = request
            got = []
            with interrupted_after(
                draw.randrange(600) if step < 100 and draw.random() < 0.1 * trouble else 10**9
            ) as left:
                if requests and step < 60 and draw.random() < 0.04:
                    cancelled.add(handle := draw.choice(list(requests)))
                    engine.cancel(handle)
                got = engine.step()
            seen["interrupts"] += left[0] < 0
            for chunk in got:
                chunks[chunk.handle].append(chunk)
            check_blocks(engine)
            if step >= 12 and not engine.has_work:
                break
    stats = engine.stats()
    assert (stats.running, stats.waiting, stats.cache_bytes_used, stats.bias_rows) == (0, 0, 0, 0)
    assert not (engine.fast_path and core_of(engine).runner.steering.vectors.ref_counts)
    for handle, request in requests.items():
        check_result(chunks[handle], roomy(family).generate(request), request.metadata, handle in cancelled)
    return seen + Counter(preemptions=stats.preemptions, hits=stats.cached_tokens, cancels=len(cancelled))


def check_result(chunks, alone, doomed, cancelled):
    for right in alone:
        *earlier, last = own = [chunk for chunk in chunks if chunk.index == right.index]
        assert not any(chunk.finish_reason for chunk in earlier)
        tokens = [token for chunk in own for token in chunk.token_ids]
        if cancelled and last.finish_reason == "cancelled":
            assert tokens == last.completion.token_ids == right.token_ids[: len(tokens)]
        elif doomed:
            assert last.error.code == "model_failed" and not tokens
        else:
            assert (tokens, "".join(chunk.text for chunk in own)) == (right.token_ids, right.text)
            assert (last.completion.token_ids, last.completion.text) == (right.token_ids, right.text)
            assert last.finish_reason == right.finish_reason
            assert last.completion.token_logprobs == pytest.approx(right.token_logprobs, abs=1e-3)


@pytest.mark.parametrize(
    ("family", "seeds", "async_scheduling"),
    [
        ("gpt2", [8, 9], True),
        pytest.param("gpt2", range(8), False, marks=pytest.mark.slow),
        pytest.param("gpt2", range(10, 16), True, marks=pytest.mark.slow),
        pytest.param("opt", [4, 5], False, marks=pytest.mark.slow),
    ],
)
def test_every_page_and_every_result_is_right(family, seeds, async_scheduling):
    seen = sum((run_traffic(family, seed, async_scheduling) for seed in seeds), Counter())
    assert seen.keys() >= {"faults", "interrupts", "cancels", "preemptions", *(["hits"] if family == "gpt2" else [])}


@pytest.mark.parametrize("async_scheduling", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_each_sequence_gives_its_lone_output_through_200_preemptions(async_scheduling):
    """Waves of the same short prompts, in other orders. All are admitted, and most must make way as they grow."""
    draw, engine = random.Random(0), tiny.engine(cache_memory=40 * tiny.BLOCK_BYTES, max_batch=32)
    core_of(engine).async_scheduling, requests = async_scheduling, []
    for seed, kind in enumerate(KINDS[:1] * 8 + KINDS):
        fields = kind | {"ignore_eos": True, "max_tokens": 22 if kind in KINDS[-5:] else 70}
        requests.append(Request(tiny.random_prompt(draw.randrange(8, 17), seed), seed=seed, id=seed, **fields))
    alone = {(x.id, x.index): x.token_ids for request in requests for x in roomy("gpt2").generate(request)}
    for _ in range(60):
        completions = engine.generate(draw.sample(requests, 14))
        assert all(x.token_ids == alone[x.id, x.index] for x in completions)
        check_blocks(engine)
        if engine.stats().preemptions >= 200:
            break
    assert engine.stats().preemptions >= 200
