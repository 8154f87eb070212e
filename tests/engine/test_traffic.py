"""Random traffic in a small cache, with cancellations, faults and interrupts, against each request run alone."""

import functools
import random
from collections import Counter, defaultdict

import pytest

import tiny
from faults import check_blocks, inject_fault, interrupted_after, run_out_of_memory
from tiltlm import PPLM, Guidance, LogitBias, Lookahead, Probe, Request, Steer, Valence, Verify
from tiltlm.engine import core_of

HEAD_TARGET = {"head": tiny.head(), "label": "positive"}
VALENCE = Valence("positive", lexicon=tiny.lexicon()[0])
REQUEST_KINDS = [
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
    {"controls": [Lookahead(**HEAD_TARGET, candidates=3)], "n": 2},
    {"controls": [PPLM(**HEAD_TARGET, iterations=1, threshold="dynamic", lexicon=tiny.lexicon()[0])], "n": 2},
]
READ = tiny.vector(3)
STATEFUL_KINDS = [  # whose state on the device follows from every earlier token
    {"n": 2, "ignore_eos": True},
    {"controls": [Probe(READ, layer=1), Probe(READ, layer=0, pool="mean", above=1.5, stop=True)], "n": 2},
    {"controls": [LogitBias({5: 9, 6: 9})], "dry_multiplier": 1, "n": 2},
    {"controls": [LogitBias({5: 9, 6: 9})], "dry_multiplier": 1, "num_beams": 2, "max_tokens": 20},
    {"controls": [Steer(tiny.vector(0), tokens=(3, 20))], "lift": True, "n": 2, "max_tokens": 40},
    *(
        {"controls": [Steer(tiny.vector(0), when=Probe(READ, layer=1, pool=pool, above=0.01))], "n": 2}
        for pool in ("token", "mean", "prompt")
    ),
]
BY_LENGTH = Verify(lambda text: len(text) % 3 == 0, attempts=3, boost=0.5)
BY_HEAD = Verify(**HEAD_TARGET, min_score=0.9, attempts=3, with_prompt=False)
VERIFIED_KINDS = [
    {"n": 2, "ignore_eos": True},
    {"controls": [Steer(tiny.vector(0)), VALENCE, BY_LENGTH], "n": 3, "logprobs": 1},
    {"controls": [BY_LENGTH], "num_beams": 2, "n": 2, "max_tokens": 9},
    {"controls": [Steer(tiny.vector(0)), BY_HEAD], "n": 2, "max_tokens": 20},
    {"controls": [Lookahead(**HEAD_TARGET, candidates=3), BY_HEAD], "stop": "e", "max_tokens": 20},
]
CACHE_BLOCKS = {"gpt2": 16, "opt": 12, "qwen3.5": 16, "longrope": 8, "gemma 4 small": 12}  # in GPT-2's size
NUM_KINDS = {"opt": -3, "qwen3.5": -1, "gemma 4 small": -1}  # the others are refused


def make_engine(family, **options):
    name, settings = tiny.RECENT_FAMILIES.get(family, (family, {}))
    return tiny.engine_for(tiny.model(name, **settings), **options)


@functools.cache
def reference_engine(family):
    return make_engine(family, prefix_cache=False)


def random_request(rng, kinds):
    kind = rng.choice(kinds)
    prompt = tiny.random_prompt(40, rng.randrange(2))[: rng.choice([3, 16, 17, 33, 40])]
    prompt += [rng.randrange(1, 400)] * rng.randrange(2)
    max_tokens = rng.choice([1, 7, 20] if kind in REQUEST_KINDS[-5:] else [1, 30, 70, 90])
    salt, must_fail = rng.choice([None, None, "salt"]), rng.random() < 0.08
    fields = {"seed": rng.randrange(99), "max_tokens": max_tokens, "cache_salt": salt, "metadata": must_fail}
    return Request(prompt, **fields | kind)


def run_traffic(family, seed, async_scheduling, kinds=None):
    """Runs random requests under faults, and checks their results. Returns how often each kind of event occurred."""
    rng, engine = (
        random.Random(seed),
        make_engine(family, cache_memory=CACHE_BLOCKS[family] * tiny.BLOCK_BYTES, max_batch=8),
    )
    core_of(engine).async_scheduling = async_scheduling
    requests, chunks, cancelled, events = {}, defaultdict(list), set(), Counter()
    fault_rate = [1, 0.1][seed % 2]  # each fault empties the cache, which then never runs short

    def fault(rows):
        """Always fails a request whose `metadata` is set, and at random fails a batch of several requests."""
        if any(request.metadata for request in rows):
            raise ZeroDivisionError
        if len(set(map(id, rows))) > 1 and rng.random() < 0.05 * fault_rate:
            events["faults"] += 1
            run_out_of_memory() if len(rows) > 5 else 1 / 0

    with inject_fault(engine, fault):
        for step in range(5000):
            while step < 12 and rng.random() < 0.5:
                request = random_request(rng, kinds or REQUEST_KINDS[: NUM_KINDS.get(family)])
                requests[engine.submit(request)] = request
            new_chunks = []
            interrupts = step < 100 and rng.random() < 0.1 * fault_rate
            with interrupted_after(rng.randrange(600) if interrupts else 10**9) as remaining:
                if requests and step < 60 and rng.random() < 0.04:
                    cancelled.add(handle := rng.choice(list(requests)))
                    engine.cancel(handle)
                new_chunks = engine.step()
            events["interrupts"] += remaining[0] < 0
            for chunk in new_chunks:
                chunks[chunk.handle].append(chunk)
            check_blocks(engine)
            if step >= 12 and not engine.has_work:
                break
    stats = engine.stats()
    assert (stats.running, stats.waiting, stats.cache_bytes_used, stats.bias_rows) == (0, 0, 0, 0)
    assert not (engine.fast_path and core_of(engine).runner.steering.vectors.ref_counts)
    for handle, request in requests.items():
        check_result(chunks[handle], reference_engine(family).generate(request), request.metadata, handle in cancelled)
    return events + Counter(preemptions=stats.preemptions, hits=stats.cached_tokens, cancels=len(cancelled))


def check_result(chunks, references, must_fail, cancelled):
    """Asserts that a request's chunks match its unbatched completions, or show its cancellation or injected error."""
    for expected in references:
        *earlier, last = sequence_chunks = [chunk for chunk in chunks if chunk.index == expected.index]
        assert not any(chunk.finish_reason for chunk in earlier)
        tokens = [token for chunk in sequence_chunks for token in chunk.token_ids]
        if cancelled and last.finish_reason == "cancelled":
            assert tokens == last.completion.token_ids == expected.token_ids[: len(tokens)]
        elif must_fail:
            assert last.error.code == "model_failed" and not tokens
        else:
            assert (tokens, "".join(chunk.text for chunk in sequence_chunks)) == (expected.token_ids, expected.text)
            assert (last.completion.token_ids, last.completion.text) == (expected.token_ids, expected.text)
            assert last.finish_reason == expected.finish_reason
            assert (last.completion.verified, last.completion.attempts) == (expected.verified, expected.attempts)
            assert last.completion.token_logprobs == pytest.approx(expected.token_logprobs, abs=1e-3)
            assert last.completion.token_lifts == pytest.approx(expected.token_lifts, abs=1e-3)
            for i, readings in enumerate(expected.readings or ()):
                streamed = [reading for chunk in sequence_chunks for reading in chunk.readings[i]]
                assert streamed == last.completion.readings[i] == pytest.approx(readings, abs=1e-3)


@pytest.mark.parametrize(
    ("family", "seeds", "async_scheduling"),
    [
        ("gpt2", [8, 9], True),
        pytest.param("gpt2", range(8), False, marks=pytest.mark.slow),
        pytest.param("gpt2", range(10, 16), True, marks=pytest.mark.slow),
        pytest.param("opt", [4, 5], False, marks=pytest.mark.slow),
        *(pytest.param(x, range(10), True, marks=pytest.mark.slow) for x in ("qwen3.5", "longrope", "gemma 4 small")),
    ],
)
def test_block_accounting_and_results_are_correct_under_random_faults(family, seeds, async_scheduling):
    events = sum((run_traffic(family, seed, async_scheduling) for seed in seeds), Counter())
    assert events.keys() >= {"faults", "interrupts", "cancels", "preemptions", *(["hits"] if family != "opt" else [])}


@pytest.mark.slow
@pytest.mark.parametrize(("family", "async_scheduling"), [("gpt2", False), ("gpt2", True), ("qwen3.5", True)])
def test_probes_lifts_and_dry_are_correct_under_random_faults(family, async_scheduling):
    events = sum((run_traffic(family, seed, async_scheduling, STATEFUL_KINDS) for seed in range(6)), Counter())
    assert events.keys() >= {"faults", "interrupts", "cancels", "preemptions", "hits"}


@pytest.mark.slow
@pytest.mark.parametrize(("family", "async_scheduling"), [("gpt2", False), ("gpt2", True), ("qwen3.5", True)])
def test_verified_samples_are_correct_under_random_faults(family, async_scheduling):
    events = sum((run_traffic(family, seed, async_scheduling, VERIFIED_KINDS) for seed in range(6)), Counter())
    assert events.keys() >= {"faults", "interrupts", "cancels", "preemptions", "hits"}


@pytest.mark.parametrize("async_scheduling", [False, True])
@pytest.mark.slow
def test_each_sequence_gives_its_unbatched_output_through_200_preemptions(async_scheduling):
    """Runs the same short prompts in random orders. All are admitted, and most are preempted as they grow."""
    rng, engine = random.Random(0), tiny.engine(cache_memory=40 * tiny.BLOCK_BYTES, max_batch=32)
    core_of(engine).async_scheduling, requests = async_scheduling, []
    for seed, kind in enumerate(REQUEST_KINDS[:1] * 8 + REQUEST_KINDS):
        fields = kind | {"ignore_eos": True, "max_tokens": 22 if kind in REQUEST_KINDS[-5:] else 70}
        requests.append(Request(tiny.random_prompt(rng.randrange(8, 17), seed), seed=seed, id=seed, **fields))
    reference = reference_engine("gpt2")
    expected = {(x.id, x.index): x.token_ids for request in requests for x in reference.generate(request)}
    for _ in range(60):
        completions = engine.generate(rng.sample(requests, 14))
        assert all(x.token_ids == expected[x.id, x.index] for x in completions)
        check_blocks(engine)
        if engine.stats().preemptions >= 200:
            break
    assert engine.stats().preemptions >= 200
